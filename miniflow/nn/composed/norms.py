"""Normalisation over features, over a batch, and to unit length."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import broadcast_shapes, integers
from miniflow.core.live import as_float
from miniflow.core.tensor import Tensor
from miniflow.ops.fused import norm
from miniflow.ops.fused.batch_norm import BatchNorm, TrackStatistics
from miniflow.ops.pointwise import Formula, Result
from miniflow.ops.reductions import Dims
from miniflow.primitives.formula.expr import apply

__all__ = ["batch_norm", "cosine_similarity", "group_norm", "layer_norm", "normalize", "rms_norm"]

_SCALE_AND_SHIFT = Formula("scale_and_shift", lambda x, scale, shift: x * scale + shift)
_SCALE_OF = Formula("scale_of", lambda variance, eps, gain: apply("rsqrt", variance + eps) * gain)
_STANDARDISE = Formula(
    "standardise", lambda x, mean, scale, shift: (x - mean) * scale + shift, Result.FIRST
)
_BATCH_NORM, _TRACK = BatchNorm(relu=False), TrackStatistics(layers=1)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise the trailing dims to zero mean and unit variance, then apply weight and bias."""
    dtype = norm.result_dtype("layer_norm", input)
    shape = normalized_shape
    if type(shape) is not tuple:
        shape = integers("layer_norm", [shape])
    if not shape or input.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"layer_norm: normalized_shape is {shape}, so the input's shape must end in {shape}, "
            f"got {tuple(input.shape)}"
        )
    return norm.normalize(input, weight, bias, axes=len(shape), epsilon=eps, dtype=dtype)


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide the trailing dims by their root mean square, then multiply by `weight`.

    `eps` defaults to the machine epsilon of float32, or of float64 for a float64 input.
    """
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23
    return norm.rms_norm(input, weight, normalized_shape, eps)


def _per_channel(name: str, x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    """Check that each vector has one value per channel, and view it to broadcast against `x`."""
    require(x.ndim >= 2, f"{name}: expected (batch, channels, ...), got shape {tuple(x.shape)}")
    require(x.is_floating_point(), f"{name}: expected a floating dtype, got {x.dtype}")
    channels = x.shape[1]
    for each in vectors:
        if each is not None and each.shape != (channels,):
            raise ArgumentError(
                f"{name}: the input {tuple(x.shape)} has {channels} channels in dim 1, but the "
                f"weight, bias or statistics have shape {tuple(each.shape)}"
            )
    return [None if v is None else v.view(channels, *[1] * (x.ndim - 2)) for v in vectors]


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels in each sample, then apply weight and bias."""
    weight, bias = _per_channel("group_norm", input, weight, bias)
    batch, channels = input.shape[:2]
    divides = num_groups > 0 and channels % num_groups == 0
    require(divides, f"group_norm: {channels} channels do not make {num_groups} equal groups")
    wide = dtypes.compute_type(input.dtype)
    groups = input.reshape(batch, num_groups, math.prod(input.shape[1:]) // num_groups)
    y = norm.normalize(groups, epsilon=eps, dtype=wide).reshape(input.shape)
    y = _SCALE_AND_SHIFT(y, 1 if weight is None else weight, 0 if bias is None else bias)
    return y.to(norm.result_dtype("group_norm", input))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel: in training by the batch's statistics, else by the running ones.

    Training moves the running statistics towards the batch's by `momentum`, in place.
    """
    if training:
        return normalize_batch(input, running_mean, running_var, None, weight, bias, momentum, eps)
    vectors = _per_channel("batch_norm", input, running_mean, running_var, weight, bias)
    mean, variance, weight, bias = vectors
    if mean is None or variance is None:
        raise ArgumentError("batch_norm: outside training, both running statistics are needed")
    variance = variance.to(dtypes.compute_type(input.dtype))
    scale = _SCALE_OF(variance, eps, 1 if weight is None else weight)
    return _STANDARDISE(input, mean, scale, 0 if bias is None else bias)


def normalize_batch(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Batch norm in training. One kernel updates the running statistics and the batch count."""
    y, statistics = _BATCH_NORM(x, weight, bias, None, as_float(eps))
    if not x._meta.numel:
        running_mean = running_var = None
    if running_mean is not None or running_var is not None or counter is not None:
        momentum = momentum.detach() if isinstance(momentum, Tensor) else as_float(momentum)
        _TRACK(_untracked(running_mean), _untracked(running_var), counter, statistics, momentum)
    return y


def _untracked(x: Tensor | None) -> Tensor | None:
    return x.detach() if isinstance(x, Tensor) and x.requires_grad else x


def _unit(x: Tensor, p: float, dim: Dims, eps: float) -> Tensor:
    """Scale to unit norm. This works in float32 at least, since `eps` can round to 0 in float16."""
    x = x.to(dtypes.compute_type(x.dtype))
    return x / x.norm(p, dim, keepdim=True).clamp(min=eps)


def normalize(input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is larger."""
    return _unit(input, p, dim, eps).to(input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. The inputs broadcast."""
    shape = broadcast_shapes(x1.shape, x2.shape)
    first, second = (_unit(x.expand(shape), 2, dim, eps) for x in (x1, x2))
    return (first * second).sum(dim).to(dtypes.promote_types(x1.dtype, x2.dtype))
