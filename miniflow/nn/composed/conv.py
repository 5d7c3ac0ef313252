"""conv1d and conv2d. Both call the 2-d convolution op, and add uneven padding and the bias."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import Shape, integers
from miniflow.core.tensor import Tensor
from miniflow.nn.composed.windows import Sizes, Window, check_spatial, per_dim
from miniflow.ops.composed.padding import pad
from miniflow.ops.convolution import Convolution, current_flags, output_shape
from miniflow.primitives.convolution.settings import Settings

__all__ = ["conv1d", "conv2d"]


def conv_windows(
    name: str, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Window]:
    ndim = len(kernel)
    sizes = per_dim(f"{name}: the kernel size", kernel, ndim)
    strides = per_dim(f"{name}: stride", stride, ndim)
    dilations = per_dim(f"{name}: dilation", dilation, ndim)
    if padding == "same":
        require(max(strides) == 1, f'{name}: padding="same" needs a stride of 1, got {stride}')
        totals = [step * (size - 1) for size, step in zip(sizes, dilations)]
    elif isinstance(padding, str):
        require(padding == "valid", f'{name}: padding must be "same" or "valid", got {padding!r}')
        totals = [0] * ndim
    else:
        totals = [2 * width for width in per_dim(f"{name}: padding", padding, ndim, least=0)]
    return [
        Window(size, step, spacing, before=total // 2, after=total - total // 2)
        for size, step, spacing, total in zip(sizes, strides, dilations, totals)
    ]


@functools.lru_cache(maxsize=1024, typed=True)
def _choose(
    name: str,
    kernel: Shape,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    flags: tuple[bool, bool],
) -> tuple[Convolution, list[int]]:
    """Return the op, and any padding to add first, since the op pads both sides equally."""
    windows = conv_windows(name, kernel, stride, padding, dilation)
    uneven = [width for each in reversed(windows) for width in (0, each.after - each.before)]
    flat = Window(size=1, stride=1, dilation=1, before=0, after=0)
    _, strides, dilations, widths, _ = zip(*[flat, *windows][-2:])
    largest = max(*strides, *dilations, *widths)
    require(largest < 2**31, f"{name}: stride, padding and dilation must be below 2**31")
    (groups,) = integers(f"{name}: groups", [groups])
    settings = Settings(strides, widths, dilations, groups, *flags)
    return Convolution(settings), uneven if any(uneven) else []


def _hashable(sizes: Any) -> Any:
    return tuple(sizes) if isinstance(sizes, list) else sizes


def _convolve(
    ndim: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    name, shape = f"conv{ndim}d", weight.shape
    if input.ndim != ndim + 2:
        check_spatial(name, input, ndim)
        batch = input.unsqueeze(0)
        return _convolve(ndim, batch, weight, bias, stride, padding, dilation, groups).squeeze(0)
    if len(shape) != ndim + 2:
        raise ArgumentError(f"{name}: the weight must have {ndim + 2} dims, got {weight._meta}")
    if bias is not None and bias.shape != shape[:1]:
        wanted = f"{shape[0]} biases, one for each filter"
        raise ArgumentError(f"{name}: expected {wanted}, got {bias._meta}")
    sizes = map(_hashable, (stride, padding, dilation))
    op, uneven = _choose(name, shape[2:], *sizes, groups, current_flags())
    if uneven:
        input = pad(input, uneven)
    if ndim == 1:
        input, weight = input.unsqueeze(2), weight.unsqueeze(2)
    y = op(input, weight) if input.dtype.is_floating_point else _by_taps(op.settings, input, weight)
    if ndim == 1:
        y = y.squeeze(2)
    return y if bias is None else y + bias.to(y.dtype).view(shape[0], *[1] * ndim)


def _by_taps(settings: Settings, x: Tensor, w: Tensor) -> Tensor:
    """Integer convolution is rare and has no kernel, so do one matmul for each filter position."""
    if w.is_floating_point() and not x.dtype.is_complex:
        got = f"the input is {x.dtype} but the weight is {w.dtype}"
        raise ArgumentError(f"convolution: {got}; convert the input with .to(weight.dtype)")
    _, filters, height, width = shape = output_shape(settings, x.shape, w.shape)
    (down, across), (top, left), dilation, groups = settings[:4]
    x = pad(x, [left, left, top, top]).unflatten(1, (groups, w.shape[1]))
    w = w.unflatten(0, (groups, filters // groups))
    products = []
    for i, j in itertools.product(*map(range, w.shape[3:])):
        seen = x[..., i * dilation[0] :: down, j * dilation[1] :: across][..., :height, :width]
        products.append(w[..., i, j] @ seen.flatten(3))
    return sum(products[1:], products[0]).reshape(shape)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve an input shaped (batch, channels, length) with the filters in `weight`.

    The weight is shaped (out channels, channels / groups, kernel size).
    """
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve an input shaped (batch, channels, height, width) with the filters in `weight`.

    The weight is shaped (out channels, channels / groups, kernel height, kernel width).
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)
