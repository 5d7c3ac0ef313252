"""The elementwise primitive: any formula, on any strides, with broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.strides import Shape, broadcast_strides, memory_order, merge_axes
from miniflow.primitives.formula import cpu, cuda
from miniflow.primitives.formula.expr import (
    Expr,
    constant,
    depends_on_position,
    load,
    loads,
    substitute,
)
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant as csrc_constant
from miniflow.runtime.plan import Plan


def elementwise(
    plan: Plan, formulas: Sequence[Expr], inputs: Sequence[Buffer | None], outputs: Sequence[Buffer]
) -> None:
    """outputs[k] = formulas[k], where `load(i)` reads inputs[i] broadcast to the outputs' shape.

    A lone output may be the very memory of an input.
    """
    shape = outputs[0].shape
    if not outputs[0].meta.numel:
        return
    used = loads(formulas)
    renumbered = {old: load(position, old.dtype) for position, old in enumerate(used)}
    formulas = substitute([f.cast(out.dtype) for f, out in zip(formulas, outputs)], renumbered)
    buffers = [buffer for old in used if (buffer := inputs[old.payload])] + list(outputs)

    # Walk in the order that the first output lies in memory, unless position matters.
    order: Sequence[int] = memory_order(shape, outputs[0].strides)
    if depends_on_position(formulas):
        order = range(len(shape))
    strides = (broadcast_strides(buffer.shape, buffer.strides, shape) for buffer in buffers)
    sizes, merged = merge_axes(_pick(shape, order), *(_pick(each, order) for each in strides))
    buffers = [buffer.view(sizes or (1,), each or (0,)) for buffer, each in zip(buffers, merged)]
    _launch(plan, formulas, buffers, first_index=0)


def _pick(values: Shape, order: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in order)


def _launch(plan: Plan, formulas: Sequence[Expr], buffers: list[Buffer], first_index: int) -> None:
    """The buffers, inputs then outputs, now share one shape."""
    whole = buffers[0].meta
    if whole.ndim <= csrc_constant("kMaxAxes"):
        device = cuda if plan.is_cuda else cpu
        device.launch(plan, formulas, buffers, first_index)
        return
    for i in range(whole.shape[0]):
        parts = [b.view(b.shape[1:], b.strides[1:], i * b.strides[0]) for b in buffers]
        _launch(plan, formulas, parts, first_index + i * parts[0].meta.numel)


def copy(plan: Plan, target: Buffer, source: Buffer) -> None:
    """target = source, broadcast and converted."""
    elementwise(plan, [load(0, source.dtype)], [source], [target])


def fill(plan: Plan, target: Buffer, value: float) -> None:
    elementwise(plan, [constant(value, dtypes.compute_type(target.dtype))], [], [target])


def contiguous(plan: Plan, source: Buffer, dtype: dtypes.dtype | None = None) -> Buffer:
    """`source` if it is contiguous, aligned and of `dtype`; else such a copy in the workspace."""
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
