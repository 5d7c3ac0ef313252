"""Replaces a log_softmax from which one class per row is picked by the fused cross-entropy op.

    before:  log_softmax(logits, -1).gather(-1, classes)  # nll_loss gathers like this too
    after:   -cross_entropy(logits, classes, reduction="none")

The fused op never stores the log-probabilities of the other classes.
"""

from __future__ import annotations

from typing import Any

from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter
from miniflow.ops.fused.cross_entropy import cross_entropy_rows
from miniflow.ops.indexing import Take
from miniflow.ops.softmax import LogSoftmax

_NO_CLASS = -(2**63)


def gathered_log_softmax(rewriter: Rewriter, instruction: Instruction) -> bool:
    gather: Any = instruction.expr
    if not instruction.is_a(Take) or not gather.indexing.is_gather:
        return False
    rows, classes = rewriter.operands(instruction)
    log_softmax: Any = rows.producer(LogSoftmax, reshaped=True)
    if not log_softmax or not rows.is_only_use or not rows.meta.numel:
        return False
    (logits,) = rewriter.operands(log_softmax)
    axes = (*gather.indexing.axes, log_softmax.expr.axis)
    along_rows = axes == (rows.meta.ndim - 1, logits.meta.ndim - 1)
    one_each = classes.meta.shape == (*rows.meta.shape[:-1], 1)
    if not (along_rows and one_each and logits.meta.shape[-1] == rows.meta.shape[-1]):
        return False
    losses = cross_entropy_rows(
        logits.tensor().reshape(-1, rows.meta.shape[-1]).to(rows.meta.dtype),
        classes.tensor().reshape(-1).long(),
        ignore_index=_NO_CLASS,
        reduction="none",
    )
    return rewriter.replace(instruction, -losses)
