"""Sliding windows over the trailing dims, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from miniflow.base.errors import require
from miniflow.base.strides import Shape, integers
from miniflow.core.tensor import Tensor
from miniflow.ops.composed.padding import pad
from miniflow.ops.concatenation import stack
from miniflow.ops.views import Slice

Sizes: TypeAlias = int | Sequence[int]


def per_dim(name: str, sizes: Sizes, ndim: int, least: int = 1) -> Shape:
    """Return one size for each of `ndim` dims. A single size is repeated."""
    given = tuple(integers(name, [sizes]))
    valid = len(given) in (1, ndim) and min(given) >= least
    require(valid, f"{name} must be {ndim} integers of at least {least}, or one; got {sizes}")
    return given * (ndim // len(given))


def check_spatial(name: str, x: Tensor, ndim: int) -> None:
    fits = x.ndim in (ndim + 1, ndim + 2)
    dims = "channels, length" if ndim == 1 else "channels, height, width"
    require(fits, f"{name}: the input must be (batch, {dims}) or ({dims}), got {tuple(x.shape)}")


class Window(NamedTuple):
    """How a window moves along one dim."""

    size: int
    stride: int
    dilation: int
    before: int  # padding
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def count(self, length: int) -> int:
        """How many positions the window has along a dim of this length: the output's size."""
        return (self.before + length + self.after - self.span) // self.stride + 1


def padded(x: Tensor, windows: Sequence[Window], fill: float = 0, mode: str = "constant") -> Tensor:
    widths = [width for window in reversed(windows) for width in (window.before, window.after)]
    return pad(x, widths, mode, fill or None) if any(widths) else x


def place_counts(name: str, lengths: Sequence[int], windows: Sequence[Window]) -> list[int]:
    """The number of window positions along each dim. Raises if a window does not fit at all."""
    counts = [window.count(length) for window, length in zip(windows, lengths)]
    spans, room = tuple(window.span for window in windows), tuple(lengths)
    problem = f"a window of {spans} does not fit in the input's sizes {room} and their padding"
    require(min(counts) > 0, f"{name}: {problem}")
    return counts


def patches(name: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Gather each window's contents, from (..., *lengths) to (..., *window sizes, *counts)."""
    first = x.ndim - len(windows)
    counts = place_counts(name, x.shape[first:], windows)
    x = padded(x, windows)
    for i, (window, count) in enumerate(zip(windows, counts)):
        axis = i - len(windows) + x.ndim
        if window.span == window.size == window.stride:  # adjacent windows need no copy
            tiles = x.narrow(axis, 0, count * window.size).unflatten(axis, (count, window.size))
            x = tiles.movedim(axis + 1, first + i)
        else:
            starts = range(0, window.span, window.dilation)
            x = stack([Slice(axis, start, count, window.stride)(x) for start in starts], first + i)
    return x
