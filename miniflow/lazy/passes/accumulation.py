"""Folds an addition into the matrix product that computes one of its terms.

    before:  t = matmul(a, b); y = t + c
    after:   y = matmul(a, b, addend=c)

A GEMM can add a whole matrix (its beta = 1) or one row (its bias) as it writes its result, which
saves a kernel. Backward has many such additions, wherever gradients accumulate.
"""

from __future__ import annotations

from typing import Any

from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.lazy.passes.windows import seen_like
from miniflow.ops.arithmetic import ADD


def run(program: Program) -> None:
    users, roots = program.users(), program.roots()
    order: dict[Any, int] = {
        instruction: position for position, instruction in enumerate(program.instructions)
    }
    overwritten: set[Value] = set()
    for position, instruction in enumerate(program.instructions):
        overwritten.update(instruction.operands[i].value for i in instruction.written)
        if instruction.expr is not ADD or not all(isinstance(x, Ref) for x in instruction.operands):
            continue
        # The product moves down to the addition. If both terms are products, take the later one,
        # which extends its operands' lifetimes the least.
        other, term = sorted(
            instruction.operands, key=lambda x: (x.meta.numel, order.get(x.value.producer, -1))
        )
        source = term.value.producer
        alone = users[term.value] == [instruction] and term.value not in roots
        if not source or not alone or term.value is other.value:
            continue
        if overwritten.isdisjoint(source.reads()) and (new := _fold(instruction, term, other)):
            program.instructions[position], order[new] = new, position


def _fold(addition: Instruction, term: Ref, other: Ref) -> Instruction | None:
    """The product behind `term`, with `other` as its bias or addend; None if it cannot take it."""
    source: Any = term.value.producer
    total, expr, operands = addition.outputs[0], source.expr, list(source.operands)
    if expr.addend_operand is None or source.region is not addition.region:
        return None
    alike = term.meta.dtype is other.meta.dtype and term.meta.same_layout(total.meta)
    if not (alike and term.is_whole and term.meta.numel):
        return None
    (made,) = source.outputs
    is_row = term.same_as(made) and other.meta.shape == made.meta.shape[-1:]
    if is_row and expr.bias_operand is not None and operands[0].meta.dtype is other.meta.dtype:
        slot, folded = expr.bias_operand, other
    elif other.meta.same_layout(term.meta) and (lined_up := seen_like(made, term, other)):
        slot, folded = expr.addend_operand, lined_up
    else:
        return None
    if operands[slot] is not None:
        return None
    operands[slot] = folded
    return addition.like(expr, operands, [made._replace(value=total.value)])
