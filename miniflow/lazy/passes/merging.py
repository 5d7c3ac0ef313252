"""Decides whether two loop nests (see nest.py) can run as one loop, and builds that loop.

The nests must visit a value that they share in the same order. That is decided from strides and not
from shapes, so a view between two ops is no obstacle. If one nest walks a value as [6, 4] and the
other as [2, 12], both are split into the axes [2, 3, 4]. The merged nest must then also be fast,
and fit the limits of one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from miniflow.base.strides import Shape
from miniflow.lazy.ir import Value
from miniflow.lazy.passes.nest import Nest, Placement, Window
from miniflow.ops.loop_op import WIDEST_ROW, WIDEST_SUMMED_ROW, row_is_innermost
from miniflow.primitives.formula.expr import POSITIONAL, SLOW, walk
from miniflow.primitives.formula.rows import TURNS
from miniflow.runtime.params import constant

_MOST_SUMS = 6  # sums across rows in one kernel; each takes registers
_LONG_ROW, _ENOUGH_ROWS = 1 << 16, 128  # with fewer rows of that length, the device would idle
_CHEAP = 12  # a formula with this few nodes may be recomputed for each element of a broadcast

# An axis, or the part of it that is not matched yet: (stride, size, index of the axis in its nest,
# how far along that axis one step goes).
_Axis = tuple[int, int, int, int]


def merged(first: Nest, second: Nest, is_needed: Callable[[Value], bool]) -> Nest | None:
    """One nest that does the work of both, or None. `second` may read the outputs of `first`.

    `is_needed(value)` says whether anything outside the two nests reads the value.
    """
    placed = _lined_up(first, second)
    if first.writes or not placed:
        return None
    a, b = placed
    if a.row and b.row and a.row != b.row:
        return None
    both = Nest(a.shape, a.row or b.row, a.members + b.members)
    # A value can stay in a register only if each element is read in the iteration that computes it.
    links = [x for x in b.inputs if x.value in a.made]
    if any(x != a.made[x.value] or x in a.sums for x in links):
        return None
    # Fusing through the result of a reduction saves almost nothing, since that result is small. So
    # if other ops need it (backward needs the count of a mean), do not make it wait until the
    # second nest's further operands are computed.
    further = set(b.inputs) - set(links)
    if a.row and all(x.repeats_along for x in b.inputs if x in a.inputs or x in links):
        is_awaited = any(is_needed(x.value) for x in links)
        if is_awaited and any(x.value.producer for x in further - set(a.inputs)):
            return None
    for old, new in ((first, a), (second, b)):
        if math.prod(old.shape) < math.prod(new.shape) and not _may_repeat(
            new, both.row, is_needed
        ):
            return None
    if both.writes and (both.row or both.sums or any(map(is_needed, a.made))):
        return None
    return both if _is_quick(both, is_needed) and _fits_one_kernel(both, is_needed) else None


def _lined_up(first: Nest, second: Nest) -> tuple[Nest, Nest] | None:
    """Both nests on common axes, so that they walk their largest shared value in the same order."""
    whole = {x.value: x for x in first.inputs if not x.repeats_along}
    pairs = [(first.made[x.value], x) for x in second.inputs if x.value in first.made]
    # Two nests that read the same input also gain, if neither of them broadcasts it.
    pairs += [
        (whole[x.value], x) for x in second.inputs if x.value in whole and not x.repeats_along
    ]
    pairs = [(ours, theirs) for ours, theirs in pairs if ours.offset == theirs.offset]
    if not pairs:
        return None
    ours, theirs = max(pairs, key=lambda pair: first.elements(pair[0]))
    (a_moving, a_still), (b_moving, b_still) = _axes(first, ours), _axes(second, theirs)
    common = _matched(a_moving, b_moving)
    if a_still and b_still:
        rest = _matched(a_still, b_still)
    else:
        rest = [(size, (axis, 1), None) for _, size, axis, _ in a_still]
        rest += [(size, None, (axis, 1)) for _, size, axis, _ in b_still]
    if common is None or rest is None:
        return None
    # The larger nest keeps the order of its axes, so that its windows need not be rewritten.
    side = 2 if b_still and not a_still else 1
    axes = sorted(common + rest, key=lambda each: (each[side][0], -each[side][1]))
    shape: Shape = tuple(size for size, _, _ in axes)
    placements: list[Placement] = [[each[k] for each in axes] for k in (1, 2)]
    return first.placed(shape, placements[0]), second.placed(shape, placements[1])


def _axes(nest: Nest, window: Window) -> tuple[list[_Axis], list[_Axis]]:
    """The axes along which the window advances, and its broadcast axes, each outermost first."""
    moving, still, step = [], [], 1
    for axis in reversed(range(len(nest.shape))):
        if stride := window.strides[axis]:
            moving.append((stride, nest.shape[axis], axis, 1))
        else:
            still.append((step, nest.shape[axis], axis, 1))
            step *= nest.shape[axis]
    return sorted(moving, reverse=True), still[::-1]


def _matched(ours: list[_Axis], theirs: list[_Axis]) -> list[Any] | None:
    """Split two lists of axes into common pieces, or return None if their strides disagree.

    A piece is (size, (axis, step) in `ours`, (axis, step) in `theirs`).
    """
    pieces = []
    while ours and theirs:
        pair = ours.pop(), theirs.pop()
        size = min(axis[1] for axis in pair)
        if pair[0][0] != pair[1][0] or any(axis[1] % size for axis in pair):
            return None
        pieces.append((size, pair[0][2:], pair[1][2:]))
        for rest, (stride, whole, axis, step) in zip((ours, theirs), pair):
            if whole > size:
                rest.append((stride * size, whole // size, axis, step * size))
    return None if ours or theirs else pieces


def _may_repeat(small: Nest, row: Shape, is_needed: Callable[[Value], bool]) -> bool:
    """Whether a small nest may be recomputed along the extra axes of the nest that it joins."""
    nodes = list(small.nodes())
    if small.row or small.sums or small.writes or any(x.opcode in POSITIONAL for x in nodes):
        return False
    if all(y.repeats_along == set(row) for y in small.made.values()):
        return True  # it is computed only once for each row
    is_cheap = len(nodes) <= _CHEAP and not any(node.opcode in SLOW for node in nodes)
    return is_cheap and not any(map(is_needed, small.made))


def _is_quick(nest: Nest, is_needed: Callable[[Value], bool]) -> bool:
    """Whether the merged nest's rows and sums have a shape that the kernels run efficiently."""
    width = math.prod(nest.shape[axis] for axis in nest.row)
    if nest.sums:
        patterns = [y.repeats_along - set(nest.row) for y in nest.sums]
        shared = math.prod(nest.shape[axis] for axis in set.intersection(*patterns))
        least = 32 if any(each != patterns[0] for each in patterns) else 8 if nest.row else 1
        if shared < least:  # the partial sums would take too much memory beside their terms
            return False
    if not nest.row:
        return True
    if width > _LONG_ROW and math.prod(nest.shape) < _ENOUGH_ROWS * width:
        return False
    touched = [*nest.inputs, *(y for y in nest.made.values() if is_needed(y.value))]
    whole = (x.strides for x in touched if not x.repeats_along)
    is_narrow = width <= (WIDEST_SUMMED_ROW if nest.sums else WIDEST_ROW)
    return is_narrow and all(row_is_innermost(nest.shape, each, nest.row) for each in whole)


def _fits_one_kernel(nest: Nest, is_needed: Callable[[Value], bool]) -> bool:
    nodes = list(nest.nodes())
    if len({node.payload for node in nodes if node.opcode == "require"}) > 1:
        return False
    # Rotary pairs up the elements of a row. One GPU thread must hold both elements of a pair, which
    # a kernel can arrange for only one way of pairing.
    turns = {node.opcode for node in nodes if node.opcode in TURNS}
    if turns and (len(turns) > 1 or len(nest.row) > 1):
        return False
    if (nest.row or nest.sums) and len(nest.shape) >= constant("kMaxAxes"):
        return False
    if len(nest.sums) > _MOST_SUMS:
        return False
    # The CPU's interpreter may need a second instruction per node, to broadcast it along the row.
    most_nodes, most_operands = constant("kMaxInstructions") // 2, constant("kMaxOperands")
    outputs = sum(map(is_needed, nest.made)) + nest.writes
    others = sum(x.opcode in POSITIONAL for x in nodes) + outputs
    numbers = sum(type(x) is not Window and x is not None for m in nest.members for x in m.operands)
    if len(nodes) + outputs <= most_nodes and len(nest.inputs) + numbers + others <= most_operands:
        return True
    # That estimate counted a value once for each member that uses it. Count exactly instead.
    formulas, operands, _ = nest.composed(is_needed)
    return len(walk(formulas)) + outputs <= most_nodes and len(operands) + others <= most_operands
