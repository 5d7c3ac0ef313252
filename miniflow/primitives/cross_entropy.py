"""Plans cross-entropy. The parameters are in csrc/common/cross_entropy.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.rowwise import as_rows, rows_field, sweep
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.faults import fault
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan


class Operands(NamedTuple):
    logits: Buffer
    target: Buffer
    ignore_index: Buffer
    smoothing: Buffer | None


def cross_entropy(
    plan: Plan,
    operands: Operands,
    stats: Buffer,
    count: Buffer | None,
    loss: Buffer | None,
    d_loss: Buffer | None = None,
    d_logits: Buffer | None = None,
) -> None:
    """The loss, the gradient, or both in one pass. A `count` makes the loss a mean.

    `stats` and `count` are written with the loss, and read without it.
    """
    logits, target, ignore_index, smoothing = operands
    rows, width = logits.shape
    targets = {
        "classes": target,
        "stride": target.strides[0],
        "rows": rows,
        "ignore_index": ignore_index,
    }
    adds_up = loss is not None and not loss.shape
    losses = plan.scratch((rows,), stats.dtype) if adds_up else loss
    if count and loss and d_logits:
        _total(plan, targets, count, count, None)
    params = Params(
        "CrossEntropyParams",
        logits=rows_field(as_rows(plan, logits, width) if rows * width else logits),
        targets=targets,
        width=width,
        smoothing=smoothing,
        fault=fault(f"cross_entropy: a target must be in [0, {width}), got {{value}}"),
        stats=stats,
        losses=rows_field(losses),
        d_losses=rows_field(d_loss),
        count=count,
        d_logits=rows_field(d_logits),
    )
    if plan.is_cuda:
        kept = _kept_bytes(plan, logits) if loss and d_logits else 0
        arguments = logits.dtype, bool(loss), bool(d_logits), bool(kept)
        sweep(plan, "cross_entropy", params, [logits], arguments, kept)
    else:
        plan.add(CpuStep("cross_entropy", params))
    if losses and adds_up:
        _total(plan, targets, losses, count, loss)


def _kept_bytes(plan: Plan, logits: Buffer) -> int:
    """Shared memory for a row, if the rows in progress would overflow the cache and it fits."""
    size = logits.shape[1] * logits.dtype.itemsize + ALIGNMENT
    return size if 48 << 10 < size < plan.gpu.shared_bytes - 1024 else 0


def _total(
    plan: Plan, targets: dict[str, Any], losses: Buffer, count: Buffer | None, total: Buffer | None
) -> None:
    params = Params(
        "CrossEntropyTotalParams",
        targets=targets,
        losses=losses,
        count=count,
        total=rows_field(total),
        compute_dtype=losses.dtype._code,
        is_mean=count is not None,
    )
    if plan.is_cuda:
        function = kernel("cross_entropy.cu", "cross_entropy_total", losses.dtype)
        plan.add(KernelStep(function, params, 1, constant("kCrossEntropyTotalThreads")))
    else:
        plan.add(CpuStep("cross_entropy_total", params))
