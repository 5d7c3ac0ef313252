"""Tensors to and from other libraries, through DLPack."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from miniflow.base import devices, dtypes
from miniflow.base.errors import type_name
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.core.methods import method
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor, is_tensor, wrap
from miniflow.runtime import _native
from miniflow.runtime.backend import backend_of, resolve
from miniflow.runtime.storage import BorrowedStorage

__all__ = ["from_dlpack", "to_dlpack"]

# DLPack's codes for device types, for CUDA's default stream and for "do not synchronise".
_CPU, _CUDA, _PINNED = 1, 2, 3
_LEGACY_STREAM, _NO_STREAM = 1, -1


def _type_code(dtype: dtypes.dtype) -> tuple[int, int, int]:
    """DLPack's (kind, bits, lanes)."""
    special = {dtypes.uint8: 1, dtypes.bfloat16: 4, dtypes.bool_: 6} | dict.fromkeys(
        dtypes.PART_OF, 5
    )
    return special.get(dtype, 2 if dtype.is_floating_point else 0), 8 * dtype.itemsize, 1


_DTYPES = {_type_code(dtype): dtype for dtype in dtypes.BY_NAME.values()}


def _device(code: tuple[int, int]) -> devices.device:
    if code[0] not in (_CPU, _CUDA, _PINNED):
        raise BufferError(f"DLPack: expected a CPU or CUDA device, got device type {code[0]}")
    if code[0] != _CUDA:
        return devices.CPU
    resolve("cuda")  # raises with the reason if there is no usable GPU
    from miniflow.runtime.cuda.gpus import usable_ordinals

    if code[1] not in usable_ordinals():
        raise BufferError(f"DLPack: miniflow cannot use the driver's GPU {code[1]}")
    return resolve(usable_ordinals().index(code[1]))


def _wait(device: devices.device, waiting: int | None, awaited: int | None) -> None:
    """Make the stream `waiting` wait for the work now queued on `awaited`, without blocking Python.

    None stands for miniflow's own stream.
    """
    from miniflow.runtime.cuda.driver import check, cu

    backend: Any = backend_of(device)
    with backend.entered():
        event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        try:
            check(cu.cuEventRecord(event, awaited or backend.stream))
            check(cu.cuStreamWaitEvent(waiting or backend.stream, event, 0))
        finally:
            cu.cuEventDestroy(event)


def _drain(device: devices.device, only_ours: bool, kept: object = None) -> None:
    """Block until a GPU is idle. An error from a kernel is kept for the next read to raise."""
    from miniflow.runtime.cuda.driver import cu

    backend: Any = backend_of(device)
    if only_ours:
        backend.call(cu.cuStreamSynchronize, backend.stream)
    else:
        backend.wait_for_all_streams(kept)


class _Loan:
    """Keeps memory alive while two libraries share it.

    GPU memory is released only after the borrower's last kernel, so that its owner cannot reuse it
    too early.
    """

    def __init__(self, memory: object, device: devices.device, user: int | None) -> None:
        self.memory = memory
        if device is not devices.CPU:
            weakref.finalize(self, _Loan._end, memory, device, user).atexit = False

    @staticmethod
    def _end(memory: object, device: devices.device, user: int | None) -> None:
        """`user` is the borrower's stream, or None if miniflow is the borrower."""
        if user == _LEGACY_STREAM:
            _wait(device, None, user)
        else:  # a borrower's other streams may be destroyed by now, and a lender's is unknown
            _drain(device, only_ours=user is None, kept=memory)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    backend: Any = backend_of(self.device)
    return (_CUDA, backend.ordinal) if self.is_cuda else (_CPU, 0)


@method
def __dlpack__(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule that shares this tensor's memory, which is then safe to use on `stream`."""
    if self.requires_grad:
        raise BufferError("cannot export a tensor that requires grad; use detach()")
    if self.device is devices.META:
        raise BufferError("cannot export a tensor on the meta device, which has no memory")
    if tracer := thread.modes.tracer:
        self = tracer.constant(self, "DLPack")
    device = self.device if dl_device is None else _device(dl_device)
    if copy is False and device is not self.device:
        raise BufferError(f"cannot export from {self.device} to {device} without a copy")
    x = self.to(device, copy=bool(copy))
    if stream is not None and not isinstance(stream, int):
        raise TypeError(f"stream must be None or an int, got {type(stream).__name__}")
    if stream is not None and stream != _NO_STREAM and not (x.is_cuda and stream > 0):
        raise BufferError(f"{stream} names no stream on {device}")
    stream = stream or _LEGACY_STREAM
    if x.is_cuda and stream != _NO_STREAM:
        _wait(device, stream, None)
    return _native.export_dlpack(
        _Loan(x._storage, device, stream),
        x.data_ptr(),
        __dlpack_device__(x),
        _type_code(x.dtype),
        (*x.shape, *x._meta.strides),
        max_version is not None and max_version[0] >= 1,
        x is not self,
    )


def to_dlpack(tensor: Tensor) -> Any:
    """Export a tensor as a DLPack capsule, which can be used once, on CUDA's default stream.

    Where the other library's `from_dlpack` accepts the tensor itself, prefer to pass that.
    """
    return __dlpack__(tensor.detach())


def from_dlpack(
    ext_tensor: Any, *, device: devices.DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor that shares the memory of another library's array, or of a DLPack capsule.

    Memory that is marked read-only is copied. On a GPU, dropping the last view of the tensor waits
    for miniflow's kernels to finish, because the other library may then reuse the memory.
    """
    if isinstance(ext_tensor, Tensor):
        x, is_read_only = ext_tensor.detach(), False
    else:
        x, is_read_only = _imported(ext_tensor)
    target = x.device if device is None else resolve(device)
    if copy is False and (is_read_only or target is not x.device):
        raise BufferError("from_dlpack: read-only memory, or another device, needs a copy")
    return x.to(target, copy=bool(copy or is_read_only))


def is_foreign(value: object) -> bool:
    """Whether `value` is a tensor of another framework, such as PyTorch."""
    return hasattr(value, "__dlpack__") and hasattr(value, "detach") and not is_tensor(value)


def refuse_foreign(name: str, values: Iterable[object]) -> None:
    for value in filter(is_foreign, values):
        raise TypeError(f"{name}: expected a miniflow tensor, got {type_name(value)}") from None


def borrowed(foreign: Any) -> Tensor:
    """The values of another framework's tensor, without its autograd history."""
    return from_dlpack(foreign.detach())


def _capsule_of(producer: Any) -> Any:
    device = _device(producer.__dlpack_device__())
    backend: Any = backend_of(device)
    stream = None if device is devices.CPU else backend.stream
    try:
        return producer.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0 does not take max_version
        return producer.__dlpack__(stream=stream)


def _imported(source: Any) -> tuple[Tensor, bool]:
    is_capsule = type(source).__name__ == "PyCapsule"
    if not (is_capsule or hasattr(source, "__dlpack__")):
        raise TypeError(f"from_dlpack: expected an array or a capsule, got {type(source).__name__}")
    described = _native.import_dlpack(source if is_capsule else _capsule_of(source))
    owner, address, device_code, type_code, shape, strides, is_read_only = described
    device, dtype = _device(device_code), _DTYPES.get(type_code)
    if dtype is None:
        raise BufferError(f"from_dlpack: no dtype has the (code, bits, lanes) {type_code}")
    backwards = any(stride < 0 and size > 1 for size, stride in zip(shape, strides or ()))
    if backwards or address % dtype.itemsize:
        raise BufferError("from_dlpack: expected aligned memory and no negative strides; copy it")
    if is_capsule and device is not devices.CPU:  # the producer was not told our stream
        _drain(device, only_ours=False)
    strides = None if strides is None else tuple(map(abs, strides))
    meta = Meta(shape, dtype, device, strides, aligned=address % ALIGNMENT == 0)
    storage = BorrowedStorage(address, meta.nbytes, _Loan(owner, device, None))
    return wrap(storage, meta), bool(is_read_only)
