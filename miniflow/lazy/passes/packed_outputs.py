"""Removes a concatenation by having the ops before it write directly into their slices of it.

    before:  dq, dk, dv = attention_grad(...); d = cat([dq, dk, dv])
    after:   d[:n], d[n:2*n], d[2*n:] = attention_grad(...)

A part is copied into its slice if its op cannot write there, or if something else reads the part.
"""

from __future__ import annotations

import itertools

from miniflow.lazy.ir import Instruction, Program, Ref
from miniflow.lazy.passes.windows import narrowed, seen_like
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy


def run(program: Program) -> None:
    """After this pass a value may have several producers, which later passes must allow for."""
    users, roots = program.users(), program.roots()
    kept: list[Instruction] = []
    for instruction in reversed(program.instructions):  # backwards, for a `cat` inside a `cat`
        if not (isinstance(instruction.expr, Cat) and instruction.outputs[0].meta.numel):
            kept.append(instruction)
            continue
        axis, parts, whole = instruction.expr.axis, instruction.operands, instruction.outputs[0]
        starts = itertools.accumulate((part.meta.shape[axis] for part in parts), initial=0)
        for start, part in zip(starts, parts):
            place = narrowed(whole, axis, start, part.meta.shape[axis])
            once = sum(other.value is part.value for other in parts) == 1
            alone = once and users[part.value] == [instruction] and part.value not in roots
            if part.meta.numel and not (alone and _move_output(part, place)):
                kept.append(Instruction(Copy(whole.meta.dtype), [part], [place]))
    program.instructions = kept[::-1]


def _move_output(part: Ref, place: Ref) -> bool:
    """Make the producer of `part` write to `place` instead. Returns False if it cannot."""
    source = part.value.producer
    if not source or not (source.expr.any_output_strides or source.is_a(Cat)):
        return False
    for index, made in enumerate(source.outputs):
        is_the_one = made and made.value is part.value and part.is_whole
        if is_the_one and (moved := seen_like(made, part, place)):
            source.outputs[index] = moved
            return True
    return False
