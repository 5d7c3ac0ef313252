"""Collectives: operations that all ranks call together.

They work in place, are not recorded by autograd, and run both eagerly and in a graph.
"""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.errors import require, type_name
from miniflow.core.tensor import Tensor
from miniflow.distributed.group import communicator, get_rank, get_world_size
from miniflow.distributed.ops import agree, exchange, has_peers
from miniflow.distributed.transport import ReduceOp
from miniflow.ops.creation import empty

__all__ = ["all_gather", "all_reduce", "barrier", "broadcast"]

_WIDER = dict.fromkeys((dtypes.bool_, dtypes.int16), dtypes.int32)  # NCCL has no bool and no int16


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace the tensor on every rank by the sum (or another `op`) over all the ranks."""
    require(isinstance(op, ReduceOp), f"all_reduce: op must be a ReduceOp, got {op!r}")
    x = _meet("all_reduce", tensor, op.name)
    can_divide = op is not ReduceOp.AVG or x.is_floating_point()
    require(can_divide, f"all_reduce: AVG needs a floating dtype, got {x.dtype}")
    if has_peers(x.device):
        values = x.to(_WIDER.get(x.dtype, x.dtype)).contiguous()
        exchange("all_reduce", [values], op)
        if values is not x:
            x.copy_(values)


def broadcast(tensor: Tensor, src: int) -> None:
    """Overwrite the tensor on every rank with the values that rank `src` has."""
    x, size = _meet("broadcast", tensor, f"from rank {src}"), get_world_size()
    require(src in range(size), f"broadcast: src must be a rank below {size}, got {src!r}")
    if has_peers(x.device):
        # The source rank sends a copy, so that its own tensor does not count as modified.
        is_source = get_rank() == src
        values = x.clone().contiguous() if is_source else x.contiguous()
        exchange("broadcast", [values], int(src))
        if values is not x and not is_source:
            x.copy_(values)


def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor) -> None:
    """Copy rank i's tensor to `tensor_list[i]`, on every rank."""
    x, size = _meet("all_gather", tensor), get_world_size()
    require(
        len(tensor_list) == size and all(map(x._accepts, tensor_list)),
        f"all_gather: expected a list of {size} tensors like {x._meta}, got "
        f"[{', '.join(str(each._meta) for each in tensor_list)}]",
    )
    gathered = x[None]
    if has_peers(x.device):
        gathered = empty((size, *x.shape), dtype=x.dtype, device=x.device)
        exchange("all_gather", [gathered, x.contiguous()])
    for rank, target in enumerate(tensor_list):
        target.detach().copy_(gathered[rank])


def barrier() -> None:
    """Wait until every rank has called `barrier`."""
    communicator("barrier")
    agree("calls barrier")


def _meet(name: str, x: Tensor, *details: str) -> Tensor:
    """Check that all ranks call this collective with matching tensors. Return `x` detached."""
    communicator(name)
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type_name(x)}")
    described = f"{x.dtype} {tuple(x.shape)} on {x.device.type}"
    agree(f"calls {name}({', '.join([described, *details])})")
    return x.detach()
