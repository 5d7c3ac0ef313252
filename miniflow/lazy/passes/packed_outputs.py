"""Has ops write straight into their part of a concatenation, as dq, dk and dv do."""

from __future__ import annotations

import itertools

from miniflow.base.strides import reshape_strides
from miniflow.lazy.ir import Instruction, Program, Ref
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy


def run(program: Program) -> None:
    """From here on a value may have several producers, so no pass that moves code may follow."""
    users, roots = program.users(), program.roots()
    kept: list[Instruction] = []
    for instruction in program.instructions:
        if not (isinstance(instruction.expr, Cat) and instruction.outputs[0].meta.numel):
            kept.append(instruction)
            continue
        axis, parts, whole = instruction.expr.axis, instruction.operands, instruction.outputs[0]
        starts = itertools.accumulate((part.meta.shape[axis] for part in parts), initial=0)
        for start, part in zip(starts, parts):
            offset = start * whole.meta.strides[axis]
            meta = whole.meta.view(part.meta.shape, whole.meta.strides, offset)
            place = Ref(whole.value, meta, offset * meta.dtype.itemsize)
            once = sum(other.value is part.value for other in parts) == 1
            alone = once and users[part.value] == [instruction] and part.value not in roots
            if meta.numel and not (alone and _move_output(part, place)):
                kept.append(Instruction(Copy(meta.dtype), [part], [place]))
    program.instructions = kept


def _move_output(part: Ref, place: Ref) -> bool:
    source = part.value.producer
    if not source or not source.expr.any_output_strides or isinstance(source.expr, Cat):
        return False
    for index, made in enumerate(source.outputs):
        if made and made.value is part.value and part.is_whole:
            shape, strides = made.meta.shape, None
            if part.meta.same_layout(made.meta):
                strides = place.meta.strides
            elif part.meta.is_contiguous and made.meta.is_contiguous:
                strides = reshape_strides(place.meta.shape, place.meta.strides, shape)
            if strides is not None:
                source.outputs[index] = place._replace(meta=place.meta.view(shape, strides))
                return True
    return False
