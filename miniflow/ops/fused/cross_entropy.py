"""Cross-entropy straight from the logits: no log-probabilities are ever stored."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.live import as_float
from miniflow.core.modes import autocast_dtype
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange
from miniflow.ops.softmax import log_softmax
from miniflow.primitives import cross_entropy as planner
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


class CrossEntropy(OpExpr):
    """(logits, target, ignore_index, smoothing) -> (loss, stats, count).

    `stats` normalises each row, and `count` is the divisor of a mean. `smoothing` may be None.
    """

    reduction: str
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
        compute = dtypes.compute_type(logits.dtype)
        loss = logits.new((rows,) if self.reduction == "none" else (), self.dtype)
        count = logits.new((), compute) if self.reduction == "mean" else None
        return loss, logits.new((rows, 2), compute), count

    def plan(self, plan: Plan, *buffers: Any) -> None:
        *operands, loss, stats, count = buffers
        planner.cross_entropy(plan, planner.Operands(*operands), stats, count, loss)

    def decompose(self, logits: Tensor, target: Tensor, ignore_index: int, smoothing: Any) -> Any:
        surprise = -log_softmax(logits, 1, dtypes.compute_type(logits.dtype))
        is_target = arange(logits.shape[1], device=logits.device) == target.unsqueeze(1)
        losses = where(is_target, surprise, 0).sum(1)
        if smoothing is not None:
            losses = (1 - smoothing) * losses + smoothing * surprise.mean(1)
        counts = target != ignore_index
        loss = where(counts, losses, 0)
        if self.reduction != "none":
            loss = loss.sum() / counts.sum() if self.reduction == "mean" else loss.sum()
        return loss.to(self.dtype)

    def gradient(self, ctx: Context, d_loss: Tensor) -> Tensor:
        return CrossEntropyGrad()(*ctx.inputs, d_loss, *ctx.outputs[1:])


class CrossEntropyGrad(OpExpr):
    """(logits, target, ignore_index, smoothing, d_loss, stats, count) -> d_logits."""

    in_place_operands, any_row_pitch = (0,), True

    def infer(self, logits: Meta, *others: Meta | None) -> Meta:
        return logits.new()

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        *operands, d_loss, stats, count, d_logits = buffers
        planner.cross_entropy(
            plan, planner.Operands(*operands), stats, count, None, d_loss, d_logits
        )


class CrossEntropyAndGrad(CrossEntropy):
    """(logits, target, ignore_index, smoothing, d_loss) -> (d_logits, loss, stats, count).

    For graphs, which know `d_loss` before the loss: the logits are then read once, not twice.
    """

    differentiable_outputs = 0
    in_place_operands, any_row_pitch = (0,), True

    def infer(self, *operands: Any) -> Any:
        return operands[0].new(), *super().infer(*operands[:4])

    def plan(self, plan: Plan, *buffers: Any) -> None:
        *operands, d_loss, d_logits, loss, stats, count = buffers
        planner.cross_entropy(
            plan, planner.Operands(*operands), stats, count, loss, d_loss, d_logits
        )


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
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(
            f"cross_entropy: reduction must be mean, sum or none, got {reduction!r}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"cross_entropy: smoothing must be in [0, 1], got {label_smoothing}")
    dtype = dtypes.compute_type(logits.dtype) if autocast_dtype(logits.device) else logits.dtype
    smoothing = as_float(label_smoothing) if label_smoothing else None
    return CrossEntropy(reduction, dtype)(logits, target, ignore_index, smoothing)[0]
