"""PyTorch's old constructors and type names, such as `FloatTensor` and `x.new()`."""

from __future__ import annotations

import builtins
from typing import Any

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.strides import Size
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import empty
from miniflow.ops.host import tensor

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip


def _construct(arguments: tuple[Any, ...], dtype: dtypes.dtype, device: Any) -> Tensor:
    """The old constructors take either data, or the sizes of a tensor whose values are not set."""
    if len(arguments) == 1 and isinstance(arguments[0], Tensor):
        return arguments[0].to(device, dtype)[...]
    if (
        len(arguments) == 1
        and hasattr(arguments[0], "__len__")
        and not isinstance(arguments[0], Size)
    ):
        return tensor(arguments[0], dtype, device)
    return empty(*arguments or [0], dtype=dtype, device=device)


@method
def new(self: Tensor, *arguments: Any, device: devices.DeviceLike | None = None) -> Tensor:
    """`Tensor(...)`, in this tensor's dtype and by default on its device."""
    return _construct(arguments, self.dtype, self.device if device is None else device)


class _TensorType(builtins.type):
    """The class of FloatTensor and the like, which are constructors and also serve isinstance."""

    dtype: dtypes.dtype

    def __call__(cls, *arguments: Any, device: devices.DeviceLike | None = None) -> Tensor:
        return _construct(arguments, cls.dtype, devices.CPU if device is None else device)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.dtype and x.device is devices.CPU


_TYPES: dict[dtypes.dtype, _TensorType] = {}


def _tensor_type(kind: str, dtype: dtypes.dtype) -> Any:
    doc = f"Makes a {dtype._name} CPU tensor from data, or an uninitialised one from sizes."
    members = {"dtype": dtype, "__module__": "miniflow", "__doc__": doc}
    _TYPES[dtype] = _TensorType(f"{kind}Tensor", (), members)
    return _TYPES[dtype]


BoolTensor = _tensor_type("Bool", dtypes.bool_)
ByteTensor = _tensor_type("Byte", dtypes.uint8)
CharTensor = _tensor_type("Char", dtypes.int8)
ShortTensor = _tensor_type("Short", dtypes.int16)
IntTensor = _tensor_type("Int", dtypes.int32)
LongTensor = _tensor_type("Long", dtypes.int64)
HalfTensor = _tensor_type("Half", dtypes.float16)
BFloat16Tensor = _tensor_type("BFloat16", dtypes.bfloat16)
FloatTensor = _tensor_type("Float", dtypes.float32)
DoubleTensor = _tensor_type("Double", dtypes.float64)
_tensor_type("ComplexFloat", dtypes.complex64)
_tensor_type("ComplexDouble", dtypes.complex128)


@method
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """With no argument, the name of the tensor's type, such as "miniflow.FloatTensor".

    Given a dtype, a type such as FloatTensor, or a type's name, it converts the tensor.
    """
    if dtype is None:
        return f"{self.dtype._library}.{'cuda.' * self.is_cuda}{_TYPES[self.dtype].__name__}"
    if isinstance(dtype, _TensorType):
        return self.to(devices.CPU, dtype.dtype)
    if not isinstance(dtype, str):
        return self.to(dtype=dtype)
    *path, name = dtype.split(".")
    for known in _TYPES.values():
        if known.__name__ == name:
            return (self.cuda() if "cuda" in path else self.cpu()).to(known.dtype)
    raise ArgumentError(f'type: expected a name such as "miniflow.FloatTensor", got {dtype!r}')
