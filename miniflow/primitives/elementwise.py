"""The elementwise primitive: any formula, on any strides, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.strides import Shape
from miniflow.primitives.formula.expr import (
    Expr,
    constant,
    load,
)
from miniflow.primitives.formula.loop import run_formulas
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def elementwise(
    plan: Plan, formulas: Sequence[Expr], inputs: Sequence[Buffer | None], outputs: Sequence[Buffer]
) -> None:
    """Set outputs[k] = formulas[k], where `load(i)` reads inputs[i], broadcast to the outputs.

    If there is only one output, it may be the same memory as an input.
    """
    run_formulas(plan, outputs[0].shape, formulas, inputs, outputs)


def copy(plan: Plan, target: Buffer, source: Buffer) -> None:
    """Copy `source` into `target`, with broadcasting and conversion of the dtype."""
    elementwise(plan, [load(0, source.dtype)], [source], [target])


def fill(plan: Plan, target: Buffer, value: float) -> None:
    elementwise(plan, [constant(value, dtypes.compute_type(target.dtype))], [], [target])


def contiguous(plan: Plan, source: Buffer, dtype: dtypes.dtype | None = None) -> Buffer:
    """Return `source` if it is contiguous, aligned and of `dtype`, or else a copy that is."""
    if source.meta.is_contiguous and source.meta.aligned and dtype in (None, source.dtype):
        return source
    target = plan.scratch(source.shape, dtype or source.dtype)
    copy(plan, target, source)
    return target


def reshaped(plan: Plan, source: Buffer, shape: Shape) -> Buffer:
    """`source` in another shape: a view where the strides allow one, else a copy."""
    result = source.reshape(shape) or contiguous(plan, source).reshape(shape)
    assert result is not None
    return result
