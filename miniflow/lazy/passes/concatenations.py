"""Applies an elementwise op or a sum to the parts of a concatenation instead of to the whole.

    before:  cat([a, b]) * c
    after:   cat([a * c[:n], b * c[n:]])

Fusion cannot cross a concatenation. After this pass, each piece of the op can fuse with the kernel
that computes its part.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.lazy.passes.nest import loops_of
from miniflow.lazy.passes.slices import is_sliceable, on_windows
from miniflow.lazy.passes.windows import narrowed, seen_in_part, seen_like
from miniflow.ops.concatenation import Cat
from miniflow.ops.inplace import Assign, Update
from miniflow.ops.pointwise import Generate, Pointwise
from miniflow.ops.reductions import Sum

_MOST_PARTS = 8


def run(program: Program) -> None:
    users, roots = program.users(), program.roots()
    overwritten: set[Value] = set()  # by the instructions so far
    kept: list[Instruction] = []

    def cat_behind(x: Any) -> Instruction | None:
        cat = x.value.producer if isinstance(x, Ref) and x.meta.numel else None
        return cat if cat and cat.is_a(Cat) and overwritten.isdisjoint(cat.reads()) else None

    def is_read_once(value: Value) -> bool:
        return len(users[value]) == 1 and value not in roots

    def add(instruction: Instruction) -> None:
        if isinstance(instruction.expr, Pointwise):
            instruction.operands = [_in_part(x, cat_behind(x)) for x in instruction.operands]
        kept.append(instruction)
        overwritten.update(instruction.operands[i].value for i in instruction.written)

    for instruction in program.instructions:
        cats = [(x, cat) for x in instruction.operands if (cat := cat_behind(x)) and x.is_whole]
        own = [(x, cat) for x, cat in cats if is_read_once(x.value)]
        new = None
        if own and is_sliceable(instruction):
            new = _formula_by_parts(instruction, *own[0], [cat for _, cat in cats])
        elif cats and instruction.is_a(Sum):
            new = _sum_by_parts(instruction, cats[0][1])
        elif instruction.is_a(Update) and is_read_once(instruction.operands[0].value):
            new = _padding_as_cat(instruction)
        for each in new or [instruction]:
            add(each)
    program.instructions = kept


def _starts(cat: Any) -> list[int]:
    """The index at which each part starts along the axis, followed by the total length."""
    return list(
        itertools.accumulate((x.meta.shape[cat.expr.axis] for x in cat.operands), initial=0)
    )


def _in_part(x: Any, cat: Any) -> Any:
    """If the window `x` lies within one part of the concatenation, read that part directly."""
    if cat and len(cat.operands) <= _MOST_PARTS:
        for start, part in zip(_starts(cat), cat.operands):
            if found := seen_in_part(x, cat.outputs[0], cat.expr.axis, start, part):
                return found
    return x


def _joined(like: Instruction, axis: int, parts: list[Ref], whole: Ref) -> Instruction:
    cat = like.like(Cat(axis), parts, [whole])
    cat.written = {}
    return cat


def _formula_by_parts(
    instruction: Instruction, link: Ref, cat: Any, cats: list[Any]
) -> list[Instruction] | None:
    """Apply an elementwise op to each part of `cat`, its operand `link`, and join the results."""
    (whole,), axis = cat.outputs, cat.expr.axis
    if link.meta.shape != instruction.outputs[0].meta.shape:
        return None
    given = [*instruction.operands, *instruction.outputs]
    lined_up: list[Any] = [seen_like(whole, link, x) if isinstance(x, Ref) else x for x in given]
    alike = [c for c in cats if c.expr is cat.expr and c.outputs[0].meta.shape == whole.meta.shape]
    cuts = sorted({start for each in alike for start in _starts(each)})
    if None in lined_up or len(cuts) > _MOST_PARTS + 1:
        return None
    count, parts = len(instruction.operands), []
    for start, end in itertools.pairwise(cuts):
        cut: list[Any] = [
            narrowed(x, axis, start, end - start) if isinstance(x, Ref) else x for x in lined_up
        ]
        parts.append(on_windows(instruction, cut[:count], cut[count]))
    return parts + [
        _joined(instruction, axis, [part.outputs[k] for part in parts], output)
        for k, output in enumerate(lined_up[count:])
    ]


def _sum_by_parts(instruction: Any, cat: Any) -> list[Instruction] | None:
    """Sum each part of `cat` and join the sums, as for the gradient of a bias.

    This pays only if the kernel that computes each part can also sum it.
    """
    (x,), total, axis = instruction.operands, instruction.expr, cat.expr.axis
    makers = [part.value.producer for part in cat.operands]
    pays = len(makers) <= _MOST_PARTS and all(
        maker and loops_of(maker) and not maker.is_a(Sum) for maker in makers
    )
    if axis in total.axes or not x.same_as(cat.outputs[0]) or not pays:
        return None
    parts = [instruction.like(total, [x], [Ref.fresh(total.infer(x.meta))]) for x in cat.operands]
    axis -= 0 if total.keepdim else sum(summed < axis for summed in total.axes)
    return [
        *parts,
        _joined(instruction, axis, [p.outputs[0] for p in parts], instruction.outputs[0]),
    ]


def _padding_as_cat(write: Any) -> list[Instruction] | None:
    """Turn `y = zeros(); y[i:j] = x` into `cat([zeros, x, zeros])`, for zero or any constant.

    The gradient of a slice has this form.
    """
    if write.expr.source is not Assign():
        return None
    target, source = write.operands
    fill = target.value.producer
    if not (fill and isinstance(fill.expr, Generate) and is_sliceable(fill)) or fill.reads():
        return None
    (whole, *others), shape = fill.outputs, target.meta.shape
    if others or not isinstance(source, Ref) or source.meta.new() is not target.meta.new():
        return None
    cut = [axis for axis, pair in enumerate(zip(shape, whole.meta.shape)) if pair[0] != pair[1]]
    if len(cut) != 1 or len(shape) != whole.meta.ndim or not target.meta.numel:
        return None
    (axis,) = cut
    start = target.offset // (whole.meta.strides[axis] * whole.meta.dtype.itemsize)
    rest = whole.meta.shape[axis] - start - shape[axis]
    if rest < 0 or not target.same_as(narrowed(whole, axis, start, shape[axis])):
        return None

    def padding(length: int) -> Iterator[Instruction]:
        if length:
            meta = narrowed(whole, axis, 0, length).meta.dense()
            yield fill.like(fill.expr.replace(meta=meta), fill.operands, [Ref.fresh(meta)])

    before, after = list(padding(start)), list(padding(rest))
    parts = [*(x.outputs[0] for x in before), source, *(x.outputs[0] for x in after)]
    for each in before + after:
        each.region, each.in_backward = write.region, write.in_backward
    return [*before, *after, _joined(write, axis, parts, whole._replace(value=write.written[0]))]
