"""Conversions between tensors and Python's numbers, lists and NumPy's arrays."""

from __future__ import annotations

import operator
import warnings
from typing import Any

import numpy as np

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.core.methods import method
from miniflow.core.modes import switched, thread
from miniflow.core.tensor import Tensor, wrap
from miniflow.ops.convert import clone, to
from miniflow.runtime.storage import BorrowedStorage

__all__ = ["as_tensor", "from_numpy", "tensor"]

_WIDENED = (np.uint16, np.uint32)  # common in token files; they are converted to int64


def numpy_dtype(dtype: dtypes.dtype) -> np.dtype[Any]:
    if dtype is dtypes.bfloat16:
        import ml_dtypes  # slow to import, and only this needs it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype._name)


def from_numpy(array: np.ndarray[Any, Any], /) -> Tensor:
    """A CPU tensor that shares the array's memory, unless it is read-only, uint16 or uint32."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    if array.dtype in _WIDENED or not array.flags.writeable:
        warnings.warn("from_numpy: a read-only, uint16 or uint32 array is copied", stacklevel=3)
        return tensor(array, device=devices.CPU)
    dtype = dtypes.BY_NAME.get(array.dtype.name)
    if dtype is None:
        raise TypeError(f"from_numpy: expected one of {list(dtypes.BY_NAME)}, got {array.dtype}")
    if not _is_shareable(array):
        raise ArgumentError(
            "from_numpy: expected an aligned array in native byte order and without "
            "negative strides; tensor(array) makes a copy of any other"
        )
    address = array.__array_interface__["data"][0]
    strides = [abs(stride) // dtype.itemsize for stride in array.strides]
    meta = Meta(array.shape, dtype, devices.CPU, strides, aligned=address % ALIGNMENT == 0)
    return wrap(BorrowedStorage(address, meta.nbytes, array), meta)


def _is_shareable(array: np.ndarray[Any, Any]) -> bool:
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    walkable = all(step >= 0 and step % array.itemsize == 0 for step in steps)
    return walkable and array.flags.writeable and array.flags.aligned and array.dtype.isnative


def tensor(
    data: Any,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A new tensor with a copy of `data`: a number, nested sequences, a NumPy array or a tensor.

    >>> flow.tensor([[1, 2], [3, 4]])
    tensor([[1, 2],
            [3, 4]])
    >>> flow.tensor([0.5], requires_grad=True)
    tensor([0.5000], requires_grad=True)
    """
    device = devices.defaults.stack[-1] if device is None else device
    if isinstance(data, Tensor):
        copied = to(data.detach(), device=device, dtype=dtype, copy=True)
        return copied.requires_grad_(requires_grad)
    try:
        array = np.asarray(_on_the_host(data) if isinstance(_first_item(data), Tensor) else data)
    except TypeError:  # NumPy met a tensor on a GPU
        array = np.asarray(_on_the_host(data))
    if array.dtype in _WIDENED:
        array = array.astype(np.int64)
    if array.dtype.kind in "OSU":
        got = "other objects or larger integers" if array.dtype.kind == "O" else "strings"
        raise TypeError(f"tensor: expected numbers that fit in 64 bits, got {got}")
    if not _is_shareable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if dtype is None and array.dtype in (np.float64, np.complex128) and not _holds_float64(data):
        dtype = dtypes.DEFAULT_OF_KIND[dtypes.BY_NAME[array.dtype.name]._kind]
    with switched(tracer=None):
        result = to(from_numpy(array), device=device, dtype=dtype, copy=True).contiguous()
    if tracer := thread.modes.tracer:
        result = clone(tracer.literal(result))  # each replay starts from the same values
    return result.requires_grad_(requires_grad)


def _first_item(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data


def _on_the_host(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_on_the_host(item) for item in data]
    if not isinstance(data, Tensor):
        return data
    values = read(data, "tensor()")
    return values.reshape(()) if values.size == 1 else values  # a number, as in PyTorch


def _holds_float64(data: Any) -> bool:
    """Whether the data has a float64 dtype of its own. Python's floats get the default dtype."""
    return str(getattr(_first_item(data), "dtype", "")).endswith(("float64", "complex128"))


def as_tensor(
    data: Any, dtype: dtypes.dtype | None = None, device: devices.DeviceLike | None = None
) -> Tensor:
    """Like `tensor`, but shares memory and autograd history with `data` wherever it can."""
    is_array = isinstance(data, np.ndarray) and data.dtype not in _WIDENED
    if is_array and _is_shareable(data) and not thread.modes.tracer:
        data = from_numpy(data)
    if isinstance(data, Tensor):
        return to(data, devices.defaults.stack[-1] if device is None else device, dtype=dtype)
    return tensor(data, dtype, device)


class _Memory:
    """Shows NumPy a tensor's memory, and keeps it alive for as long as the array lives."""

    def __init__(self, x: Tensor) -> None:
        self.storage = x._storage
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(x.shape),
            "strides": tuple(stride * x.dtype.itemsize for stride in x.stride()),
            "typestr": f"|V{x.dtype.itemsize}",
            "data": (x.data_ptr(), False),
        }


def read(x: Tensor, reader: str) -> np.ndarray[Any, Any]:
    """The tensor's values as an array on the host.

    A graph cannot read a value that it has yet to compute, and `reader` names the caller in that
    error.
    """
    if tracer := thread.modes.tracer:
        x = tracer.constant(x, reader)
    if x.device is not devices.CPU:
        with switched(tracer=None):
            x = to(x.detach(), devices.CPU)
    return np.asarray(_Memory(x)).view(numpy_dtype(x.dtype))


@method
def numpy(input: Tensor, *, force: bool = False) -> np.ndarray[Any, Any]:
    """An array that shares a CPU tensor's memory, or a copy of a GPU tensor with `force`."""
    if input.is_cuda and not force:
        raise TypeError(f"numpy: expected a CPU tensor, got one on {input.device}; call .cpu()")
    return read(input, "numpy()")


@method
def __array__(input: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
    return np.array(numpy(input), dtype=dtype, copy=copy)


@method
def tolist(input: Tensor) -> Any:
    """The values as nested lists of Python numbers. It waits for the device."""
    return read(input, "tolist()").tolist()


def _only_value(x: Tensor, reader: str) -> Any:
    if x.numel() != 1:
        hint = "any() or all()" if reader == "bool()" else "sum() or mean(), or use tolist()"
        got = f"got shape {tuple(x.shape)}" + f": reduce it first with {hint}" * (x.numel() > 0)
        raise ArgumentError(f"{reader}: expected one element, {got}")
    return read(x, reader).item()


@method
def item(input: Tensor) -> Any:
    """The only element, as a Python number. On a GPU, this waits until it has been computed.

    >>> flow.tensor([1.0, 2.0]).sum().item()
    3.0
    """
    return _only_value(input, "item()")


@method
def __bool__(input: Tensor) -> bool:
    return bool(_only_value(input, "bool()"))


@method
def __float__(input: Tensor) -> float:
    return float(_only_value(input, "float()"))


@method
def __complex__(input: Tensor) -> complex:
    return complex(_only_value(input, "complex()"))


@method
def __int__(input: Tensor) -> int:
    return int(_only_value(input, "int()"))


@method
def __index__(input: Tensor) -> int:
    if input.dtype._is_differentiable or input.numel() != 1:
        raise TypeError(f"an index or a size must be a single integer, got {input._meta}")
    return operator.index(_only_value(input, "use as an index"))


@method
def __format__(input: Tensor, spec: str) -> str:
    return format(item(input), spec) if input.ndim == 0 else object.__format__(input, spec)
