"""The part of the formula language that looks beyond one element.

A reduction such as `row_sum` looks along the element's row, and `summed` adds up over the rows.
With these a norm, a softmax or a sum is a formula too, and so can fuse with its neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.dtypes import compute_type
from miniflow.primitives.formula.expr import Expr, apply

# Each gives one value for a whole row.
REDUCTIONS = ("row_sum", "row_prod", "row_max", "row_min", "row_peak", "row_pick")
TURNS = ("turn_halves", "turn_neighbours")


def row_reduce(kind: str, x: Expr) -> Expr:
    """The "sum", "prod", "max" or "min" of x along the row."""
    return apply(f"row_{kind}", x)


def row_sum(x: Expr) -> Expr:
    return apply("row_sum", x)


def row_width(dtype: dtypes.dtype) -> Expr:
    """The number of elements in a row. Unlike a constant, it lets one kernel serve every width."""
    return Expr("row_width", (), compute_type(dtype))


def row_mean(x: Expr) -> Expr:
    return row_sum(x) / row_width(x.dtype)


def row_peak(x: Expr) -> Expr:
    """The maximum to subtract before `exp`. It may ignore a NaN, which still reaches the sum."""
    return apply("row_peak", x)


def row_pick(x: Expr, column: Expr) -> Expr:
    """x at one column of the row, or 0 if that column is -1."""
    dtype = compute_type(x.dtype)
    return Expr("row_pick", (x.cast(dtype), column), dtype)


def add_at_column(x: Expr, column: Expr, term: Expr) -> Expr:
    """x, plus the row's `term` at one column, or nowhere if that column is -1."""
    return Expr("add_at_column", (x, column, term), x.dtype)


def quarter_turn(x: Expr, neighbours: bool) -> Expr:
    """Each pair (a, b) becomes (-b, a). A pair is two neighbours, or else half a row apart."""
    return apply(TURNS[neighbours], x)


def summed(x: Expr, divisor: int = 1) -> Expr:
    """The sum of x over the axes along which the output is broadcast, divided by `divisor`.

    This must be the outermost node of a formula.
    """
    return Expr("summed", (x,), x.dtype, divisor)


def is_summed(formula: Expr) -> bool:
    return formula.opcode == "summed"


class Choices(NamedTuple):
    """The places that a scatter's index may pick from."""

    size: int
    stride: int
    wraps: bool  # negative indices count from the end
    message: str  # for an index that is out of range


def scattered(x: Expr, index: Expr, places: Choices) -> Expr:
    """Store x at the place that its row's `index` picks, as when a key goes into a cache.

    This must be the outermost node of a formula, and only the matrix-vector kernel supports it.
    """
    return Expr("scattered", (x, index), x.dtype, places)


def is_scattered(formula: Expr) -> bool:
    return formula.opcode == "scattered"
