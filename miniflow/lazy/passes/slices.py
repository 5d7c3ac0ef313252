"""Splits an elementwise op whose result is only read in slices, so that it fuses with the readers.

    before:  a, b = (x + bias).chunk(2)
    after:   a = x[:n] + bias[:n]; b = x[n:] + bias[n:]

An op cannot fuse with a reader of only part of its result, but each piece can fuse with its reader.
"""

from __future__ import annotations

from typing import Any

from miniflow.base.strides import broadcast_strides
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.lazy.passes.nest import loops_of, nests_of
from miniflow.lazy.passes.windows import bytes_shown, seen_like, window_on, without_repeats
from miniflow.ops.convert import Copy
from miniflow.ops.pointwise import Pointwise, TypedFormulas
from miniflow.primitives.formula.expr import depends_on_position

_MOST_SLICES = 8


def run(program: Program) -> None:
    """Walks backwards, since splitting an op means that its operands are read in slices too."""
    fixed = program.roots() | program.overwritten()
    readers: dict[Value, list[Instruction]] = {}
    kept: list[Instruction] = []
    for instruction in reversed(program.instructions):
        parts = None
        if is_sliceable(instruction) and len(instruction.outputs) == 1:
            value = instruction.outputs[0].value
            parts = None if value in fixed else _by_slices(instruction, readers.get(value, []))
        for each in parts or [instruction]:
            kept.append(each)
            for value in dict.fromkeys(each.reads()):
                readers.setdefault(value, []).append(each)
    program.instructions = kept[::-1]


def is_sliceable(instruction: Instruction) -> bool:
    """Whether the op is elementwise, and its formulas do not depend on an element's position."""
    if not isinstance(instruction.expr, Pointwise) or not instruction.outputs[0].meta.numel:
        return False
    return not depends_on_position(loops_of(instruction)[0].given)


def on_windows(instruction: Instruction, operands: list[Any], like: Ref) -> Instruction:
    """The instruction's formulas on other operands, with new outputs shaped as `like`."""
    (loop,) = loops_of(instruction)
    expr = instruction.expr
    # Fix the dtypes: promotion depends on the operands' shapes, which are about to change.
    if type(expr) is not Copy:
        expr = TypedFormulas(expr.name, loop.given)
    outputs = [Ref.fresh(like.meta.dense(y.meta.dtype)) for y in instruction.outputs]
    return instruction.like(expr, operands, outputs)


def _by_slices(instruction: Instruction, readers: list[Instruction]) -> list[Instruction] | None:
    """Make an instruction for each slice that is read, and point the readers at its output."""
    (whole,) = instruction.outputs
    uses = [
        (reader, i, without_repeats(x))
        for reader in readers
        for i, x in enumerate(reader.operands)
        if isinstance(x, Ref) and x.value is whole.value
    ]
    views = list(dict.fromkeys(view for _, _, view in uses))
    sizes = [bytes_shown(view) for view in views]
    if not 0 < len(views) <= _MOST_SLICES or max(sizes) >= whole.value.nbytes:
        return None
    if (
        sum(sizes) > 2 * whole.value.nbytes
        or not instruction.reads()
        or not all(map(nests_of, readers))
    ):
        return None
    operands = {
        view: [seen_like(view, whole, x) if isinstance(x, Ref) else x for x in instruction.operands]
        for view in views
    }
    if any(None in each or not view.meta.numel for view, each in operands.items()):
        return None
    parts = {view: on_windows(instruction, each, view) for view, each in operands.items()}
    for reader, i, view in uses:
        (part,), shape = parts[view].outputs, reader.operands[i].meta.shape
        reader.operands[i] = window_on(
            part, shape, broadcast_strides(part.meta.shape, part.meta.strides, shape)
        )
    return list(parts.values())
