"""Tensors for other libraries and processes: DLPack, pickle and `copy`."""

from __future__ import annotations

import copy as copying
from typing import Any

import numpy as np

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor, own_attributes, wrap
from miniflow.ops.dlpack import from_dlpack, to_dlpack
from miniflow.ops.host import numpy_dtype, read, tensor

__all__ = ["from_dlpack", "to_dlpack"]


@method
def __copy__(self: Tensor) -> Tensor:
    twin = object.__new__(type(self))
    twin.data = self
    vars(twin).update(own_attributes(self))
    return twin.requires_grad_(self.requires_grad)


@method
def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
    """Copy a leaf tensor. Tensors that share memory still share it if they are copied together."""
    if not self.is_leaf:
        raise RuntimeError("only a leaf tensor can be deep-copied; use detach() or clone()")
    storage, meta, offset = self._storage, self._meta, self._offset
    if (storage, meta.dtype) not in memo:
        count, aligned = storage.nbytes // meta.dtype.itemsize, meta.aligned and not offset
        whole = Meta([count], meta.dtype, meta.device, aligned=aligned)
        memo[storage, meta.dtype] = wrap(storage, whole).clone()._storage
    twin = memo[id(self)] = object.__new__(type(self))
    meta = Meta(meta.shape, meta.dtype, meta.device, meta.strides, offset % ALIGNMENT == 0)
    twin._storage, twin._meta, twin._offset = memo[storage, meta.dtype], meta, offset
    twin.grad = copying.deepcopy(self._grad, memo)
    vars(twin).update(copying.deepcopy(own_attributes(self), memo))
    return twin.requires_grad_(self.requires_grad)


@method
def __reduce_ex__(self: Tensor, protocol: Any) -> Any:
    values = read(self, "pickle").tobytes()
    fields = (values, self.dtype._name, tuple(self.shape), str(self.device), self.requires_grad)
    return _unpickled, fields, own_attributes(self) or None


def _unpickled(
    values: bytes, dtype: str, shape: tuple[int, ...], device: str, requires_grad: bool
) -> Tensor:
    """Pickles name this function, so it must keep its name and its arguments."""
    array = np.frombuffer(values, numpy_dtype(dtypes.BY_NAME[dtype])).reshape(shape)
    return tensor(array, device=device, requires_grad=requires_grad)
