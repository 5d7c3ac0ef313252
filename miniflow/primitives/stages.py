"""Runs formulas with reductions as several launches, each of which uses the whole device.

The terms of each reduction are written to memory, and the reduce primitive takes them from there.
That suits rows which are very long, or whose elements lie far apart in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.strides import Shape, dense_strides
from miniflow.primitives.formula.expr import Expr, constant, load, substitute, walk, where
from miniflow.primitives.formula.loop import run_formulas
from miniflow.primitives.formula.rows import REDUCTIONS, is_summed
from miniflow.primitives.reduce import reduce
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def run_in_stages(
    plan: Plan,
    shape: Shape,
    formulas: Sequence[Expr],
    inputs: Sequence[Buffer | None],
    outputs: Sequence[Buffer],
    row: Shape,
) -> None:
    """Compute the same results as `run_formulas`, with separate launches for each reduction."""
    inputs = list(inputs)
    one_row = tuple(size if axis in row else 1 for axis, size in enumerate(shape))
    per_row = tuple(1 if axis in row else size for axis, size in enumerate(shape))
    steps = [step * (axis in row) for axis, step in enumerate(dense_strides(one_row))]
    column = Expr("index", (), dtypes.int64, (0, tuple(steps)))
    terms: dict[dtypes.dtype, Buffer] = {}

    def reduced(kind: str, formula: Expr) -> Expr:
        if formula.dtype not in terms:
            terms[formula.dtype] = plan.scratch(shape, formula.dtype)
        run_formulas(plan, shape, [formula], inputs, [terms[formula.dtype]])
        inputs.append(result := plan.scratch(per_row, formula.dtype))
        reduce(plan, kind, result, terms[formula.dtype], row)
        return load(len(inputs) - 1, formula.dtype)

    done: dict[Expr, Expr] = {}
    for node in walk(formulas):
        if node.opcode == "row_width":
            done[node] = constant(math.prod(one_row), node.dtype)
        elif node.opcode in (*REDUCTIONS, "add_at_column"):
            x, *others = substitute(node.args, done)
            if node.opcode == "add_at_column":
                done[node] = where(column.eq(others[0]), x + others[1], x)
            elif node.opcode == "row_pick":
                done[node] = reduced("sum", where(column.eq(others[0]), x, 0))
            else:
                done[node] = reduced(node.opcode.removeprefix("row_").replace("peak", "max"), x)
    # The first output goes last, since it may overwrite an input.
    for formula, output in reversed(list(zip(substitute(formulas, done), outputs))):
        own = shape if is_summed(formula) else output.shape
        run_formulas(plan, own, [formula], inputs, [output])
