"""Removes copies of intermediate results, such as those that contiguous() and reshape() make.

If the copy is of a slice with whole rows, its readers read the slice where it lies:

    before:  c = copy(t[:, :n]); y = matmul(c, w)
    after:   y = matmul(t[:, :n], w)

If the copy reorders a whole value, the op that computes the value writes it in the new order:

    before:  t = attention(q, k, v); c = copy(t.transpose(1, 2))
    after:   c.transpose(1, 2) = attention(q, k, v)
"""

from __future__ import annotations

from typing import Any

from miniflow.base.errors import ArgumentError
from miniflow.base.meta import ALIGNMENT
from miniflow.base.strides import merge_axes
from miniflow.core.call import Call
from miniflow.lazy.ir import Instruction, Program, Ref, meta_of
from miniflow.lazy.passes.nest import loops_of
from miniflow.lazy.passes.windows import seen_like
from miniflow.ops.pointwise import Pointwise

# Reading a slice in place keeps the whole temporary alive, so the slice must be at least 1/16 of
# it.
_SMALLEST_SHARE = 16


def run(program: Program) -> None:
    users, fixed = program.users(), program.roots() | program.overwritten()
    dropped = set()
    for instruction in program.instructions:
        if not (source := copied_window(instruction)):
            continue
        (copy,) = instruction.outputs
        if source.value.home or not fixed.isdisjoint((source.value, copy.value)):
            continue
        is_large = copy.value.nbytes * _SMALLEST_SHARE >= source.value.nbytes
        if _has_whole_rows(source, copy) and is_large:
            if _redirect(users[copy.value], copy, source):
                users[source.value] += users[copy.value]
        elif move := _output_in_order(source, copy):
            maker, index, output = move
            others = [reader for reader in users[source.value] if reader is not instruction]
            if _redirect(others, source, copy):
                users[copy.value] += others
                maker.outputs[index], copy.value.producer = output, maker
                dropped.add(instruction)
    program.instructions = [each for each in program.instructions if each not in dropped]


def _redirect(readers: list[Instruction], old: Ref, new: Ref) -> bool:
    """Make all the readers read `new` instead of `old`. If any reader cannot, change none."""
    changed = {reader: _reading(reader, old, new) for reader in readers}
    if None in changed.values():
        return False
    for reader, operands in changed.items():
        reader.operands = operands or []
    return True


def _output_in_order(source: Ref, copy: Ref) -> tuple[Instruction, int, Ref] | None:
    """Find how the producer of `source` can write `copy` directly, at no cost in speed.

    Returns the producer, the index of its output, and that output's new window. Ops with formulas
    are left alone, because they fuse with the copy anyway.
    """
    maker = source.value.producer
    if not (maker and maker.expr.any_output_strides and source.is_whole) or loops_of(maker):
        return None
    for index, made in enumerate(maker.outputs):
        moved = made and made.value is source.value and seen_like(made, source, copy)
        if moved and moved.meta.strides[-1:] == made.meta.strides[-1:] == (1,):
            return maker, index, moved
    return None


def copied_window(instruction: Instruction) -> Ref | None:
    """The window that the instruction copies, or None if the instruction is not a plain copy."""
    if not isinstance(instruction.expr, Pointwise) or len(instruction.outputs) != 1:
        return None
    (formula,) = loops_of(instruction)[0].given
    x = instruction.operands[formula.payload] if formula.opcode == "load" else None
    return x if isinstance(x, Ref) and x.meta.shape == instruction.outputs[0].meta.shape else None


def _has_whole_rows(source: Ref, copy: Ref) -> bool:
    """Whether `source` differs from `copy` only by aligned gaps between rows, which are free."""
    if not (copy.meta.is_contiguous and source.meta.aligned and copy.meta.numel):
        return False
    _, (steps,) = merge_axes(source.meta.shape, source.meta.strides)
    is_pitched = (
        len(steps) == 2 and steps[0] and steps[0] * source.meta.dtype.itemsize % ALIGNMENT == 0
    )
    return steps[-1:] in ((), (1,)) and (len(steps) < 2 or bool(is_pitched))


def _reading(reader: Instruction, old: Ref, new: Ref) -> list[Any] | None:
    """The reader's operands with `new` in place of `old`; None if its outputs would change."""
    operands, has_new_layout = list(reader.operands), False
    for i, x in enumerate(operands):
        if isinstance(x, Ref) and x.value is old.value:
            operands[i] = x.meta.numel and seen_like(x, old, new)
            if not operands[i]:
                return None
            has_new_layout |= operands[i].meta is not x.meta
    if reader.looks_outside:
        return None
    # An optimizer's update reads every gradient, so inferring it for each one would be quadratic.
    if not has_new_layout:
        return operands
    try:
        inferred = Call(reader.expr, tuple(map(meta_of, operands))).outputs
    except ArgumentError:  # the op wants a dense operand
        return None
    pairs = ((y.meta, meta) for y, meta in zip(reader.outputs, inferred) if y and meta)
    is_same = reader.expr.any_output_strides or all(was.same_layout(now) for was, now in pairs)
    return operands if is_same else None
