"""Everything about a tensor except its data: all that inference and planning may see."""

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
    """Interned, so that a cache key of metas hashes and compares by identity."""

    # A cached property slows every other attribute down, unless that has a slot.
    __slots__ = (
        "__dict__", "__weakref__", "aligned", "device", "dtype", "is_contiguous", "is_number",
        "nbytes", "ndim", "numel", "shape", "strides",
    )  # fmt: skip

    shape: Size
    strides: Strides
    dtype: dtypes.dtype
    device: devices.device
    aligned: bool  # the first element's address is a multiple of ALIGNMENT
    is_number: bool  # stands for a Python number, which fits any device and promotes weakly
    ndim: int
    numel: int
    nbytes: int  # from the first element to the end of the last, gaps included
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
        """Contiguous under some order of the axes: no gaps and no repeats."""
        return self._has_strides(self.dense().strides)

    @functools.cached_property
    def has_repeats(self) -> bool:
        """Expanded, so that several elements share an address."""
        return self.numel > 0 and any(n > 1 and not s for n, s in zip(self.shape, self.strides))

    def same_layout(self, other: Meta) -> bool:
        """Equal shapes, and equal strides wherever they matter."""
        return self is other or (self.shape == other.shape and self._has_strides(other.strides))

    def new(self, shape: Iterable[int] | None = None, dtype: dtypes.dtype | None = None) -> Meta:
        """A fresh contiguous tensor on the same device."""
        return Meta(self.shape if shape is None else shape, dtype or self.dtype, self.device)

    def dense(self, dtype: dtypes.dtype | None = None) -> Meta:
        """A fresh tensor of this shape, with its axes in the same order in memory."""
        return _dense(self, dtype or self.dtype)

    def view(self, shape: Iterable[int], strides: Sequence[int], offset: int = 0) -> Meta:
        """Another look at the same memory, starting `offset` elements further on."""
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
    """PyTorch's promotion: 0-d tensors, then numbers, count only if they are of a higher kind."""
    ranks: list[list[dtypes.dtype]] = [[], [], []]
    for meta in metas:
        if meta.is_number:
            ranks[2].append(dtypes.DEFAULT_OF_KIND[meta.dtype._kind])
        else:
            ranks[meta.ndim == 0].append(meta.dtype)
    candidates = [functools.reduce(dtypes.promote_types, rank) for rank in ranks if rank]
    highest = max(candidates, key=lambda dtype: dtype._kind)  # the first of the highest kind
    if highest.is_complex and candidates[0].is_floating_point:
        return dtypes.complex_of(candidates[0])
    return highest
