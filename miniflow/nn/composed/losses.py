"""Loss functions. `size_average` and `reduce` are PyTorch's older way to spell `reduction`."""

from __future__ import annotations

import math
import warnings

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.core.modes import autocast_dtype
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.fused.cross_entropy import cross_entropy_rows
from miniflow.ops.fused.elements import widened
from miniflow.ops.pointwise import Formula
from miniflow.ops.softmax import log_softmax
from miniflow.primitives.formula.expr import Expr, apply, required, where

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss",
    "kl_div", "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip


def chosen_reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def _loss_dtype(input: Tensor) -> dtypes.dtype:
    """Losses are computed in at least float32, and under autocast are returned that way too."""
    return dtypes.compute_type(input.dtype) if autocast_dtype(input.device) else input.dtype


def _reduced(name: str, losses: Tensor, reduction: str, count: Operand | None = None) -> Tensor:
    """Apply the reduction. A mean divides by `count` if given, or else by the number of losses."""
    if reduction not in ("none", "mean", "sum"):
        raise ArgumentError(f'{name}: reduction must be "none", "mean" or "sum", got {reduction!r}')
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


def _elementwise(
    formula: Formula,
    reduction: str,
    input: Tensor,
    target: Tensor,
    *options: Operand,
    count: Operand | None = None,
) -> Tensor:
    loss = _reduced(formula.name, formula(widened(input), target, *options), reduction, count)
    dtype = dtypes.promote_types(_loss_dtype(input), target.dtype)
    return loss.to(dtype) if dtype.is_floating_point else loss


def _huber_of(x: Expr, target: Expr, delta: Expr) -> Expr:
    gap = apply("abs", x - target)
    return where(gap < delta, 0.5 * (x - target) * (x - target), delta * (gap - 0.5 * delta))


_L1 = Formula("l1_loss", lambda x, target, weight: weight * apply("abs", x - target))
_MSE = Formula("mse_loss", lambda x, target, weight: weight * (x - target) * (x - target))
_HUBER = Formula("huber_loss", lambda x, target, d, weight: weight * _huber_of(x, target, d))
_SMOOTH_L1 = Formula("smooth_l1_loss", lambda x, target, beta: _huber_of(x, target, beta) / beta)


def _distance(
    formula: Formula,
    reduction: str,
    input: Tensor,
    target: Tensor,
    *options: Operand,
    count: Operand | None = None,
) -> Tensor:
    if input.shape != target.shape:
        shapes = f"an input of shape {tuple(input.shape)} and a target of {tuple(target.shape)}"
        advice = "is likely a mistake; reshape one to match the other"
        warnings.warn(f"{formula.name}: broadcasting {shapes} {advice}", stacklevel=3)
    return _elementwise(formula, reduction, input, target, *options, count=count)


def _weight_and_total(input: Tensor, weight: Tensor | None) -> tuple[Operand, Tensor | None]:
    if weight is None:
        return 1, None
    shapes = f"{tuple(input.shape)}, got {tuple(weight.shape)}"
    require(weight.shape == input.shape, f"the weight must have the input's shape {shapes}")
    return weight, widened(weight).sum()


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error |input - target|, by default averaged over all elements."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    factor, total = _weight_and_total(input, weight)
    return _distance(_L1, reduction, input, target, factor, count=total)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error (input - target)², by default averaged over all elements."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    factor, total = _weight_and_total(input, weight)
    return _distance(_MSE, reduction, input, target, factor, count=total)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """A loss that is half the squared error up to an error of `delta`, and linear beyond."""
    require(delta > 0, f"huber_loss: delta must be positive, got {delta}")
    return _distance(_HUBER, reduction, input, target, delta, _weight_and_total(input, weight)[0])


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """The Huber loss divided by `beta`; for a `beta` of 0, the L1 loss."""
    require(beta >= 0, f"smooth_l1_loss: beta must not be negative, got {beta}")
    reduction = chosen_reduction(size_average, reduce, reduction)
    if beta == 0:
        return _distance(_L1, reduction, input, target, 1)
    return _distance(_SMOOTH_L1, reduction, input, target, beta)


def _binary_of(p: Expr, target: Expr, weight: Expr) -> Expr:
    """The weighted binary cross entropy between a predicted probability `p` and a target.

    Logarithms are clamped at -100, so that a confident wrong answer costs a finite loss.
    """
    yes, no = (apply("maximum", log, -100) for log in (apply("log", p), apply("log1p", -p)))
    loss = -weight * (target * yes + (1 - target) * no)
    in_range = (p >= 0) * (p <= 1) * (target >= 0) * (target <= 1)
    message = "input and target must be between 0 and 1; for logits, use BCEWithLogitsLoss"
    return required(loss, in_range, message, ArgumentError)


def _binary_logits_of(x: Expr, target: Expr, weight: Expr, pos_weight: Expr) -> Expr:
    """The weighted binary cross entropy between sigmoid(x) and a target, without overflow."""
    tail = apply("log1p", apply("exp", where(x < 0, x, -x)))
    yes, no = where(x < 0, tail - x, tail), where(x < 0, tail, tail + x)
    return weight * (pos_weight * target * yes + (1 - target) * no)


_BINARY = Formula("binary_cross_entropy", _binary_of)
_BINARY_LOGITS = Formula("binary_cross_entropy_with_logits", _binary_logits_of)


def _binary(
    formula: Formula, reduction: str, input: Tensor, target: Tensor, *weights: Tensor | None
) -> Tensor:
    if input.shape != target.shape:
        shapes = f"{tuple(input.shape)}, got {tuple(target.shape)}"
        raise ArgumentError(f"{formula.name}: the target must have the input's shape {shapes}")
    factors = (1 if weight is None else weight.expand(input.shape) for weight in weights)
    return _elementwise(formula, reduction, input, target, *factors)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The binary cross entropy between predicted probabilities and targets in [0, 1]."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _binary(_BINARY, reduction, input, target, weight)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), accurate for any logits."""
    reduction = chosen_reduction(size_average, reduce, reduction)
    return _binary(_BINARY_LOGITS, reduction, input, target, weight, pos_weight)


def _divergence_of(x: Expr, target: Expr) -> Expr:
    """One term of the Kullback-Leibler divergence, for a log-probability x and a probability.

    A target of 0 gives 0, even if x is -inf. A NaN stays NaN.
    """
    return where(target.eq(0) * x.eq(x), 0, target * (apply("log", target) - x))


def _log_divergence_of(x: Expr, target: Expr) -> Expr:
    """One term of the Kullback-Leibler divergence, when x and the target are both logarithms."""
    return apply("exp", target) * (target - x)


_DIVERGENCE = Formula("kl_div", _divergence_of)
_LOG_DIVERGENCE = Formula("kl_div", _log_divergence_of)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The Kullback-Leibler divergence KL(target || input). The input is log-probabilities.

    `reduction="batchmean"` gives the mean over samples, whereas "mean" averages over elements.
    """
    reduction = chosen_reduction(size_average, reduce, reduction)
    formula = _LOG_DIVERGENCE if log_target else _DIVERGENCE
    if reduction == "batchmean":
        return _elementwise(formula, "mean", input, target, count=math.prod(input.shape[:1]))
    return _elementwise(formula, reduction, input, target)


def _class_rows(name: str, input: Tensor, weight: Tensor | None) -> Tensor:
    """Reshape scores of shape (classes,) or (batch, classes, ...) to one row for each target."""
    if not (input.ndim and input.is_floating_point()):
        wanted = "the input, which comes before the target, must be floats shaped (batch, classes)"
        raise ArgumentError(f"{name}: {wanted}, got {input._meta}")
    classes = input.shape[input.ndim > 1]
    if weight is not None and weight.shape != (classes,):
        wanted = f"{classes} weights, one for each class"
        raise ArgumentError(f"{name}: expected {wanted}, got shape {tuple(weight.shape)}")
    if input.ndim == 2:
        return input
    last = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    return last.reshape(math.prod(last.shape[:-1]), classes)


def _target_shape(input: Tensor) -> tuple[int, ...]:
    return (input.shape[0], *input.shape[2:]) if input.ndim > 1 else ()


def _class_targets(name: str, input: Tensor, target: Tensor) -> Tensor:
    shape = _target_shape(input)
    if target.shape != shape or target.dtype not in (dtypes.int64, dtypes.int32, dtypes.uint8):
        wanted = f"an input of shape {tuple(input.shape)} needs integer classes of shape {shape}"
        advice = ""
        if target.shape == shape:
            advice = ": call .long() on it"
        elif input.ndim > 2 and target.shape == input.shape[:-1]:
            advice = ": classes go in dim 1, so pass input.flatten(0, -2) and target.flatten()"
        raise ArgumentError(f"{name}: {wanted}, but the target is {target._meta}{advice}")
    return (target if target.ndim == 1 else target.flatten()).long()


def _likelihood(
    name: str,
    log_probabilities: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float = 0.0,
) -> Tensor:
    """The weighted negative log-likelihood, given one target class for each row."""
    ignored = target == ignore_index
    classes = target.masked_fill(ignored, 0)
    losses = -widened(log_probabilities.gather(1, classes.unsqueeze(1)).squeeze(1))
    shares = ~ignored
    if weight is not None:
        shares = widened(weight.gather(0, classes)).masked_fill(ignored, 0)
        losses = losses * shares
    if smoothing:
        spread = log_probabilities if weight is None else log_probabilities * weight
        losses = (1 - smoothing) * losses - smoothing * spread.mean(1)
    # If every target is ignored, the mean is NaN. Masking last keeps the gradient zero even then.
    return _reduced(name, losses.masked_fill(ignored, 0), reduction, shares.sum())


def _like_targets(loss: Tensor, input: Tensor) -> Tensor:
    return loss.view(_target_shape(input)) if loss.ndim and input.ndim != 2 else loss


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each target class. Classes are along dim 1."""
    name, reduction = "nll_loss", chosen_reduction(size_average, reduce, reduction)
    rows, target = _class_rows(name, input, weight), _class_targets(name, input, target)
    loss = _likelihood(name, rows, target, weight, ignore_index, reduction)
    return _like_targets(loss, input).to(_loss_dtype(input))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy between logits and targets, which are class indices or probabilities.

    Classes are along dim 1. The function applies the softmax itself, so pass it raw logits. A
    target equal to `ignore_index` adds nothing to the loss, and does not count in the mean.

    >>> logits = flow.tensor([[0.0, 0.0], [2.0, 0.0]])
    >>> F.cross_entropy(logits, flow.tensor([1, 0]), reduction="none")
    tensor([0.6931, 0.1269])
    """
    name, reduction = "cross_entropy", chosen_reduction(size_average, reduce, reduction)
    if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
        got = f"{type_name(input)} and {type_name(target)}"
        raise TypeError(f"{name}: the input and the target must be tensors, got {got}")
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"{name}: label_smoothing must be in [0, 1], got {label_smoothing}")
    rows = _class_rows(name, input, weight)
    if target.shape == input.shape and target.is_floating_point():
        require(ignore_index < 0, f"{name}: probabilities have no class {ignore_index} to ignore")
        shares = widened(_class_rows(name, target, None))
        if label_smoothing:
            shares = shares * (1 - label_smoothing) + label_smoothing / rows.shape[1]
        shares = shares if weight is None else shares * weight
        loss = _reduced(name, -(log_softmax(widened(rows), 1) * shares).sum(1), reduction)
    elif weight is None:
        loss = cross_entropy_rows(
            rows,
            _class_targets(name, input, target),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    else:
        logs, target = log_softmax(widened(rows), 1), _class_targets(name, input, target)
        loss = _likelihood(name, logs, target, weight, ignore_index, reduction, label_smoothing)
    return _like_targets(loss, input).to(_loss_dtype(input))
