"""Storages, and tensors over existing buffers. Libraries that load weights use these."""

from __future__ import annotations

import enum
import os
from typing import Any, Self

import numpy as np

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.core.methods import attach, method
from miniflow.core.tensor import Tensor, wrap
from miniflow.ops.creation import empty
from miniflow.ops.host import as_tensor, from_numpy, numpy_dtype, tensor
from miniflow.ops.limits import get_default_dtype

__all__ = ["TypedStorage", "UntypedStorage", "asarray", "frombuffer", "layout", "strided"]

_WIDEST_ELEMENT = 8  # bytes that a kernel reads as one number


class layout(enum.Enum):
    """How elements are arranged. Every tensor is strided."""

    strided = enum.auto()


strided = layout.strided


def _layout(self: Tensor) -> layout:
    """Always `strided`: miniflow has no sparse tensors."""
    return strided


attach("layout", property(_layout))


class TypedStorage:
    """The whole block of memory that a tensor and its views share, as elements of its dtype."""

    _elements: Tensor

    @classmethod
    def _over(cls, elements: Tensor) -> Self:
        self = object.__new__(cls)
        self._elements = elements
        return self

    @property
    def dtype(self) -> dtypes.dtype:
        """The dtype of the elements."""
        return self._elements.dtype

    @property
    def device(self) -> devices.device:
        """The device that holds the memory."""
        return self._elements.device

    def data_ptr(self) -> int:
        """The address of the first byte. Tensors that share memory have the same address here."""
        return self._elements.data_ptr()

    def size(self) -> int:
        """The number of elements."""
        return self._elements.numel()

    __len__ = size

    def element_size(self) -> int:
        """The number of bytes in one element."""
        return self._elements.itemsize

    def nbytes(self) -> int:
        """The number of bytes in the whole storage."""
        return self._elements.nbytes

    def tolist(self) -> list[Any]:
        """The elements, as a list of Python numbers."""
        return self._elements.tolist()

    def untyped(self) -> UntypedStorage:
        """The same memory, as bytes."""
        return UntypedStorage._over(self._elements.view(dtypes.uint8))

    def __getitem__(self, index: int | slice) -> Any:
        found = self._elements[index]
        return self._over(found) if isinstance(index, slice) else found.item()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.nbytes()} bytes on {self.device}>"


class UntypedStorage(TypedStorage):
    """A block of memory, as bytes. The constructor allocates `size` bytes and does not set them."""

    def __init__(self, size: int = 0, *, device: devices.DeviceLike = "cpu") -> None:
        self._elements = empty(size, dtype=dtypes.uint8, device=device)

    @classmethod
    def from_file(
        cls, filename: str | os.PathLike[str], shared: bool = False, nbytes: int = 0
    ) -> Self:
        """Map a file's first `nbytes` into memory. Writes reach the file only with `shared`."""
        size = os.path.getsize(filename)
        require(0 <= nbytes <= size, f"from_file: {filename} has {size} bytes, not {nbytes}")
        if not nbytes:
            return cls()
        return cls._over(
            from_numpy(np.memmap(filename, np.uint8, "r+" if shared else "c", 0, nbytes))
        )


def _whole(x: Tensor, dtype: dtypes.dtype) -> Tensor:
    aligned = x._meta.aligned and x._offset % ALIGNMENT == 0
    count = x._storage.nbytes // dtype.itemsize
    return wrap(x._storage, Meta([count], dtype, x.device, aligned=aligned))


@method
def untyped_storage(self: Tensor) -> UntypedStorage:
    """The bytes that this tensor and its views share."""
    return UntypedStorage._over(_whole(self, dtypes.uint8))


@method
def storage(self: Tensor) -> TypedStorage:
    """The elements that this tensor and its views share."""
    return TypedStorage._over(_whole(self, self.dtype))


def frombuffer(
    buffer: Any,
    *,
    dtype: dtypes.dtype,
    count: int = -1,
    offset: int = 0,
    requires_grad: bool = False,
) -> Tensor:
    """A vector that shares a buffer's memory. A read-only or unaligned buffer is copied."""
    array = np.frombuffer(buffer, numpy_dtype(dtype), count, offset)
    return as_tensor(array, dtype, devices.CPU).requires_grad_(requires_grad)


def asarray(
    obj: Any,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """Like `as_tensor`, but also reads the bytes of a storage or a buffer as `dtype`.

    `copy=True` always copies, and `copy=False` raises where that cannot be avoided.
    """
    is_shared = True
    if isinstance(obj, TypedStorage):
        raw = obj.untyped()._elements
        # Some files place their tensors at odd offsets, where no kernel may read numbers.
        is_shared = raw.data_ptr() % _WIDEST_ELEMENT == 0
        source = (raw if is_shared else raw.clone()).view(dtype or get_default_dtype())
    elif isinstance(obj, bytes | bytearray | memoryview):
        source = frombuffer(obj, dtype=dtype or get_default_dtype())
        is_shared = np.may_share_memory(source.numpy(), np.frombuffer(obj, np.uint8))
    elif isinstance(obj, np.ndarray):
        source = as_tensor(obj, device=devices.CPU)
        is_shared = np.may_share_memory(source.numpy(), obj)
    elif isinstance(obj, Tensor):
        source = obj
    else:
        source, is_shared = tensor(obj, dtype, device), False
    result = as_tensor(source, dtype, device)
    is_shared = is_shared and result is source
    require(is_shared or copy is not False, "asarray: this needs a copy, but got copy=False")
    result = result.clone() if copy and is_shared else result
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.detach().requires_grad_(requires_grad)
