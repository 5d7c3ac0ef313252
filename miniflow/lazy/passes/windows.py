"""Arithmetic on windows, for the passes that move a slice or a transpose across an op.

A window (`Ref`) is a view of a value: a shape, strides and an offset. If `y = x + b`, and something
reads the window `y[:, :n]`, then `seen_like` finds the matching windows `x[:, :n]` and `b[:n]`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from miniflow.base.strides import broadcast_strides, memory_order, merge_axes
from miniflow.lazy.ir import Ref


def seen_like(view: Ref, output: Ref, operand: Ref) -> Ref | None:
    """The window on `operand` whose elements correspond to those that `view` shows of `output`.

    `output` shows the whole of a value, `view` is any window on that value, and `operand`
    broadcasts to `output`. Returns None if strides cannot describe the result.
    """
    shape = output.meta.shape
    order = memory_order(shape, output.meta.strides)
    spread = broadcast_strides(operand.meta.shape, operand.meta.strides, shape)
    sizes, (steps, moves) = merge_axes(
        *(tuple(each[axis] for axis in order) for each in (shape, output.meta.strides, spread))
    )
    first, along, last = _coordinates(view, steps)
    if view.meta.dtype is not output.meta.dtype or any(map(operator.ge, last, sizes)):
        return None
    return _window(operand, view, first, along, moves)


def seen_in_part(view: Ref, whole: Ref, axis: int, start: int, part: Ref) -> Ref | None:
    """The window on `part` with the same elements as `view`, or None if some lie outside `part`.

    `whole` is a concatenation that holds `part` from index `start` along `axis`.
    """
    shape = whole.meta.shape
    order = [a for a in memory_order(shape, whole.meta.strides) if shape[a] > 1]
    first, along, last = _coordinates(view, [whole.meta.strides[a] for a in order])
    starts = [start * (a == axis) for a in order]
    first, last = (list(map(operator.sub, each, starts)) for each in (first, last))
    is_inside = all(
        0 <= low <= high < part.meta.shape[a] for low, high, a in zip(first, last, order)
    )
    if view.meta.dtype is not part.meta.dtype or not (is_inside and part.meta.numel):
        return None
    return _window(part, view, first, along, [part.meta.strides[a] for a in order])


def _coordinates(view: Ref, steps: Sequence[int]) -> tuple[list[int], list[list[int]], list[int]]:
    """Express a view in the coordinates of a dense tensor whose strides are `steps`.

    Returns the view's first element, one step along each of its axes, and its last element. The
    last element lies outside the tensor's shape if stepping wraps around one of the tensor's axes.
    """

    def split(distance: int) -> list[int]:
        found = []
        for step in steps:
            found.append(distance // step)
            distance %= step
        return found

    meta = view.meta
    first = split(view.offset // meta.dtype.itemsize)
    along = [split(stride * (size > 1)) for size, stride in zip(meta.shape, meta.strides)]
    reach = [[(size - 1) * n for n in step] for size, step in zip(meta.shape, along)]
    return first, along, [sum(each) for each in zip(first, *reach)]


def _window(
    base: Ref, view: Ref, first: list[int], along: list[list[int]], strides: Sequence[int]
) -> Ref:
    offset, *steps = (sum(map(operator.mul, each, strides)) for each in (first, *along))
    return window_on(base, view.meta.shape, steps, offset)


def window_on(base: Ref, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Ref:
    """Another window on the value of `base`. `offset` counts elements from the start of `base`."""
    meta = base.meta.view(shape, strides, offset)
    return Ref(base.value, meta, base.offset + offset * meta.dtype.itemsize)


def narrowed(ref: Ref, axis: int, start: int, length: int) -> Ref:
    shape = [length if a == axis else size for a, size in enumerate(ref.meta.shape)]
    return window_on(ref, shape, ref.meta.strides, start * ref.meta.strides[axis])


def without_repeats(ref: Ref) -> Ref:
    """The same window, with each broadcast axis shrunk to size 1."""
    meta = ref.meta
    return window_on(
        ref, [n if s else min(n, 1) for n, s in zip(meta.shape, meta.strides)], meta.strides
    )


def bytes_shown(ref: Ref) -> int:
    sizes = (size for size, stride in zip(ref.meta.shape, ref.meta.strides) if stride)
    return math.prod(sizes) * ref.meta.dtype.itemsize
