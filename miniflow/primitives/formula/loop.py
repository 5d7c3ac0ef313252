"""Plans a kernel for formulas on buffers of any strides, for either device.

`run_formulas` is the entry point. It renumbers the operands, arranges the axes into rows and
columns (a `Space`), and asks the device for a tiling and a step. If several tasks share a sum down
the rows, each writes a partial sum, and a second launch adds those up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, dense_strides, memory_order, merge_axes
from miniflow.primitives.formula import cpu, cuda
from miniflow.primitives.formula.expr import (
    Expr,
    depends_on_position,
    load,
    loads,
    substitute,
    with_positions,
)
from miniflow.primitives.formula.rows import is_scattered, is_summed, row_sum, summed
from miniflow.primitives.formula.space import Space, positions
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant
from miniflow.runtime.plan import Plan, Step, round_up

_SMALLEST_GROUP = 8192  # in elements; a smaller group of rows cannot keep a task busy


class BoundLoop(NamedTuple):
    """Formulas with their buffers. The fields are the arguments of `run_formulas`."""

    shape: Shape
    formulas: Sequence[Expr]
    inputs: Sequence[Buffer | None]
    outputs: Sequence[Buffer]
    row: Shape = ()


def run_formulas(
    plan: Plan,
    shape: Shape,
    formulas: Sequence[Expr],
    inputs: Sequence[Buffer | None],
    outputs: Sequence[Buffer],
    row: Shape = (),
) -> None:
    """Set outputs[k] = formulas[k], where `load(i)` reads inputs[i], and all broadcast to `shape`.

    `row` lists the axes that reductions go along, outermost first. An output that is broadcast must
    get a value that is constant along its row, or a `summed` formula. The first output may be the
    same memory as an input.
    """
    if math.prod(shape):
        _launch(plan, _arranged(*numbered(BoundLoop(shape, formulas, inputs, outputs)), row))


def numbered(loop: BoundLoop) -> tuple[Sequence[Expr], list[Buffer]]:
    """Renumber the operands in a `Space`'s order: the inputs in use, positions, then outputs.

    Returns the formulas and the buffers, which still have the loop's own axes.
    """
    shape, formulas, inputs, outputs, _ = loop
    used = loads(formulas)
    renumbered = {old: load(number, old.dtype) for number, old in enumerate(used)}
    formulas = substitute(map(_typed, formulas, outputs), renumbered)
    buffers = [buffer.expand(shape) for old in used if (buffer := inputs[old.payload])]
    if depends_on_position(formulas):
        like = Meta(shape, dtypes.int64, outputs[0].meta.device)

        def number_of(numbering: tuple[int, Shape] | None) -> int:
            buffer = positions(like, *numbering or (0, like.strides))
            buffers.extend([buffer] * (buffer not in buffers))
            return buffers.index(buffer)

        formulas = with_positions(formulas, number_of)
    return formulas, buffers + [output.expand(shape) for output in outputs]


def _typed(formula: Expr, output: Buffer) -> Expr:
    if is_scattered(formula):
        return formula
    if not is_summed(formula):
        return formula.cast(output.dtype)
    (terms,) = formula.args
    dtype = dtypes.compute_type(dtypes.promote_types(terms.dtype, output.dtype))
    return summed(terms.cast(dtype), formula.payload)


def _arranged(formulas: Sequence[Expr], buffers: list[Buffer], row: Shape) -> Space:
    """Order the axes as the largest buffer has them in memory, and merge those that can be merged.

    The axes end up in three sets: `groups`, which the sums keep, `within`, which they add up over,
    and `inner`, which make up a row.
    """
    shape, outputs = buffers[0].shape, buffers[-len(formulas) :]
    leader = next((x for x in (*outputs, *buffers) if not x.meta.has_repeats), outputs[0])
    order = [axis for axis in memory_order(shape, leader.strides) if shape[axis] > 1]
    sums = [y for y, formula in zip(outputs, formulas) if is_summed(formula)]

    def kept_by(axis: int) -> list[bool]:
        return [bool(y.strides[axis]) for y in sums]

    inner = list(row)
    # Without a given row, take as many innermost axes as every sum either keeps or adds up alike.
    for axis in () if row else reversed(order):
        if kept_by(axis) != kept_by(order[-1]):
            break
        inner.insert(0, axis)
    groups = [axis for axis in order if axis not in inner and any(kept_by(axis))]
    within = [axis for axis in order if axis not in inner and axis not in groups]
    # Groups that are too small to keep a task busy are laid side by side, as one wider row.
    is_small = math.prod(shape[axis] for axis in within + inner) < _SMALLEST_GROUP
    if not row and is_small and all(all(kept_by(axis)) for axis in groups + inner):
        groups, inner = [], groups + inner

    sizes: list[int] = []
    strides: list[list[int]] = [[] for _ in buffers]
    for axes in (groups, within, inner):
        picked = ([x.strides[axis] for axis in axes] for x in buffers)
        merged, steps = merge_axes(tuple(shape[axis] for axis in axes), *map(tuple, picked))
        if (axes is inner or (axes is within and row and not groups)) and not merged:
            merged, steps = (1,), [(0,)] * len(buffers)
        sizes += merged
        for old, new in zip(strides, steps):
            old += new
    buffers = [x.view(sizes, each) for x, each in zip(buffers, strides)]
    return Space(formulas, buffers, len(merged), math.prod(shape[a] for a in within), bool(row))


def _launch(plan: Plan, space: Space) -> None:
    if len(space.shape) > constant("kMaxAxes"):
        assert space.is_flat
        for i in range(space.shape[0]):
            parts = [x.view(x.shape[1:], x.strides[1:], i * x.strides[0]) for x in space.buffers]
            _launch(plan, replace(space, buffers=parts, row_axes=space.row_axes - 1))
        return
    device = cuda if plan.is_cuda else cpu
    tiling = device.tiling(plan, space)

    def step(space: Space, fields: dict[str, Any]) -> Step:
        return device.step(plan, space, tiling, fields)

    launch_in_pieces(plan, space, tiling.pieces, tiling.segments, step)


def launch_in_pieces(
    plan: Plan,
    space: Space,
    pieces: int,
    segments: int,
    step: Callable[[Space, dict[str, Any]], Step],
) -> None:
    """Add the step that `step(space, LoopParams fields)` makes, and any that finish its sums."""
    first = _FirstStage(plan, space, pieces, segments)
    plan.add(step(first.space, first.space.fields(pieces, segments, first.piece_strides)))
    first_step = len(plan.steps)
    for sums in first.unfinished.values():
        partials, results, divisors = zip(*sums)
        formulas = [summed(load(i, x.dtype), n) for i, (x, n) in enumerate(zip(partials, divisors))]
        run_formulas(plan, partials[0].shape, formulas, partials, results)
    if first.unfinished:
        plan.mark_tail(first_step, (y for sums in first.unfinished.values() for _, y, _ in sums))


class _FirstStage:
    """Redirects each sum that several tasks share to a scratch buffer of partial sums.

    A second launch adds up the partial sums in a fixed order, so that results are deterministic.
    """

    def __init__(self, plan: Plan, space: Space, pieces: int, segments: int) -> None:
        self.piece_strides: dict[int, int] = {}
        # Entries are (partial sums, output, divisor). Sums of equal shapes share a launch.
        self.unfinished: dict[object, list[tuple[Buffer, Buffer, int]]] = {}
        formulas, buffers, shape = dict(space.outputs), list(space.buffers), space.shape
        first_in_row = len(shape) - space.row_axes
        grouping = [a for a in range(first_in_row) if math.prod(shape[:a]) < space.groups]
        for number, formula in space.sums:
            (terms,), output, count = formula.args, buffers[number], pieces
            kept = grouping + list(range(first_in_row, len(shape)))
            if space.is_row_output(number):
                terms, kept, count = row_sum(terms), grouping, pieces * segments
            if count == 1 and all(output.strides[axis] or shape[axis] == 1 for axis in kept):
                formulas[number] = summed(terms, formula.payload)
                continue
            part = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
            self.piece_strides[number] = size = math.prod(part)
            if size > 1:  # each piece starts aligned
                self.piece_strides[number] = size = round_up(size, 8)
            partials = plan.scratch((count, *part), terms.dtype, (size, *dense_strides(part)))
            formulas[number] = summed(terms)
            buffers[number] = partials.view(part, dense_strides(part)).expand(shape)
            result_shape = [size if step else 1 for size, step in zip(shape, output.strides)]
            result = output.view(result_shape, output.strides)
            key = partials.shape, result.shape, terms.dtype
            self.unfinished.setdefault(key, []).append((partials, result, formula.payload))
        self.space = replace(space, formulas=list(formulas.values()), buffers=buffers)
