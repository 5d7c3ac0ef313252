"""Fuses the residual addition and the ReLU that follow a batch norm into the norm's kernel.

    before:  relu(batch_norm(x) + r)
    after:   batch_norm(x, residual=r, relu=True)

Either op also fuses without the other. Each saves a pass over the image in memory.
"""

from __future__ import annotations

from typing import Any

from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.activations import RELU
from miniflow.ops.arithmetic import ADD
from miniflow.ops.fused.batch_norm import BatchNorm, TrackStatistics

_RESIDUAL = 3


def residual(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches batch_norm(x) + residual."""
    terms = rewriter.operands(instruction) if instruction.is_a(ADD) else []
    for y, other in either_order(terms):
        operands = _norm_operands(y)
        alike = operands and other.ref and other.meta.new() is y.meta.new()
        if alike and not operands[_RESIDUAL].ref:
            operands[_RESIDUAL] = other
            if _fuse(rewriter, instruction, y, BatchNorm(relu=False), operands):
                return True
    return False


def relu(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches relu(batch_norm(x)), with or without a residual."""
    if not instruction.is_a(RELU):
        return False
    (y,) = rewriter.operands(instruction)
    operands = _norm_operands(y)
    return bool(operands) and _fuse(rewriter, instruction, y, BatchNorm(relu=True), operands)


def _norm_operands(y: Use) -> list[Use]:
    """The operands of the batch norm that made `y`, if it has no ReLU and `y` has no other use."""
    norm = y.producer(BatchNorm)
    is_open = norm and norm.expr is BatchNorm(relu=False) and y.is_only_use
    return y.made_by(BatchNorm) if is_open else []


def _fuse(
    rewriter: Rewriter, last: Instruction, y: Use, fused: BatchNorm, operands: list[Use]
) -> bool:
    """Put the fused norm in the place of `last`, and move its statistics' update down after it."""
    norm: Any = y.ref.value.producer
    instructions = rewriter.tracer.program.instructions
    between = instructions[instructions.index(norm) + 1 :]
    followers = [
        instruction for instruction in between if norm.outputs[1].value in instruction.reads()
    ]
    updated = {value for instruction in followers for value in instruction.defines()}
    if not all(isinstance(instruction.expr, TrackStatistics) for instruction in followers):
        return False
    if any(not updated.isdisjoint(instruction.reads()) for instruction in between):
        return False
    result, statistics = fused(*(use.tensor() for use in operands))
    for instruction in followers:
        instructions.remove(instruction)
        instructions.append(instruction)
    return rewriter.replace(norm, statistics, index=1) and rewriter.replace(last, result)
