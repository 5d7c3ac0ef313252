"""Resizing images (or grids of position embeddings) one dim at a time, and cutting out patches."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.nn.composed.windows import Sizes, Window, check_spatial, patches, per_dim
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange

__all__ = ["fold", "interpolate", "unfold"]

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in an output element its sample lies
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # how many dims each resizes


def _cubic(distance: Tensor, a: float = -0.75) -> Tensor:
    """The weight of a neighbour in bicubic interpolation (Keys' kernel), for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _resized(x: Tensor, axis: int, count: int, step: float, mode: str, corners: bool) -> Tensor:
    """Resize one axis, by taking `count` samples that lie `step` elements apart."""
    last = x.shape[axis] - 1
    places = arange(count, dtype=dtypes.promote_types(x.dtype, dtypes.float32), device=x.device)
    if mode in _NEAREST:
        sources = ((places.float() + _NEAREST[mode]) * step).long()
        return x.index_select(axis, sources.clamp(max=last))
    at = places * (last / max(count - 1, 1)) if corners else (places + 0.5) * step - 0.5
    terms = []
    for offset in (-1, 0, 1, 2) if mode == "bicubic" else (0, 1):
        source = at.floor() + offset
        distance = (at - source).abs().view(-1, *[1] * (x.ndim - axis - 1))
        weight = _cubic(distance) if mode == "bicubic" else 1 - distance
        terms.append(weight * x.index_select(axis, source.clamp(0, last).long()))
    return sum(terms[1:], terms[0])


def _smoothed(x: Tensor, axis: int, count: int, step: float, mode: str, corners: bool) -> Tensor:
    """`_resized` with antialiasing: the kernel is stretched to cover each step, as in Pillow."""
    length, dtype = x.shape[axis], dtypes.promote_types(x.dtype, dtypes.float32)
    step = (length - 1) / max(count - 1, 1) * (count > 1) if corners else step
    sources, places = (arange(n, dtype=dtype, device=x.device) + 0.5 for n in (length, count))
    distance = (sources.unsqueeze(1) - places * step).abs() / max(step, 1)
    is_cubic = mode == "bicubic"
    weights = _cubic(distance.clamp(max=2), -0.5) if is_cubic else 1 - distance.clamp(max=1)
    with switched(autocast=()):
        return (x.to(dtype).movedim(axis, -1) @ (weights / weights.sum(0))).movedim(-1, axis)


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the spatial dims of (batch, channels, ...), to `size` or by `scale_factor`."""
    modes, lengths, ndim = [*_NEAREST, *_SMOOTH], input.shape[2:], input.ndim - 2
    require(mode in modes, f"interpolate: mode must be one of {modes}, got {mode!r}")
    is_planar = mode in ("bilinear", "bicubic")
    require(is_planar or not antialias, f"interpolate: the mode {mode!r} has no antialias")
    is_image = is_planar and input.dtype is dtypes.uint8
    is_number = mode in _NEAREST or is_image or input.is_floating_point()
    fits = 0 < ndim == _SMOOTH.get(mode, ndim) and is_number
    if not (fits and all(lengths)):
        kind = "floats" if mode in _SMOOTH else "an input"
        raise ArgumentError(
            f"interpolate: the mode {mode!r} cannot resize {input._meta}: it needs {kind} with a "
            f"batch, channels and {_SMOOTH.get(mode, '1 or more')} non-empty spatial dims"
        )
    has_corners = mode in _SMOOTH or align_corners is None
    require(has_corners, f"interpolate: the mode {mode!r} takes no align_corners")
    require((size is None) != (scale_factor is None), "interpolate: give size or scale_factor")
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * ndim
        require(len(factors) == ndim, f"interpolate: expected {ndim} factors, got {scale_factor}")
        size = [math.floor(length * factor) for length, factor in zip(lengths, factors)]
    assert size is not None
    result, resize = input, _smoothed if antialias else _resized
    for i, count in reversed(list(enumerate(per_dim("interpolate: size", size, ndim)))):
        by_size = scale_factor is None or recompute_scale_factor or count == lengths[i]
        step = lengths[i] / count if by_size else 1 / factors[i]
        result = resize(result, 2 + i, count, step, mode, bool(align_corners))
        result = result.round().clamp(0, 255) if is_image else result
    return result.to(input.dtype).contiguous()


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Cut images into the patches that a sliding window sees.

    An input of (batch, channels, height, width) gives (batch, channels * window size, patches).
    """
    check_spatial("unfold", input, 2)
    sizes, margins = per_dim("kernel_size", kernel_size, 2), per_dim("padding", padding, 2, 0)
    strides, dilations = per_dim("stride", stride, 2), per_dim("dilation", dilation, 2)
    windows = list(map(Window, sizes, strides, dilations, margins, margins))
    return patches("unfold", input, windows).flatten(-2).flatten(-4, -2)


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Put `unfold`'s patches back into (batch, channels, height, width), adding any overlaps."""
    height, width = per_dim("fold: output_size", output_size, 2)
    pixels = arange(1, height * width + 1, device=input.device)  # 0 is left for the padding
    sources = unfold(pixels.view(1, height, width), kernel_size, dilation, padding, stride)
    taps, places = sources.shape
    fits = input.ndim in (2, 3) and input.shape[-2] % taps == 0 and input.shape[-1] == places
    require(fits, f"fold: expected ([batch,] channels * {taps}, {places}), got {input._meta}")
    planes = (*input.shape[:-2], input.shape[-2] // taps)
    sums = input.new_zeros((*planes, 1 + height * width))
    sums = sums.index_add(-1, sources.flatten(), input.reshape(*planes, taps * places))
    return sums[..., 1:].contiguous().view(*planes, height, width)
