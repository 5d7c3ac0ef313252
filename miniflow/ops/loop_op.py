"""Ops that describe their work as formulas, so that a graph can fuse neighbours into one kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, Strides, broadcast_strides, memory_order
from miniflow.core.op import OpExpr
from miniflow.primitives.formula.expr import Expr
from miniflow.primitives.formula.loop import BoundLoop, run_formulas
from miniflow.primitives.formula.rows import is_summed
from miniflow.primitives.stages import run_in_stages
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant
from miniflow.runtime.plan import Plan

# One task reduces a whole row, which limits the row's width. If the loop also sums down the
# columns, those sums must fit in the registers of the threads that share the row.
WIDEST_ROW = 1 << 18
WIDEST_SUMMED_ROW = 1 << 13


class Loop(NamedTuple):
    """A formula for each output, at each element of `shape`. `load(i)` reads operand i."""

    shape: Shape
    formulas: Sequence[Expr | None]
    row: Shape = ()  # the axes that reductions go along, outermost first
    # Operands and outputs normally broadcast to the shape. For one that lines up in another way,
    # this maps its position in (*operands, *outputs) to the loop's axis for each of its dims.
    axes: Mapping[int, Sequence[int]] = {}

    @property
    def given(self) -> tuple[Expr, ...]:
        """The formulas of the outputs that are computed, skipping those that are None."""
        return tuple(formula for formula in self.formulas if formula is not None)

    def strides(self, position: int, meta: Meta) -> Strides:
        """The strides with which the loop walks an operand or an output."""
        if position not in self.axes:
            return broadcast_strides(meta.shape, meta.strides, self.shape)
        steps = {a: s for a, n, s in zip(self.axes[position], meta.shape, meta.strides) if n > 1}
        return tuple(steps.get(axis, 0) * (size > 1) for axis, size in enumerate(self.shape))

    def row_fits(self) -> bool:
        has_sums = any(map(is_summed, self.given))
        width = math.prod(self.shape[axis] for axis in self.row)
        return width <= (WIDEST_SUMMED_ROW if has_sums else WIDEST_ROW)

    def bound(
        self, operands: Sequence[Buffer | None], outputs: Sequence[Buffer | None]
    ) -> BoundLoop:
        """This loop with buffers for its operands and outputs. None outputs are dropped."""

        def placed(position: int, x: Buffer | None) -> Any:
            if x is None or position not in self.axes:
                return x
            strides = self.strides(position, x.meta)
            shape = [n if step or not n else 1 for n, step in zip(self.shape, strides)]
            return x.view(shape, strides)

        buffers = list(itertools.starmap(placed, enumerate([*operands, *outputs])))
        pairs = zip(self.formulas, buffers[len(operands) :])
        made = [(formula, y) for formula, y in pairs if formula is not None and y]
        formulas, results = [formula for formula, _ in made], [y for _, y in made]
        return BoundLoop(self.shape, formulas, buffers[: len(operands)], results, self.row)

    def run(
        self, plan: Plan, operands: Sequence[Buffer | None], outputs: Sequence[Buffer | None]
    ) -> None:
        loop = self.bound(operands, outputs)
        whole = [x for x in (*loop.outputs, *loop.inputs) if x and x.shape == self.shape]
        is_quick = (
            sum(size > 1 for size in self.shape) < constant("kMaxAxes")
            and self.row_fits()
            and all(row_is_innermost(self.shape, x.strides, self.row) for x in whole[:1])
        )
        (run_formulas if is_quick or not self.row else run_in_stages)(plan, *loop)


def row_is_innermost(shape: Shape, strides: Strides, row: Shape) -> bool:
    """Whether neighbours in memory are neighbours in a row, so that a row is quick to read."""
    moving = [axis for axis in memory_order(shape, strides) if shape[axis] > 1 and strides[axis]]
    return not moving or moving[-1] in row or all(shape[axis] == 1 for axis in row)


class LoopOp(OpExpr):
    """An op that can be written as a Loop of formulas.

    If the formulas reduce along a row, as a norm's do, the op is an *anchor*: a graph fuses the
    elementwise ops before and after it into its kernel.
    """

    def loops(self, *args: Any, **kwargs: Any) -> list[Loop]:
        """`loops(self, *operand metas)`: the ways to write the op as formulas, the best first.

        The list may be empty if the op has a `plan` of its own.
        """
        raise NotImplementedError

    def plan(self, plan: Plan, *buffers: Any) -> None:
        loop, *_ = self.loops(*(x and x.meta for x in buffers[: plan.operand_count]))
        loop.run(plan, buffers[: plan.operand_count], buffers[plan.operand_count :])
