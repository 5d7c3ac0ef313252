"""Tensor's odds and ends: Python's protocols, questions about kind, and the old constructors."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from typing import Any

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import Size
from miniflow.core.methods import attach, method
from miniflow.core.modes import thread
from miniflow.core.tensor import Operand, Tensor, wrap
from miniflow.ops.creation import empty
from miniflow.ops.host import tensor
from miniflow.ops.limits import get_default_dtype
from miniflow.runtime.backend import backend_of, resolve
from miniflow.runtime.cuda import transfer
from miniflow.runtime.cuda.loader import probe

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "detach", "get_default_device",
    "is_complex", "is_floating_point", "is_signed", "numel",
]  # fmt: skip

detach, is_floating_point, numel = Tensor.detach, Tensor.is_floating_point, Tensor.numel


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(self.unbind(0))


@method
def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0)


@method
def __contains__(self: Tensor, element: Operand) -> bool:
    return bool(self.eq(element).any())


@method
def __pos__(self: Tensor) -> Tensor:
    return self


@method
def __rmatmul__(self: Tensor, other: Tensor) -> Tensor:
    return other.matmul(self) if isinstance(other, Tensor) else NotImplemented


@method
def detach_(self: Tensor) -> Tensor:
    """Make this very tensor a leaf that needs no gradient."""
    require(self._base is None, "detach_: a view cannot leave its base; use detach() instead")
    self._edge, self._requires_grad = None, False
    return self


@method
def is_complex(input: Tensor) -> bool:
    """False: there are no complex dtypes."""
    return False


@method
def is_signed(input: Tensor) -> bool:
    """Whether the dtype holds negative numbers."""
    return input.dtype.is_signed


def get_default_device() -> devices.device:
    """The CPU: where tensors are made unless a device is given."""
    return devices.CPU


@method
def get_device(self: Tensor) -> int:
    """The number of the tensor's GPU, or -1 on the CPU."""
    return -1 if self.device.index is None else self.device.index


@method
def pin_memory(self: Tensor) -> Tensor:
    """A copy in page-locked memory, which uploads quicker. Without a GPU, the tensor itself."""
    require(not self.is_cuda, f"pin_memory: expected a CPU tensor, got one on {self.device}")
    if thread.modes.tracer or is_pinned(self) or not probe()[0]:
        return self
    return pinned_empty(self._meta.dense()).copy_(self)


@method
def is_pinned(self: Tensor) -> bool:
    return not thread.modes.tracer and transfer.is_pinned(self.data_ptr())


def pinned_empty(meta: Meta) -> Tensor:
    from miniflow.runtime.cuda import pinned

    return wrap(pinned.allocate(backend_of(resolve("cuda")), meta.nbytes), meta)


def _is_cpu(self: Tensor) -> bool:
    return self.device is devices.CPU


def _never(self: Tensor) -> bool:
    return False


def _version(self: Tensor) -> int:
    return self._storage.version


def _itemsize(self: Tensor) -> int:
    return self.dtype.itemsize


def _nbytes(self: Tensor) -> int:
    return self.numel() * self.dtype.itemsize


attach("_version", property(_version))
attach("is_cpu", property(_is_cpu))
attach("is_sparse", property(_never))
attach("is_mps", property(_never))
attach("is_meta", property(_never))
attach("is_nested", property(_never))
attach("itemsize", property(_itemsize))
attach("nbytes", property(_nbytes))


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


def _new_tensor(cls: builtins.type[Tensor], /, *arguments: Any, **options: Any) -> Tensor:
    device = options.pop("device", None)
    if options:
        raise TypeError(f"Tensor: unexpected arguments {list(options)}; use miniflow.tensor")
    is_tensor = len(arguments) == 1 and isinstance(arguments[0], Tensor)
    x = _construct(arguments, arguments[0].dtype if is_tensor else get_default_dtype(), device)
    x.__class__ = cls
    return x


attach("__new__", staticmethod(_new_tensor))


@method
def new(self: Tensor, *arguments: Any) -> Tensor:
    """`Tensor(...)`, in this tensor's dtype and on its device."""
    return _construct(arguments, self.dtype, self.device)


class _TensorType(builtins.type):
    """Such as FloatTensor: a constructor, and to isinstance the type of CPU tensors of a dtype."""

    dtype: dtypes.dtype

    def __call__(cls, *arguments: Any, device: devices.DeviceLike | None = None) -> Tensor:
        return _construct(arguments, cls.dtype, device)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor) and x.dtype is cls.dtype and not x.is_cuda


_TYPES: dict[dtypes.dtype, _TensorType] = {}


def _tensor_type(kind: str, dtype: dtypes.dtype) -> Any:
    _TYPES[dtype] = _TensorType(f"{kind}Tensor", (), {"dtype": dtype, "__module__": "miniflow"})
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


@method
def type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type; or the tensor in a dtype, in a type, or in one so named."""
    if dtype is None:
        return f"miniflow.{'cuda.' * self.is_cuda}{_TYPES[self.dtype].__name__}"
    if isinstance(dtype, _TensorType):
        return self.to(devices.CPU, dtype.dtype)
    if not isinstance(dtype, str):
        return self.to(dtype=dtype)
    *path, name = dtype.split(".")
    for known in _TYPES.values():
        if known.__name__ == name:
            return (self.cuda() if "cuda" in path else self.cpu()).to(known.dtype)
    raise ArgumentError(f'type: expected a name such as "miniflow.FloatTensor", got {dtype!r}')
