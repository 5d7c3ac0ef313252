"""The gather, scatter and index_* families. Each only describes its indexing to Take or Put."""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import broadcast_shapes, wrap_axis
from miniflow.core.methods import method
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops import indexing
from miniflow.ops.arguments import is_one, numpy_keywords, require_tensor
from miniflow.ops.composed.searching import size_from
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import zeros
from miniflow.ops.indexing import Indexing, put, put_
from miniflow.ops.inplace import with_in_place
from miniflow.ops.limits import integer_range

__all__ = [
    "gather", "index_add", "index_copy", "index_fill", "index_select", "masked_scatter", "scatter",
    "scatter_add", "scatter_reduce", "take", "take_along_dim",
]  # fmt: skip

# The arguments of `put` after x, which an op and its in-place form share.
_Write = tuple[Indexing, list[Tensor], Any, str | None]


def _along(name: str, x: Tensor, dim: int, index: Tensor) -> Indexing:
    """The indexing of gather and scatter: the index has a dim for each of x's."""
    require_tensor(name, index, "the index")
    axis = wrap_axis(name, dim, x.ndim)
    return Indexing(name, (axis,), None, distinct=index.shape[axis : axis + 1] == (1,))


def _slices(name: str, x: Tensor, dim: int, index: Tensor) -> tuple[Indexing, list[Tensor]]:
    """The Indexing and the index tensor for an index_* function, which picks whole slices."""
    require_tensor(name, index, "the index")
    if index.ndim > 1:
        raise IndexError(f"{name}: the index must be a vector, got shape {tuple(index.shape)}")
    axis = wrap_axis(name, dim, x.ndim)
    if not x.ndim:
        return Indexing(name, (0,), None), [index.view(())]
    wraps = name == "index_fill"
    return Indexing(name, (axis,), axis, wraps), [index if index.ndim else index.view(1)]


@method
@numpy_keywords
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Pick elements along `dim` by index. For dim 1: out[i, j] = input[i, index[i, j]]."""
    return indexing.take(input, _along("gather", input, dim, index), [index])


@method
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dims broadcast. With no `dim`, both tensors are flattened."""
    if dim is None:
        input, indices, dim = input.flatten(), indices.flatten(), 0
    axis = wrap_axis("take_along_dim", dim, input.ndim)
    if indices.ndim != input.ndim:
        wanted = f"the input's {input.ndim} dims"
        raise ArgumentError(f"take_along_dim: the indices must have {wanted}, got {indices.ndim}")
    others = broadcast_shapes(*(x.shape[:axis] + x.shape[axis + 1 :] for x in (input, indices)))
    input, indices = (x.expand(*others[:axis], -1, *others[axis:]) for x in (input, indices))
    return indexing.take(input, Indexing("take_along_dim", (axis,), None, wraps=True), [indices])


@method
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these positions of the flattened tensor."""
    return indexing.take(input.flatten(), Indexing("take", (0,), 0, wraps=True), [index])


@method
@numpy_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that `index` names."""
    return indexing.take(input, *_slices("index_select", input, dim, index))


def _scattering(
    name: str, x: Tensor, dim: int, index: Tensor, src: Any, combine: str | None
) -> _Write:
    along = _along(name, x, dim, index)
    if isinstance(src, Tensor):
        fits = max(src.ndim, 1) == max(index.ndim, 1) and all(
            map(int.__ge__, src.shape, index.shape)
        )
        require(fits, f"{name}: src must be as large as the index {index._meta}, got {src._meta}")
        require(src.dtype is x.dtype, f"{name}: src must be {x.dtype} too, got {src.dtype}")
        if src.shape != index.shape and src.ndim:
            src = src[tuple(map(slice, index.shape)) or 0]
    return along, [index], src, combine


def _reduction(name: str, reduce: str | None, known: dict[Any, Any]) -> str | None:
    if reduce not in known:
        raise ArgumentError(f"{name}: reduce must be one of {list(known)}, got {reduce!r}")
    return known[reduce]


_SCATTERS = {None: None, "add": "sum", "multiply": "prod"}


@method
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy of `input`, with `src` (a tensor or a number) written to the places in `index`.

    For dim 1: out[i, index[i, j]] = src[i, j].
    """
    src, combine = value if src is None else src, _reduction("scatter", reduce, _SCATTERS)
    return put(input, *_scattering("scatter", input, dim, index, src, combine))


@method
def scatter_(
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`scatter` in place. For dim 1: self[i, index[i, j]] = src[i, j]."""
    src, combine = value if src is None else src, _reduction("scatter_", reduce, _SCATTERS)
    return put_(self, *_scattering("scatter_", self, dim, index, src, combine))


@method
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter`, but adding to what is there."""
    return put(input, *_scattering("scatter_add", input, dim, index, src, "sum"))


@method
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add` in place. For dim 1: self[i, index[i, j]] += src[i, j]."""
    return put_(self, *_scattering("scatter_add_", self, dim, index, src, "sum"))


_REDUCTIONS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}


def _identity(combine: str | None, dtype: dtypes.dtype) -> float:
    least, most = (-math.inf, math.inf) if dtype.is_floating_point else integer_range(dtype)
    return {"sum": 0, "prod": 1, "max": least, "min": most}[str(combine)]


@with_in_place
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, combining the values for one place by "sum", "mean", "prod", "amax" or "amin"."""
    combine = _reduction("scatter_reduce", reduce, _REDUCTIONS)
    along, indices, src, _ = _scattering("scatter_reduce", input, dim, index, src, combine)
    start = input if include_self else put(input, along, indices, _identity(combine, input.dtype))
    result = put(start, along, indices, src, combine)
    if reduce != "mean":
        return result
    counts = input.new_full(input.shape, include_self, dtype=dtypes.int64)
    counts = put_(counts, along, indices, 1, "sum").clamp(min=1)
    return result / counts if input.is_floating_point() else (result // counts).to(input.dtype)


def _writing_slices(
    name: str, x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str | None
) -> _Write:
    slices, indices = _slices(name, x, dim, index)
    shape = slices.shape(x._meta, [indices[0]._meta])
    fits = (source.shape or (1,)) == (shape or (1,)) and source.dtype is x.dtype
    require(fits, f"{name}: the source must be {x._meta.new(shape)}, got {source._meta}")
    return slices, indices, source if shape else source.view(()), combine


@method
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """A copy of `input`, with alpha * `source` added to the slices that `index` names."""
    source = source if is_one(alpha) else source * alpha
    return put(input, *_writing_slices("index_add", input, dim, index, source, "sum"))


@method
def index_add_(
    self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """`index_add` in place: add alpha * `source` to the slices that `index` names."""
    source = source if is_one(alpha) else source * alpha
    return put_(self, *_writing_slices("index_add_", self, dim, index, source, "sum"))


@method
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy of `input`, with the slices of `source` in place of those that `index` names."""
    return put(input, *_writing_slices("index_copy", input, dim, index, source, None))


@method
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_copy` in place: write the slices of `source` to those that `index` names."""
    return put_(self, *_writing_slices("index_copy_", self, dim, index, source, None))


def _filling(x: Tensor, dim: int, index: Tensor, value: Operand) -> _Write:
    is_single = not isinstance(value, Tensor) or not value.ndim
    require(is_single, "index_fill: the value must be a number or a 0-d tensor")
    return *_slices("index_fill", x, dim, index), value, None


@method
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy of `input`, with one value in the slices that `index` names."""
    return put(input, *_filling(input, dim, index, value))


@method
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`index_fill` in place: write one value to the slices that `index` names."""
    return put_(self, *_filling(self, dim, index, value))


@with_in_place
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy of `input`, with the elements of `source`, in order, where the mask is True."""
    require(mask.dtype is dtypes.bool_, f"masked_scatter: expected a bool mask, got {mask.dtype}")
    if source.dtype is not input.dtype:
        raise ArgumentError(f"masked_scatter: source must be {input.dtype} too, got {source.dtype}")
    mask = mask.expand(broadcast_shapes(input.shape, mask.shape))
    ranks = mask.flatten().cumsum(0).view(mask.shape) * mask  # counts from 1; 0 where False
    padded = cat([source.new_zeros(1), source.flatten()])
    return indexing.take(padded, Indexing("masked_scatter", (0,), 0), [ranks]).where(mask, input)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """One-hot vectors along a new last dim. By default, `num_classes` is the largest class + 1."""
    if tensor.dtype is not dtypes.int64:
        raise ArgumentError(f"one_hot: expected int64 classes, got {tensor.dtype}: use .long()")
    if num_classes == -1:
        require(tensor.numel(), "one_hot: an empty tensor needs num_classes")
        num_classes = size_from(tensor.amax(), "one_hot") + 1
    require(num_classes > 0, f"one_hot: expected at least one class, got {num_classes}")
    result = zeros(*tensor.shape, num_classes, dtype=dtypes.int64, device=tensor.device)
    return put_(result, Indexing("one_hot", (tensor.ndim,), None), [tensor.unsqueeze(-1)], 1)
