"""Cross-entropy straight from the logits: no log-probabilities are ever stored."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.live import as_float
from miniflow.core.modes import autocast_dtype
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.ops.softmax import log_softmax
from miniflow.primitives.elementwise import elementwise
from miniflow.primitives.formula import expr
from miniflow.primitives.formula.expr import Expr, apply, load, required
from miniflow.primitives.formula.rows import (
    add_at_column,
    row_mean,
    row_peak,
    row_pick,
    row_sum,
    row_width,
)
from miniflow.runtime.plan import Plan

_PER_ROW = (0,)


def _column(logits: Meta) -> Expr:
    """The formula for a row's target class, read from operand 1, or -1 if the row is ignored."""
    target, ignore_index = load(1, dtypes.int64), load(2, dtypes.int64)
    is_class = (target >= 0) * (target < row_width(dtypes.int64))
    message = f"cross_entropy: a target must be in [0, {logits.shape[1]}), got {{value}}"
    target = required(target, is_class + target.eq(ignore_index), message, IndexError)
    return expr.where(is_class * target.ne(ignore_index), target, -1)


class CrossEntropy(LoopOp):
    """The cross-entropy loss of each row of logits against its target class.

    Operands: (logits, target, ignore_index, smoothing), where logits is [N, C], target is [N], and
    `smoothing` may be None. Outputs, each [N]: (loss, peak, total). The gradient recomputes the
    softmax as exp(logits - peak) / total.
    """

    dtype: dtypes.dtype
    differentiable_outputs = 1
    saved_inputs = (0, 1, 2, 3)
    saved_outputs = (1, 2)

    def infer(self, logits: Meta, target: Meta, ignore_index: Meta, smoothing: Meta | None) -> Any:
        fits = logits.ndim == 2 and logits.dtype.is_floating_point
        require(fits, f"expected floating logits of shape [N, C], got {logits}")
        rows = logits.shape[0]
        fits = target is not None and target.shape == (rows,) and target.dtype is dtypes.int64
        require(fits, f"the target of {logits} must be int64[{rows}], got {target}")
        fits = ignore_index is not None and ignore_index.dtype is dtypes.int64
        require(fits and ignore_index.is_number, f"ignore_index must be an int, got {ignore_index}")
        statistic = logits.new([rows], dtypes.compute_type(logits.dtype))
        return logits.new([rows], self.dtype), statistic, statistic

    def loops(self, logits: Meta, target: Meta, ignore_index: Meta, smoothing: Meta | None) -> Any:
        x, column = load(0, logits.dtype).cast(dtypes.compute_type(logits.dtype)), _column(logits)
        peak = row_peak(x)
        total = row_sum(apply("fast_exp", x - peak))
        gap = peak - row_pick(x, column)
        if smoothing:
            share = load(3, dtypes.float64).cast(x.dtype)
            gap = (1 - share) * gap - share * row_mean(x - peak)
        loss = expr.where(column >= 0, gap + apply("log", total), 0).cast(self.dtype)
        return [
            Loop(logits.shape, [loss, peak, total], (1,), dict.fromkeys((1, 4, 5, 6), _PER_ROW))
        ]

    def plan(self, plan: Plan, *buffers: Any) -> None:
        if buffers[0].shape[1]:
            super().plan(plan, *buffers)
        else:  # without classes, each target is ignored or else wrong
            is_ignored = load(1, dtypes.int64).eq(load(2, dtypes.int64))
            message = "cross_entropy: a target must be in [0, 0), got {value}"
            zero = required(load(1, dtypes.int64), is_ignored, message, IndexError) * 0
            elementwise(plan, [zero] * 3, buffers[:4], buffers[4:])

    def decompose(self, logits: Tensor, target: Tensor, ignore_index: int, smoothing: Any) -> Any:
        surprise = -log_softmax(logits, 1, dtypes.compute_type(logits.dtype))
        is_target = arange(logits.shape[1], device=logits.device) == target.unsqueeze(1)
        losses = where(is_target, surprise, 0).sum(1)
        if smoothing is not None:
            losses = (1 - smoothing) * losses + smoothing * surprise.mean(1)
        return where(target != ignore_index, losses, 0).to(self.dtype)

    def gradient(self, ctx: Context, d_losses: Tensor) -> Tensor:
        return CrossEntropyGrad()(*ctx.inputs, d_losses, *ctx.outputs[1:])


class CrossEntropyGrad(LoopOp):
    """The gradient of cross-entropy's logits: (softmax - the smoothed one-hot target) * d_losses.

    Operands: (logits, target, ignore_index, smoothing, d_losses, peak, total).
    """

    in_place_operands, any_output_strides = (0,), True

    def infer(self, logits: Meta, *others: Meta | None) -> Meta:
        return logits.new()

    def loops(self, logits: Meta, *others: Any) -> list[Loop]:
        compute, column = dtypes.compute_type(logits.dtype), _column(logits)
        x, scale = load(0, logits.dtype).cast(compute), load(4, others[3].dtype).cast(compute)
        d = apply("fast_exp", x - load(5, compute)) * (scale / load(6, compute))
        if others[2]:
            share = load(3, dtypes.float64).cast(compute)
            d, scale = d - scale * share / row_width(compute), scale * (1 - share)
        d = expr.where(column >= 0, add_at_column(d, column, -scale), 0).cast(logits.dtype)
        return [Loop(logits.shape, [d], (1,), dict.fromkeys((1, 4, 5, 6), _PER_ROW))]


def cross_entropy_rows(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(logits)[i, target[i]] for logits [N, C], over the targets not ignored."""
    require_tensor("cross_entropy", logits)
    require_tensor("cross_entropy", target, "the target")
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(
            f"cross_entropy: reduction must be mean, sum or none, got {reduction!r}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: smoothing must be in [0, 1], got {label_smoothing}")
    dtype = dtypes.compute_type(logits.dtype) if autocast_dtype(logits.device) else logits.dtype
    smoothing = as_float(label_smoothing) if label_smoothing else None
    if reduction == "none":
        return CrossEntropy(dtype)(logits, target, ignore_index, smoothing)[0]
    # Count the targets before computing the losses. The gradient needs the count, so a graph can
    # fuse the gradient into the losses' kernel only if an earlier kernel has produced the count.
    count = (target != ignore_index).sum() if reduction == "mean" else None
    unrounded = CrossEntropy(dtypes.compute_type(logits.dtype))
    total = unrounded(logits, target, ignore_index, smoothing)[0].sum()
    return (total if count is None else total / count).to(dtype)
