"""Computes a cross-entropy together with its gradient, which saves a pass over the logits."""

from __future__ import annotations

from miniflow.lazy.ir import Program, operand_key
from miniflow.ops.fused.cross_entropy import CrossEntropy, CrossEntropyAndGrad, CrossEntropyGrad

_D_LOSS, _STATISTICS = 4, 5  # among the gradient op's operands; those before are the loss's own


def run(program: Program) -> None:
    users, dropped = program.users(), set()
    order = {instruction: position for position, instruction in enumerate(program.instructions)}
    for position, gradient in enumerate(program.instructions):
        if type(gradient.expr) is not CrossEntropyGrad:
            continue
        loss = gradient.operands[_STATISTICS].value.producer
        if not loss or type(loss.expr) is not CrossEntropy or loss in dropped:
            continue
        pairs = zip(loss.operands, gradient.operands)
        readers = (reader for value in loss.defines() for reader in users[value])
        # The loss moves down to its gradient, so nothing before that may want it.
        if all(operand_key(a) == operand_key(b) for a, b in pairs) and all(
            order[reader] >= position for reader in readers
        ):
            both = CrossEntropyAndGrad(loss.expr.reduction, loss.expr.dtype)
            operands, outputs = gradient.operands[: _D_LOSS + 1], gradient.outputs + loss.outputs
            program.instructions[position] = gradient.like(both, operands, outputs)
            dropped.add(loss)
    program.instructions = [each for each in program.instructions if each not in dropped]
