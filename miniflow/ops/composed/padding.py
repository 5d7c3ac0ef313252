"""Padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import integers
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import arange, filled
from miniflow.ops.limits import check_fits

# For each mode: given positions that may lie outside an axis of some size, where to copy from.
_SOURCES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "reflect": lambda at, size: (size - 1) - (at.abs() - (size - 1)).abs(),
    "replicate": lambda at, size: at.clamp(0, size - 1),
    "circular": lambda at, size: at % size,
}


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Pad the last dims by (left, right), then (top, bottom) and so on. A negative amount cuts.

    The modes are "constant", "reflect", "replicate" and "circular".
    """
    amounts = integers("pad", [pad])
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise ArgumentError(f"pad: expected at most {input.ndim} pairs of amounts, got {amounts}")
    margins = list(zip(reversed(range(input.ndim)), amounts[::2], amounts[1::2]))
    if mode == "constant":
        check_fits("pad", value, input.dtype)
        return _pad_with(input, margins, 0 if value is None else value)
    require(mode in _SOURCES, f"pad: mode must be one of {['constant', *_SOURCES]}, got {mode!r}")
    require(not value, f'pad: only the mode "constant" takes a value, got {mode!r}')
    for axis, before, after in margins:
        if mode == "circular" and min(before, after) < 0:  # cut first, so cut parts do not wrap
            input = _pad_with(input, [(axis, min(before, 0), min(after, 0))], 0)
            before, after = max(before, 0), max(after, 0)
        size = input.shape[axis]
        most = {"reflect": size - 1, "circular": size}.get(mode, max(before, after))
        fits = size and max(before, after) <= most and before + size + after > 0
        require(fits, f"pad: cannot {mode}-pad a dim of size {size} by {before} and {after}")
        positions = arange(-before, size + after, device=input.device)
        input = input.index_select(axis, _SOURCES[mode](positions, size))
    return input


def _pad_with(x: Tensor, margins: list[tuple[int, int, int]], value: float) -> Tensor:
    shape, inside = list(x.shape), [slice(None)] * x.ndim
    for axis, before, after in margins:
        kept = x.shape[axis] + min(before, 0) + min(after, 0)
        require(kept >= 0, f"pad: cannot cut a dim of size {x.shape[axis]} by {before} and {after}")
        shape[axis] += before + after
        inside[axis] = slice(max(before, 0), max(before, 0) + kept)
        x = x if kept == x.shape[axis] else x.narrow(axis, max(-before, 0), kept)
    padded = filled(x._meta.new(shape), value)
    padded[tuple(inside)] = x
    return padded
