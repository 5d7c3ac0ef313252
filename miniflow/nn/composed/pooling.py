"""Max and average pooling. Each function is written once, for any number of spatial dims."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.nn.composed.windows import (
    Sizes,
    Window,
    check_spatial,
    padded,
    patches,
    per_dim,
    place_counts,
)
from miniflow.ops.concatenation import stack
from miniflow.ops.creation import ones
from miniflow.ops.max_pool import MaxPool, PoolAxis

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "avg_pool1d", "avg_pool2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

_ONE_ROW = PoolAxis(size=1, stride=1, dilation=1, padding=0, inputs=1, outputs=1)


def _check_input(name: str, x: Tensor, ndim: int) -> None:
    check_spatial(name, x, ndim)
    require(x.is_floating_point(), f"{name}: expected a floating dtype, got {x.dtype}")
    require(min(x.shape[-ndim:]), f"{name}: cannot pool an empty dim of {tuple(x.shape)}")


def _windows(
    name: str,
    lengths: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Window]:
    ndim, windows = len(lengths), []
    sizes = per_dim(f"{name}: kernel_size", kernel_size, ndim)
    strides = sizes if stride in (None, (), []) else per_dim(f"{name}: stride", stride or 0, ndim)
    dilations = per_dim(f"{name}: dilation", dilation, ndim)
    widths = per_dim(f"{name}: padding", padding, ndim, least=0)
    for length, size, step, spacing, width in zip(lengths, sizes, strides, dilations, widths):
        require(2 * width <= size, f"{name}: padding may be half of {size} at most, got {width}")
        window = Window(size, step, spacing, width, width)
        overhang = -(length + 2 * width - window.span) % step
        # ceil_mode adds a last, overhanging window, unless that would start beyond the input.
        if ceil_mode and window.count(length) * step < length + width:
            window = window._replace(after=width + overhang)
        windows.append(window)
    return windows


def _seen(name: str, x: Tensor, windows: list[Window]) -> Tensor:
    """The contents of every window, shaped (..., elements of a window, *output sizes)."""
    return patches(name, x, windows).flatten(-2 * len(windows), -len(windows) - 1)


def _max_pool(
    ndim: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Slide a window over the spatial dims, and take the maximum at each position.

    With `return_indices`, also return each maximum's index into the flattened spatial dims.
    """
    name = f"max_pool{ndim}d"
    _check_input(name, input, ndim)
    lengths = input.shape[-ndim:]
    windows = _windows(name, lengths, kernel_size, stride, padding, dilation, ceil_mode)
    axes = [
        PoolAxis(window.size, window.stride, window.dilation, window.before, length, count)
        for window, length, count in zip(windows, lengths, place_counts(name, lengths, windows))
    ]
    input = input.contiguous()  # so that the results are contiguous too
    if ndim == 1:
        values, places = (y.squeeze(-2) for y in MaxPool(_ONE_ROW, *axes)(input.unsqueeze(-2)))
    else:
        values, places = MaxPool(*axes)(input)
    return (values, places.clamp(min=0).long()) if return_indices else values


def _avg_pool(
    ndim: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Slide a window over the spatial dims, and take the mean at each position."""
    name, axis = f"avg_pool{ndim}d", -ndim - 1
    _check_input(name, input, ndim)
    require(divisor_override != 0, f"{name}: divisor_override must not be 0")
    lengths, wide = input.shape[-ndim:], dtypes.compute_type(input.dtype)
    windows = _windows(name, lengths, kernel_size, stride, padding, 1, ceil_mode)
    totals = _seen(name, input, windows).sum(axis, dtype=wide)
    if divisor_override is not None:
        return (totals / divisor_override).to(input.dtype)
    counted = ones(lengths, dtype=wide, device=input.device)
    if count_include_pad:  # the padding that was asked for counts, but not ceil_mode's overhang
        counted = padded(counted, [w._replace(after=w.before) for w in windows], fill=1)
        windows = [w._replace(before=0, after=w.after - w.before) for w in windows]
    return (totals / _seen(name, counted, windows).sum(axis)).to(input.dtype)


def _adaptive(
    name: str,
    ndim: int,
    x: Tensor,
    output_size: int | Sequence[int | None],
    reduce: Callable[[Tensor, int], Tensor],
) -> Tensor:
    """Cut each dim into bins, which overlap where the sizes do not divide, and reduce each."""
    _check_input(name, x, ndim)
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * ndim
    require(len(sizes) == ndim, f"{name}: expected {ndim} output sizes, got {output_size}")
    dtype, x = x.dtype, x.to(dtypes.compute_type(x.dtype))
    for axis, size in zip(reversed(range(x.ndim)), reversed(sizes)):
        length = x.shape[axis]
        count = length if size is None else size
        require(count > 0, f"{name}: output sizes must be positive, got {output_size}")
        if length % count == 0:
            x = reduce(x.unflatten(axis, (count, length // count)), axis + 1)
        else:
            bins = [(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
            x = stack([reduce(x.narrow(axis, a, b - a), axis) for a, b in bins], axis)
    return x.to(dtype)


def _adaptive_avg_pool(ndim: int, input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """Cut the spatial dims into `output_size` bins, and average each. None keeps a dim's size."""
    name = f"adaptive_avg_pool{ndim}d"
    if output_size in (1, (1,) * ndim, [1] * ndim):
        _check_input(name, input, ndim)
        return input.mean(tuple(range(-ndim, 0)), keepdim=True)
    return _adaptive(name, ndim, input, output_size, Tensor.mean)


def _adaptive_max_pool(
    ndim: int, input: Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Tensor:
    """Cut the spatial dims into `output_size` bins, and take each maximum. None keeps a size."""
    name = f"adaptive_max_pool{ndim}d"
    if return_indices:
        raise NotImplementedError(f"{name}: return_indices is not supported")
    return _adaptive(name, ndim, input, output_size, lambda x, axis: x.max(axis)[0])


def _for_rank(pool: Callable[..., Any], ndim: int) -> Callable[..., Any]:
    functor: Any = functools.partial(pool, ndim)
    functor.__name__, functor.__doc__ = f"{pool.__name__[1:]}{ndim}d", pool.__doc__
    return functor


max_pool1d, max_pool2d = (_for_rank(_max_pool, ndim) for ndim in (1, 2))
avg_pool1d, avg_pool2d = (_for_rank(_avg_pool, ndim) for ndim in (1, 2))
adaptive_avg_pool1d, adaptive_avg_pool2d = (_for_rank(_adaptive_avg_pool, n) for n in (1, 2))
adaptive_max_pool1d, adaptive_max_pool2d = (_for_rank(_adaptive_max_pool, n) for n in (1, 2))
