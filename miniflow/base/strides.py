"""Arithmetic on shapes and strides. Strides count elements and are never negative."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex, TypeAlias

from miniflow.base.errors import ArgumentError

Shape: TypeAlias = tuple[int, ...]
Strides: TypeAlias = tuple[int, ...]

CHANNELS_LAST = (0, 2, 3, 1)  # the order in memory of the axes (batch, channels, height, width)


class Size(tuple[int, ...]):
    """A tensor's shape, as a tuple of ints.

    >>> flow.zeros(2, 3).shape
    miniflow.Size([2, 3])
    """

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    def __repr__(self) -> str:
        return f"miniflow.Size({list(self)})"


def integers(name: str, arguments: Sequence[Any]) -> Shape:
    """The sizes or axes that a caller passed, either as `f(2, 3)` or as `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list):
        arguments = arguments[0]
    try:
        return tuple(map(operator.index, arguments))
    except TypeError:
        raise TypeError(f"{name}: expected integers, got {tuple(arguments)}") from None


def wrap_axis(name: str, axis: SupportsIndex, ndim: int) -> int:
    """Turn a negative axis into its index. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    index, count = operator.index(axis), max(ndim, 1)
    if not -count <= index < count:
        raise IndexError(f"{name}: dim must be in [{-count}, {count - 1}], got {index}")
    return index % count


def broadcast_shapes(*shapes: Sequence[int]) -> Size:
    """The shape that these shapes broadcast to.

    >>> flow.broadcast_shapes((4, 1), (3,))
    miniflow.Size([4, 3])
    """
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ArgumentError(f"shapes must broadcast, got {listed}")
    return Size(result)


def dense_strides(shape: Shape, order: Iterable[int] | None = None) -> Strides:
    """Strides without gaps, with the axes laid out in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else list(order)):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def memory_order(shape: Shape, strides: Strides) -> list[int]:
    """The axes by falling stride. An axis of size 1 or of stride 0 keeps its position."""
    moving = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return [next(ranked) if axis in moving else axis for axis in range(len(shape))]


def broadcast_strides(shape: Shape, strides: Strides, target: Shape) -> Strides:
    """The strides of a tensor that is broadcast to `target`: 0 along each repeated axis."""
    added = len(target) - len(shape)
    kept = (stride * (size == want) for size, stride, want in zip(shape, strides, target[added:]))
    return (0,) * added + tuple(kept)


def merge_axes(shape: Shape, *all_strides: Strides) -> tuple[Shape, list[Strides]]:
    """Merge neighbouring axes wherever every set of strides allows it, and drop axes of size 1.

    The new shape and strides visit the same elements in the same order, with fewer loops.
    """
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in all_strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(new[-1] == old[axis] * size for new, old in zip(merged, all_strides)):
            size *= sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in zip(merged, all_strides):
            new.append(old[axis])
    return tuple(sizes), [tuple(strides) for strides in merged]


def reshape_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """The strides of a view with the shape `target`, or None if reshaping needs a copy."""
    if math.prod(shape) <= 1:
        return dense_strides(target)
    sizes, (steps,) = merge_axes(shape, strides)
    runs = list(zip(sizes, steps))
    result = []
    left, step = runs.pop()
    for size in reversed(target):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))
