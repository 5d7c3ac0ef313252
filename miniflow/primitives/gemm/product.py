"""Describes a matrix product, and lines up the formulas around it with its rows and columns.

A prologue computes the left operand, and an epilogue reads the result. Each arrives as a loop over
axes of its own, and sees the matrix through windows: views that cover every row and one range of
the columns. A gated activation, for example, reads two windows. `lined_up` checks on the strides
that a loop's buffers are such windows, and restates the loop in the matrix's rows and columns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.strides import Shape, dense_strides, memory_order, merge_axes
from miniflow.primitives.formula.expr import Expr, load, loads, substitute
from miniflow.primitives.formula.loop import BoundLoop, numbered
from miniflow.primitives.formula.rows import is_scattered
from miniflow.primitives.formula.space import Space
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant

_MOST_WINDOWS = 2


class Product(NamedTuple):
    """c = a @ b * scale + bias + addend, where scale and bias are rows."""

    c: Buffer
    a: Buffer
    b: Buffer
    bias: Buffer | None = None
    addend: Buffer | None = None
    scale: Buffer | None = None  # only with b in int8

    def flat(self) -> Product | None:
        """The same product on 2-d views, or None unless one right-hand matrix serves all rows."""
        c, a, b, _, addend, _ = self
        (k, n), m = b.shape[-2:], math.prod(c.shape[:-1])
        if not m * n * k or b.meta.numel != k * n:
            return None
        flat_c, flat_a, flat_b = c.reshape((m, n)), a.reshape((m, k)), b.reshape((k, n))
        term = addend and addend.reshape((m, n))
        if not (flat_c and flat_a and flat_b) or (addend and (not term or is_window(addend, c))):
            return None
        return self._replace(c=flat_c, a=flat_a, b=flat_b, addend=term)


class Formulas(NamedTuple):
    """The formulas that a product's kernel is to compute before and after the product."""

    prologue: BoundLoop | None = None  # one of its outputs is the left operand, a
    epilogues: Sequence[BoundLoop] = ()  # no two of them read the same columns of c
    stores_left: bool = False  # whether a must also be stored in memory
    stores_result: bool = True  # whether c must be stored in memory
    has_constant_right: bool = False  # nothing in the graph writes b


class Part(NamedTuple):
    """A loop that goes over every row of a matrix, and over one or two windows of its columns.

    A window is divided into stretches. A stretch is what a reduction goes along, such as a head,
    and without a reduction it is as long as the strides allow. The space's axes are those of the
    rows, then those that count a window's stretches, and last the columns of one stretch.
    """

    space: Space
    first_columns: Shape
    stretches: int
    windows: dict[int, int]  # maps each operand that is a window to its index in `first_columns`

    @property
    def width(self) -> int:
        return self.stretches * self.space.width


class _Axes(NamedTuple):
    """A loop's axes, outermost first, split into a matrix's rows and columns."""

    rows: list[int]
    columns: list[int]
    first_columns: dict[int, int]  # where each window starts, by its number among the buffers


def is_window(x: Buffer | None, matrix: Buffer) -> bool:
    return bool(x and x.slot == matrix.slot and 0 <= x.offset - matrix.offset < matrix.meta.nbytes)


def _axes(shape: Shape, buffers: Sequence[Buffer | None], matrix: Buffer) -> _Axes | None:
    """Split a loop's axes into the matrix's rows and columns.

    Returns None unless all windows walk the matrix in step, through every row and one range of
    columns.
    """
    windows = {i: x.expand(shape) for i, x in enumerate(buffers) if x and is_window(x, matrix)}
    (m, n), itemsize = matrix.shape, matrix.dtype.itemsize
    if not windows or matrix.strides[1] != 1:
        return None
    first, pitch = next(iter(windows.values())), matrix.strides[0] if m > 1 else n
    order = [axis for axis in memory_order(shape, first.strides) if shape[axis] > 1]
    rows = [axis for axis in order if first.strides[axis] >= pitch]
    columns = order[len(rows) :]
    heights, widths = (tuple(shape[axis] for axis in axes) for axes in (rows, columns))
    wanted = [pitch * step for step in dense_strides(heights)] + list(dense_strides(widths))
    starts = {i: (x.offset - matrix.offset) // itemsize for i, x in windows.items()}
    fits = (
        all([x.strides[axis] for axis in order] == wanted for x in windows.values())
        and all(x.dtype is matrix.dtype for x in windows.values())
        and math.prod(heights) == m
        and max(starts.values()) + math.prod(widths) <= n
        and len(set(starts.values())) <= _MOST_WINDOWS
    )
    return _Axes(rows, columns, starts) if fits and columns else None


def lined_up(loop: BoundLoop, matrix: Buffer) -> Part | None:
    """Restate a loop in the rows and columns of `matrix`, or return None if it does not fit.

    The windows on the matrix may be among the loop's inputs or among its outputs.
    """
    formulas, buffers = numbered(loop)
    inputs = len(buffers) - len(formulas)
    axes = _axes(loop.shape, buffers[:inputs], matrix) or _axes(loop.shape, buffers, matrix)
    row = [axis for axis in loop.row if loop.shape[axis] > 1]
    if not axes or (loop.row and axes.columns[-len(row) :] != row):
        return None

    def merged(picked: list[int]) -> tuple[Shape, list[Shape]]:
        strides = (tuple(x.strides[axis] for axis in picked) for x in buffers)
        return merge_axes(tuple(loop.shape[axis] for axis in picked), *strides)

    last = len(axes.columns) - len(row) if row else 0  # the first axis of a stretch
    while not row and len(merged(axes.columns[last:])[0]) > 1:
        last += 1
    inner, inner_strides = merged(axes.columns[last:])
    outer, outer_strides = merged(axes.rows + axes.columns[:last])
    if not outer:
        outer, outer_strides = (1,), [(0,)] * len(buffers)
    if len(inner) > 1 or len(outer) >= constant("kMaxAxes"):
        return None
    views = [x.view(outer + inner, a + b) for x, a, b in zip(buffers, outer_strides, inner_strides)]
    space = Space(formulas, views, 1, math.prod(outer), bool(row))
    if any(is_scattered(y) and y.args[1] not in space.per_row for y in formulas):
        return None
    firsts = tuple(sorted(set(axes.first_columns.values())))
    windows = {i: firsts.index(first) for i, first in axes.first_columns.items()}
    return Part(space, firsts, space.rows // matrix.shape[0], windows)


def parts_of(
    product: Product, formulas: Formulas, raw_dtype: dtypes.dtype, adds_bias: bool
) -> list[Part] | None:
    """The lined-up epilogues, and plain stores for the columns that no epilogue reads.

    The kernel hands its sums to the parts as `raw_dtype`. The parts apply the scale and the addend,
    and also the bias unless the kernel `adds_bias` itself.
    """
    c, parts = product.c, []
    terms = product._replace(bias=None) if adds_bias else product

    def add(loop: BoundLoop, stores: bool) -> bool:
        whole = _completed(loop, terms, raw_dtype, stores)
        part = whole and lined_up(whole, c)
        parts.extend([part] if part else [])
        return bool(part)

    if not all(add(loop, formulas.stores_result) for loop in formulas.epilogues):
        return None
    taken = sorted((first, first + part.width) for part in parts for first in part.first_columns)
    end = 0
    for first, next_end in [*taken, (c.shape[1], 0)]:
        if first < end:
            return None
        if first > end and formulas.stores_result:
            rest = c.narrow(1, end, first - end)
            if not add(BoundLoop(rest.shape, [load(0, c.dtype)], [rest], [rest]), False):
                return None
        end = next_end
    return parts


def _completed(
    loop: BoundLoop, terms: Product, raw_dtype: dtypes.dtype, stores: bool
) -> BoundLoop | None:
    """Rewrite each load of c as the kernel's raw sum, times the scale, plus bias and addend.

    With `stores`, the loop also writes those values to c.
    """
    c, inputs, outputs = terms.c, list(loop.inputs), list(loop.outputs)
    used = {x.payload: x for x in loads(loop.formulas)}
    axes = _axes(loop.shape, [x if i in used else None for i, x in enumerate(inputs)], c)
    if not axes:
        return None

    def window(matrix: Buffer, first_column: int) -> Buffer:
        matrix, strides = matrix.expand(c.shape), [0] * len(loop.shape)
        for group, step in zip(axes[:2], matrix.strides):
            for axis in reversed(group):
                strides[axis], step = step, step * loop.shape[axis]
        return matrix.view(loop.shape, strides, first_column * matrix.strides[1])

    def element(matrix: Buffer, first_column: int) -> Expr:
        inputs.append(window(matrix, first_column))
        return load(len(inputs) - 1, matrix.dtype)

    values: dict[int, Expr] = {}
    for i, first in axes.first_columns.items():
        if first not in values:
            value = load(i, raw_dtype)
            value = value * element(terms.scale, first) if terms.scale else value
            for term in filter(None, (terms.bias, terms.addend)):
                value = value + element(term, first)
            values[first] = value.cast(c.dtype)
    meanings = {used[i]: values[first] for i, first in axes.first_columns.items()}
    formulas = list(substitute(loop.formulas, meanings))
    if stores:
        formulas += values.values()
        outputs += [window(c, first) for first in values]
    return BoundLoop(loop.shape, formulas, inputs, outputs, loop.row)


def lone_part(parts: list[Part] | None, product: Product) -> Part | None:
    """The only part, if a tiled kernel can run it: elementwise on all of c, perhaps with sums."""
    if not parts or len(parts) > 1:
        return None
    (part,) = parts
    space = part.space
    sums = [space.buffers[number].strides for number, _ in space.sums]
    fits = (
        part.stretches == 1
        and part.width * len(part.first_columns) == product.c.shape[1]
        and len(space.buffers) <= constant("kMaxOperands")
        and not (space.is_coupled or any(map(is_scattered, space.formulas)))
        and all(strides[-1] and not any(strides[:-1]) for strides in sums)
        and all(space.moves_along_row(number) for number, _ in space.outputs)
    )
    return part if fits else None
