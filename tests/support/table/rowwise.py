"""Softmax, cross-entropy and the norms."""

import numpy as np

from miniflow.ops.fused.cross_entropy import cross_entropy_rows
from table import case


def log_softmax(x, dim):
    axis = dim if x.ndim else None
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def along_any_axis(draw):
    x = draw.values(low=-4, high=4)
    return [x, {"dim": draw.choice(-1, draw.axis(x.ndim))}]


# Both gradients start from the rounded result, as PyTorch's do: hence two roundings.
case(
    "softmax",
    lambda fw, x, dim: fw.softmax(x, dim),
    lambda x, dim: np.exp(log_softmax(x, dim)),
    along_any_axis,
    draws=8,
    roundings=2,
)
case(
    "log_softmax",
    lambda fw, x, dim: x.log_softmax(dim),
    log_softmax,
    along_any_axis,
    draws=8,
    roundings=2,
)


def cross_entropy(logits, target, ignore_index, reduction, label_smoothing):
    surprise, counts = -log_softmax(logits, 1), target != ignore_index
    picked = surprise[np.arange(len(target)), target * counts]
    losses = counts * ((1 - label_smoothing) * picked + label_smoothing * surprise.mean(1))
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def logits_and_targets(draw):
    widths = (65, 7, 1, 24, 1000, 2051, 5003, 8192)
    rows, width = draw.size(0 if draw.number else 5), widths[draw.number]
    target, ignore_index = draw.indices(rows, width), draw.choice(-100, -1, 0)
    target[draw.rng.random(rows) < 0.25] = ignore_index
    options = {
        "ignore_index": ignore_index,
        "reduction": draw.choice("mean", "sum", "none"),
        "label_smoothing": draw.choice(0.0, 0.0, 0.1),
    }
    return [draw.values((rows, width), -6, 6), target, options]


def fused_cross_entropy(fw, *tensors, **options):
    functor = cross_entropy_rows if fw.__name__ == "miniflow" else fw.nn.functional.cross_entropy
    return functor(*tensors, **options)


case("cross_entropy_rows", fused_cross_entropy, cross_entropy, logits_and_targets, draws=8)


def norm(x, gamma=None, beta=None, axes=1, epsilon=1e-5, centered=True):
    row, width = tuple(range(-axes, 0)), np.prod(x.shape[-axes:])
    x = x - centered * x.sum(row, keepdims=True) / width
    y = x / np.sqrt((x * x).sum(row, keepdims=True) / width + epsilon)
    return y * (1 if gamma is None else gamma) + (0 if beta is None else beta)


def perhaps(draw, shape):
    return draw.values(shape) if draw.number == 0 or draw.integer(0, 3) else None


def over_trailing_axes(parameters):
    def inputs(draw):
        x = draw.values(draw.shape(draw.integer(1, 4)))
        axes = draw.integer(1, x.ndim)
        vectors = [perhaps(draw, x.shape[-axes:]) for _ in range(parameters)]
        return [x, *vectors, {"axes": axes, "epsilon": draw.choice(1e-3, 0.1)}]

    return inputs


def with_skip(parameters):
    def inputs(draw):
        shape = draw.shape(draw.integer(2, 3))
        vectors = [perhaps(draw, shape[-1:]) for _ in range(parameters + 1)]
        options = {"epsilon": draw.choice(1e-3, 0.1), "alpha": draw.choice(1.0, -0.5)}
        return [draw.values(shape), *vectors, perhaps(draw, shape), options]

    return inputs


def residual(x, bias, skip, alpha):
    return x + (0 if bias is None else bias) + (0 if skip is None else alpha * skip)


def skip_norm(x, gamma, beta, bias, skip, epsilon, alpha, centered=True):
    return norm(residual(x, bias, skip, alpha), gamma, beta, 1, epsilon, centered)


ONEFLOW_ONLY = {"in_torch": False, "draws": 6}
case(
    "_C.layer_norm",
    lambda fw, x, axes, epsilon: fw._C.layer_norm(x, -axes, x.ndim - axes, epsilon),
    norm,
    over_trailing_axes(0),
    in_torch=False,
)
case(
    "layer_norm_affine",
    lambda fw, *tensors, axes, epsilon: fw._C.layer_norm_affine(*tensors, -axes, -axes, epsilon),
    norm,
    over_trailing_axes(2),
    **ONEFLOW_ONLY,
)
case(
    "_C.rms_norm",
    lambda fw, x, weight, axes, epsilon: fw._C.rms_norm(x, weight, x.shape[-axes:], epsilon),
    lambda x, weight, **options: norm(x, weight, centered=False, **options),
    over_trailing_axes(1),
    **ONEFLOW_ONLY,
)
case(
    "skip_layer_norm",
    lambda fw, x, gamma, beta, bias, skip, **options: fw._C.skip_layer_norm(
        x, gamma=gamma, beta=beta, bias=bias, skip=skip, **options
    ),
    skip_norm,
    with_skip(2),
    **ONEFLOW_ONLY,
)
case(
    "skip_rms_norm",
    lambda fw, x, weight, bias, skip, **options: fw._C.skip_rms_norm(
        x, weight=weight, bias=bias, skip=skip, **options
    ),
    lambda x, weight, *rest, **options: skip_norm(
        x, weight, None, *rest, **options, centered=False
    ),
    with_skip(1),
    **ONEFLOW_ONLY,
)


def residual_block(draw):
    shape = [(37, 384), (3, 5, 128), (9, 1031), (5, 2048)][draw.number]
    vectors = [draw.values(shape[-1:]) for _ in range(3)]
    return [draw.values(shape), *vectors, draw.values(shape), {"alpha": draw.choice(1.0, 0.5)}]


def residual_then_norm(fw, x, gamma, beta, bias, skip, alpha):
    """In lazy mode, one kernel each way."""
    total = alpha * skip + (x + bias)
    return fw.nn.functional.layer_norm(total, total.shape[-1:], gamma, beta), total


case(
    "normalize",
    residual_then_norm,
    lambda x, gamma, beta, *rest, alpha: (
        skip_norm(x, gamma, beta, *rest, 1e-5, alpha),
        residual(x, *rest, alpha),
    ),
    residual_block,
    roundings=3,  # the two sums, then the norm
)
