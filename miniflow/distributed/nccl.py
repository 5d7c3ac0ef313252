"""The NCCL transport, between GPUs. NCCL calls only enqueue work, so CUDA graphs can hold them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import TYPE_CHECKING, Any

from cuda import pathfinder

from miniflow.core.tensor import Tensor
from miniflow.distributed.transport import ReduceOp, tensors_at
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.steps import CudaStep, Enqueue
from miniflow.runtime.plan import Arguments

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


# As in nccl.h. A transfer takes (source, target, count, dtype, ..., communicator, stream).
_SIGNATURES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclBroadcast": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
    "ncclAllGather": [c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p],
}
_OPS = {ReduceOp.SUM: 0, ReduceOp.PRODUCT: 1, ReduceOp.MAX: 2, ReduceOp.MIN: 3, ReduceOp.AVG: 4}
_DTYPES = {"int8": 0, "uint8": 1, "int32": 2, "int64": 4}
_DTYPES |= {"float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_BYTE = _DTYPES["uint8"]


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        path = pathfinder.load_nvidia_dynamic_lib("nccl").abs_path
    except pathfinder.DynamicLibNotFoundError:
        raise ImportError(
            'GPUs exchange tensors through NCCL: pip install ".[nccl]" in a checkout of miniflow'
        ) from None
    library = ctypes.CDLL(path or "libnccl.so.2")
    for name, types in _SIGNATURES.items():
        getattr(library, name).argtypes = types
    library.ncclGetErrorString.restype = library.ncclGetLastError.restype = c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    library = _library()
    if status := getattr(library, name)(*arguments):
        reasons = library.ncclGetErrorString(status), library.ncclGetLastError(None)
        raise RuntimeError(f"{name} failed: {b'. '.join(filter(None, reasons)).decode()}")


class Nccl:
    """A `Transport` over NCCL. Each method takes the CUDA stream as an extra first argument."""

    def __init__(self, world: Any, context: CudaContext) -> None:
        """All ranks must construct their transports together, and each needs its own GPU."""
        identity = _UniqueId()
        if world.rank == 0:
            _call("ncclGetUniqueId", ctypes.byref(identity))
        identity = _UniqueId.from_buffer_copy(world.bcast(bytes(identity)))
        self._handle = c_void_p()
        with context.entered():  # NCCL takes the current context's GPU
            _call("ncclCommInitRank", ctypes.byref(self._handle), world.size, identity, world.rank)
        # Overlapped transfers get their own stream. On a graph's second stream, a long transfer
        # would delay the kernels that compute the weights' gradients.
        self._side = context.new_stream()
        self._event = context.call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def step(self, method: str, buffers: Sequence[Buffer], settings: tuple[Any, ...]) -> CudaStep:
        return _Step(getattr(self, method), buffers, settings)

    def all_reduce(self, stream: int, x: Tensor, op: ReduceOp) -> None:
        values = (x.data_ptr(), x.data_ptr(), x.numel(), _DTYPES[x.dtype._name])
        _call("ncclAllReduce", *values, _OPS[op], self._handle, stream)

    def begin_all_reduce(self, stream: int, x: Tensor, op: ReduceOp) -> None:
        self._order(stream, self._side)
        self.all_reduce(self._side, x, op)

    def end_all_reduce(self, stream: int, x: Tensor, op: ReduceOp) -> None:
        self._order(self._side, stream)

    def broadcast(self, stream: int, x: Tensor, src: int) -> None:
        values = (x.data_ptr(), x.data_ptr(), x.nbytes, _BYTE)
        _call("ncclBroadcast", *values, src, self._handle, stream)

    def all_gather(self, stream: int, gathered: Tensor, x: Tensor) -> None:
        values = (x.data_ptr(), gathered.data_ptr(), x.nbytes, _BYTE)
        _call("ncclAllGather", *values, self._handle, stream)

    def _order(self, first: int, then: int) -> None:
        """Make all future work on stream `then` wait for the work already on stream `first`."""
        check(cu.cuEventRecord(self._event, first))
        check(cu.cuStreamWaitEvent(then, self._event, 0))


class _Step(CudaStep):
    def __init__(
        self, method: Callable[..., None], buffers: Sequence[Buffer], settings: tuple[Any, ...]
    ) -> None:
        self.name = f"nccl_{method.__name__}"
        self._method, self._buffers, self._settings = method, buffers, settings

    def prepare(self, context: CudaContext) -> Enqueue:
        def enqueue(stream: int, arguments: Arguments) -> None:
            self._method(stream, *tensors_at(self._buffers, arguments), *self._settings)

        return enqueue
