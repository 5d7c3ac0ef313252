"""Buffers: what planners use in place of tensors, since addresses are known only at launch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.base.strides import Shape, Size, Strides, broadcast_strides, reshape_strides


class Buffer(NamedTuple):
    """Memory that starts `offset` bytes past launch argument number `slot`, laid out as `meta`."""

    slot: int
    offset: int
    meta: Meta
    by_value: bool = False  # the argument is a Python number itself, not an address

    @property
    def shape(self) -> Size:
        return self.meta.shape

    @property
    def strides(self) -> Strides:
        return self.meta.strides

    @property
    def dtype(self) -> dtypes.dtype:
        return self.meta.dtype

    @property
    def rows_aligned(self) -> bool:
        """Whether the last axis is contiguous and every row starts on a 16-byte boundary."""
        *outer, inner = zip(self.shape, self.strides)
        steps = (stride * self.dtype.itemsize for size, stride in outer if size > 1)
        packed = inner[0] == 1 or inner[1] == 1
        return self.meta.aligned and packed and all(step % ALIGNMENT == 0 for step in steps)

    def view(self, shape: Iterable[int], strides: Sequence[int], offset: int = 0) -> Buffer:
        """The same memory under other strides, from `offset` elements further on."""
        moved = self.offset + offset * self.dtype.itemsize
        return Buffer(self.slot, moved, self.meta.view(shape, strides, offset), self.by_value)

    def reshape(self, shape: Shape) -> Buffer | None:
        """A view in another shape, or None if the strides allow no such view."""
        strides = reshape_strides(self.shape, self.strides, shape)
        return None if strides is None else self.view(shape, strides)

    def permute(self, order: Sequence[int]) -> Buffer:
        return self.view([self.shape[i] for i in order], [self.strides[i] for i in order])

    def expand(self, shape: Shape) -> Buffer:
        return self.view(shape, broadcast_strides(self.shape, self.strides, shape))

    def narrow(self, axis: int, start: int, length: int) -> Buffer:
        shape = list(self.shape)
        shape[axis] = length
        return self.view(shape, self.strides, start * self.strides[axis])
