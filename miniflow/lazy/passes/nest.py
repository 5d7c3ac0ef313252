"""Loop nests, the form in which elementwise_fusion.py holds the ops that are to share a kernel.

A *nest* is one loop over a shape, and its *members* are the ops that run in the loop's body. Each
operand and output is a `Window`, with one stride for each axis of the loop, and a stride of 0 where
it is broadcast. The *row* is the axes that reductions such as `row_sum` run along, and a *sum* is
an output that is added up across rows, such as the gradient of a bias.

`nests_of` turns one instruction into a nest, merging.py joins two nests, and `Nest.instruction`
turns a nest back into a single instruction.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, Strides, dense_strides, memory_order
from miniflow.lazy.ir import Instruction, Ref, Value, meta_of, operand_key
from miniflow.ops.inplace import Update
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.ops.pointwise import TypedFormulas
from miniflow.primitives.formula.expr import (
    POSITIONAL,
    Expr,
    depends_on_position,
    load,
    loads,
    substitute,
    walk,
    with_positions,
)
from miniflow.primitives.formula.rows import REDUCTIONS, is_summed

Formulas = tuple[Expr, ...]
# Maps a nest to new axes. For each new axis: the old axis that it is a part of, and how far along
# the old axis one step goes. None stands for an axis that the old nest lacks.
Placement = list[tuple[int, int] | None]


class FusedLoop(TypedFormulas):
    """The op that runs a nest. An operand has each axis of `shape` at full size or at size 1."""

    shape: Shape
    row: Shape
    outputs: tuple[Meta, ...]

    def may_overwrite(self, operand: int) -> bool:
        return self.outputs[0].shape == self.shape

    def infer(self, *metas: Meta) -> tuple[Meta, ...]:
        return self.outputs

    def loops(self, *metas: Meta) -> list[Loop]:
        return [Loop(self.shape, self.results, self.row)]


class Window(NamedTuple):
    """Like a Ref, but with a stride for each axis of the nest, and much cheaper to create."""

    value: Value
    dtype: dtypes.dtype
    offset: int
    aligned: bool
    strides: Strides

    @property
    def repeats_along(self) -> set[int]:
        return {axis for axis, stride in enumerate(self.strides) if not stride}


class Member(NamedTuple):
    """One op of a nest, with its operands and outputs lined up on the nest's axes."""

    instruction: Instruction
    formulas: Formulas
    operands: list[Any]  # each a Window, a number or None
    outputs: list[Window]
    # Strides that give each element's index, if a formula uses it, as dropout's random mask does.
    numbering: Strides | None


@dataclass(eq=False)
class Nest:
    shape: Shape  # it has no axes of size 1
    row: Shape
    members: list[Member]  # a member comes after the members whose outputs it reads

    @functools.cached_property
    def made(self) -> dict[Value, Window]:
        """The window through which each of the members' results is written."""
        return {y.value: y for member in self.members for y in member.outputs}

    @functools.cached_property
    def inputs(self) -> list[Window]:
        """The windows that the nest reads from memory, the largest first."""
        found = (x for member in self.members for x in member.operands if type(x) is Window)
        outside = dict.fromkeys(x for x in found if x.value not in self.made)
        return sorted(outside, key=lambda x: -self.elements(x))

    @functools.cached_property
    def sums(self) -> list[Window]:
        pairs = (pair for member in self.members for pair in zip(member.formulas, member.outputs))
        return [y for formula, y in pairs if is_summed(formula)]

    @property
    def writes(self) -> bool:
        return bool(self.members[-1].instruction.written)

    def nodes(self) -> Iterator[Expr]:
        """The nodes of all the members' formulas. A node that members share appears for each."""
        return (node for member in self.members for node in _nodes(member.formulas))

    def elements(self, window: Window) -> int:
        return math.prod(size for size, stride in zip(self.shape, window.strides) if stride)

    def placed(self, shape: Shape, placement: Placement) -> Nest:
        """The same nest on the axes of `shape`."""
        if placement == [(axis, 1) for axis in range(len(self.shape))]:
            return self

        def moved(strides: Strides) -> Strides:
            return tuple(strides[part[0]] * part[1] if part else 0 for part in placement)

        def each(operands: list[Any]) -> list[Any]:
            return [
                x._replace(strides=moved(x.strides)) if type(x) is Window else x for x in operands
            ]

        members = [
            Member(
                m.instruction,
                m.formulas,
                each(m.operands),
                each(m.outputs),
                m.numbering and moved(m.numbering),
            )
            for m in self.members
        ]
        parts = [
            (self.row.index(p[0]), -p[1], new)
            for new, p in enumerate(placement)
            if p and p[0] in self.row
        ]
        return Nest(shape, tuple(new for *_, new in sorted(parts)), members)

    def composed(
        self, is_needed: Callable[[Value], bool]
    ) -> tuple[Formulas, list[Any], list[Window]]:
        """Substitute the members' formulas into one another.

        Returns the formulas of the outputs that must reach memory, their operands, and the outputs.
        Each member's result keeps its dtype, so it is rounded just as in eager mode.
        """
        results: dict[Value, Expr] = {}
        numbers: dict[object, int] = {}
        operands: list[Any] = []
        for member in self.members:
            meanings = []
            for old in _loads(member.formulas):
                x = member.operands[old.payload]
                if type(x) is Window and x.value in results:
                    meanings.append(results[x.value])
                    continue
                number = numbers.setdefault(
                    x if type(x) is Window else operand_key(x), len(operands)
                )
                operands[number : number + 1] = [x]
                meanings.append(load(number, old.dtype))
            formulas = _applied(member.formulas, tuple(meanings), member.numbering)
            results.update(zip((y.value for y in member.outputs), formulas))
        # The first output can take over the memory of an operand, so the largest goes first.
        written = self.members[-1].instruction.written.values()
        outputs = [y for y in self.made.values() if y.value in written or is_needed(y.value)]
        outputs.sort(key=lambda y: -self.elements(y) * y.dtype.itemsize)
        formulas = tuple(results[y.value] for y in outputs)
        used = _loads(formulas)
        renumbered = tuple(load(number, old.dtype) for number, old in enumerate(used))
        return _applied(formulas, renumbered, None), [operands[x.payload] for x in used], outputs

    def instruction(self, is_needed: Callable[[Value], bool]) -> Instruction | None:
        """One instruction that does the work of all the members, or None if no output is needed."""
        last = self.members[-1].instruction
        formulas, operands, outputs = self.composed(is_needed)
        if not outputs:
            return None
        # Later passes expect the axes in the order that the data has in memory.
        largest = max([*outputs, *self.inputs], key=self.elements)
        order = memory_order(self.shape, largest.strides)

        def ref(x: Any) -> Any:
            if type(x) is not Window:
                return x
            shape = [self.shape[axis] if x.strides[axis] else 1 for axis in order]
            strides = [x.strides[axis] for axis in order]
            return Ref(x.value, Meta(shape, x.dtype, x.value.device, strides, x.aligned), x.offset)

        def renumbered(numbering: Any) -> Any:
            return numbering[0], tuple(numbering[1][axis] for axis in order)

        name = "+".join(member.instruction.expr.name for member in self.members)
        refs = [ref(y) for y in outputs]
        expr = FusedLoop(
            name,
            with_positions(formulas, renumbered) if depends_on_position(formulas) else formulas,
            tuple(self.shape[axis] for axis in order),
            tuple(map(order.index, self.row)),
            tuple(y.meta.new() for y in refs),
        )
        if last.written:
            target = refs[0]._replace(value=last.operands[0].value)
            return last.like(Update(name, expr), [target, *map(ref, operands)], [])
        return last.like(expr, map(ref, operands), refs)


# A model's layers repeat, so the same formulas come up many times and are worth caching.
@functools.lru_cache(4096)
def _nodes(formulas: Formulas) -> list[Expr]:
    return walk(formulas)


@functools.lru_cache(4096)
def _loads(formulas: Formulas) -> list[Expr]:
    return loads(formulas)


@functools.lru_cache(4096)
def _applied(formulas: Formulas, meanings: Formulas, numbering: Strides | None) -> Formulas:
    if numbering is not None:
        formulas = with_positions(formulas, lambda _: (0, numbering))
    return substitute(formulas, dict(zip(_loads(formulas), meanings)))


@functools.lru_cache(4096)
def _loops(expr: LoopOp, metas: tuple[Meta, ...]) -> list[Loop]:
    return expr.loops(*metas)


def loops_of(instruction: Instruction) -> list[Loop]:
    """The ways to write an instruction as formulas. Most ops have none."""
    if not isinstance(instruction.expr, LoopOp):
        return []
    return _loops(instruction.expr, tuple(map(meta_of, instruction.operands)))


def nests_of(instruction: Instruction) -> list[Nest]:
    """The ways to run the instruction as a nest in which it is the only member."""
    if isinstance(instruction.expr, Update):
        target, *operands = instruction.operands
        (formula,) = instruction.expr.source.formulas(*map(meta_of, operands))
        loops = [Loop(target.meta.shape, [formula.cast(target.meta.dtype)])]
        outputs = [target._replace(value=instruction.written[0])]
    else:
        loops, operands, outputs = loops_of(instruction), instruction.operands, instruction.outputs
    return list(filter(None, (_nest(instruction, loop, operands, outputs) for loop in loops)))


def _nest(
    instruction: Instruction, loop: Loop, operands: Sequence[Any], outputs: Sequence[Any]
) -> Nest | None:
    axes = [axis for axis, size in enumerate(loop.shape) if size != 1]
    row = tuple(axes.index(axis) for axis in loop.row if axis in axes)
    formulas = loop.given
    has_row = loop.row or any(node.opcode in REDUCTIONS for node in _nodes(formulas))
    if 0 in loop.shape or (has_row and not row):
        return None

    def window(position: int, x: Any) -> Any:
        if type(x) is not Ref:
            return x
        strides = loop.strides(position, x.meta)
        return Window(
            x.value, x.meta.dtype, x.offset, x.meta.aligned, tuple(strides[a] for a in axes)
        )

    windows = [window(*pair) for pair in enumerate([*operands, *outputs])]
    shape = tuple(loop.shape[axis] for axis in axes)
    is_numbered = any(node.opcode in POSITIONAL for node in _nodes(formulas))
    made = list(filter(None, windows[len(operands) :]))
    member = Member(
        instruction,
        formulas,
        windows[: len(operands)],
        made,
        dense_strides(shape) if is_numbered else None,
    )
    return Nest(shape, row, [member])
