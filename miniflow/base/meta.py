"""Meta: everything about a tensor except its data, such as its shape, strides and dtype.

Inference and planning see only metas, so their results can be cached and serve any tensors with the
same metas. This file also holds the rule that promotes the dtypes of an op's operands.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Sequence

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.strides import Size, Strides, dense_strides, memory_order

ALIGNMENT = 16  # bytes: the widest access that a CUDA thread makes


class Meta:
    """The shape, strides, dtype, device and alignment of a tensor.

    Metas are interned: equal metas are the same object. A cache key made of metas is therefore
    hashed and compared by identity, which is fast.
    """

    # A cached property needs a `__dict__`, which slows access to every attribute that has no slot.
    __slots__ = (
        "__dict__", "__weakref__", "aligned", "device", "dtype", "is_contiguous", "is_number",
        "nbytes", "ndim", "numel", "shape", "strides",
    )  # fmt: skip

    shape: Size
    strides: Strides
    dtype: dtypes.dtype
    device: devices.device
    aligned: bool  # the first element's address is a multiple of ALIGNMENT
    # It describes a Python number, which fits any device and has the lowest rank in promotion.
    is_number: bool
    ndim: int
    numel: int
    nbytes: int  # from the first element to the end of the last element, gaps included
    is_contiguous: bool

    def __new__(
        cls,
        shape: Iterable[int],
        dtype: dtypes.dtype,
        device: devices.device,
        strides: Sequence[int] | None = None,
        aligned: bool = True,
        is_number: bool = False,
    ) -> Meta:
        shape = Size(shape)
        packed = dense_strides(shape)
        strides = packed if strides is None else tuple(strides)
        key = (shape, dtype, device, strides, aligned, is_number)
        if (known := _interned.get(key)) is not None:
            return known
        require(min(shape, default=0) >= 0, f"sizes must not be negative, got {tuple(shape)}")
        require(math.prod(filter(None, shape)) < 2**59, f"shape {tuple(shape)} is too large")
        self = super().__new__(cls)
        self.shape, self.dtype, self.device, self.strides, self.aligned, self.is_number = key
        self.ndim, self.numel = len(shape), math.prod(shape)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides))
        self.nbytes = (last + 1) * dtype.itemsize if self.numel else 0
        self.is_contiguous = self._has_strides(packed)
        return _interned.setdefault(key, self)

    def _has_strides(self, strides: Strides) -> bool:
        pairs = zip(self.shape, self.strides, strides)
        return not self.numel or all(size == 1 or mine == theirs for size, mine, theirs in pairs)

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether the tensor is contiguous in some order of its axes: no gaps and no repeats."""
        return self._has_strides(self.dense().strides)

    @functools.cached_property
    def has_repeats(self) -> bool:
        """Whether several elements share an address, as they do after `expand`."""
        return self.numel > 0 and any(n > 1 and not s for n, s in zip(self.shape, self.strides))

    def same_layout(self, other: Meta) -> bool:
        """Whether the shapes are equal, and so are the strides of all axes longer than 1."""
        return self is other or (self.shape == other.shape and self._has_strides(other.strides))

    def new(self, shape: Iterable[int] | None = None, dtype: dtypes.dtype | None = None) -> Meta:
        """The meta of a new contiguous tensor on the same device."""
        return Meta(self.shape if shape is None else shape, dtype or self.dtype, self.device)

    def dense(self, dtype: dtypes.dtype | None = None) -> Meta:
        """The meta of a new dense tensor of this shape, with the same order of axes in memory."""
        return _dense(self, dtype or self.dtype)

    def view(self, shape: Iterable[int], strides: Sequence[int], offset: int = 0) -> Meta:
        """The meta of a view of the same memory, which starts `offset` elements further on."""
        aligned = self.aligned and offset * self.dtype.itemsize % ALIGNMENT == 0
        return Meta(shape, self.dtype, self.device, strides, aligned, self.is_number)

    def __repr__(self) -> str:
        if self.is_number:
            return self.dtype._kind.name.lower()
        strides = "" if self.is_contiguous else f"/{list(self.strides)}"
        return f"{self.dtype._name}{list(self.shape)}{strides}"


_interned: weakref.WeakValueDictionary[object, Meta] = weakref.WeakValueDictionary()


@functools.lru_cache(4096)
def _dense(meta: Meta, dtype: dtypes.dtype) -> Meta:
    strides = dense_strides(meta.shape, memory_order(meta.shape, meta.strides))
    return Meta(meta.shape, dtype, meta.device, strides)


NUMBER_METAS: dict[type, Meta] = {
    kind: Meta((), dtypes.checked_dtype("", kind, dtypes.bool_), devices.CPU, is_number=True)
    for kind in (bool, int, float, complex)
}


def result_dtype(metas: Iterable[Meta]) -> dtypes.dtype:
    """The dtype that these operands promote to, by PyTorch's rule.

    Tensors with axes rank first, then 0-d tensors, then Python numbers. An operand of a lower rank
    counts only if its kind (bool < integer < float < complex) is higher.
    """
    ranks: list[list[dtypes.dtype]] = [[], [], []]
    for meta in metas:
        if meta.is_number:
            ranks[2].append(dtypes.DEFAULT_OF_KIND[meta.dtype._kind])
        else:
            ranks[meta.ndim == 0].append(meta.dtype)
    candidates = [functools.reduce(dtypes.promote_types, rank) for rank in ranks if rank]
    highest = max(candidates, key=lambda dtype: dtype._kind)  # a tie goes to the better rank
    if highest.is_complex and candidates[0].is_floating_point:
        return dtypes.complex_of(candidates[0])
    return highest
