"""Draws one phase of a program before and after a pass, as two pictures with the same layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.core.live import Live
from miniflow.lazy.ir import Ref, Value
from miniflow.lazy.printing import attrs_of
from miniflow.tools.report.folding import Fold, Item, find_folds, shown_as
from miniflow.tools.report.history import Op, Row
from miniflow.tools.report.layout import Layout, lay_out
from miniflow.tools.report.wording import kind_of, short_meta

_LETTERS = 30  # the most characters in one line of a box
_BOLD_LETTER, _SMALL_LETTER, _LINE = 7.3, 6.1, 13  # sizes in pixels, which match page.css


class Box(NamedTuple):
    op: Op | None  # None for an argument
    lines: list[str]
    kind: str
    mark: str  # "removed", "added" or ""
    copies: int


class Picture(NamedTuple):
    layout: Layout
    boxes: dict[int, Box]
    arrows: dict[tuple[int, int], bool]  # False for an arrow from a fold's turn to a later turn
    titles: list[str]  # one for each frame of the layout; empty if the frame has no box here


def draw(rows: Sequence[Row], arguments: Sequence[Value]) -> tuple[Picture, Picture]:
    """Draw both pictures. An op's box has its row's number, and arguments from -2 down."""
    sides = [row.before for row in rows], [row.after for row in rows]
    sources = [_sources(ops, arguments) for ops in sides]
    modules = [row.op.origin.module.split(".") for row in rows]
    seams = [_shared_depth(a, b) for a, b in zip([[], *modules], modules)]
    looks = [(_look(row.op), not row.before, not row.after) for row in rows]
    wires = [before + after for before, after in zip(*sources)]
    folds = find_folds(list(map(Item, looks, wires, seams)))
    places = [shown_as(position, folds) for position in range(len(rows))]

    boxes: list[dict[int, Box]] = [{}, {}]
    arrows: list[dict[tuple[int, int], bool]] = [{}, {}]
    for side, ops in enumerate(sides):
        for position, op in enumerate(ops):
            head, turns = places[position]
            if op and head == position:
                mark = "" if all(rows[position]) else ("removed", "added")[side]
                boxes[side][head] = _box(op, mark, turns)
            for source in sources[side][position]:
                if source < -1:
                    boxes[side][source] = Box(None, [f"argument {-2 - source}"], "argument", "", 1)
                if source != -1:
                    tail, earlier = places[source] if source >= 0 else (source, {})
                    within = all(turns.get(fold, turn) == turn for fold, turn in earlier.items())
                    arrows[side][tail, head] = within or arrows[side].get((tail, head), False)

    titles = [_title(fold, modules) for fold in folds]
    frames = [range(fold.start, fold.start + fold.period) for fold in folds]
    layout = lay_out(
        {number: _size(box) for number, box in sorted((boxes[0] | boxes[1]).items())},
        {(tail, head): tail < head for tail, head in arrows[0] | arrows[1]},
        [(frame, round(len(title) * _BOLD_LETTER)) for frame, title in zip(frames, titles)],
    )
    before, after = (
        Picture(layout, own, lines, [t * any(i in own for i in f) for t, f in zip(titles, frames)])
        for own, lines in zip(boxes, arrows)
    )
    return before, after


def _sources(ops: Sequence[Op | None], arguments: Sequence[Value]) -> list[list[int]]:
    """For each op, the boxes that produce its operands. -1 means a source outside the picture."""
    makers = {value: [-2 - number] for number, value in enumerate(arguments)}
    found = []
    for position, op in enumerate(ops):
        found.append([box for value in op.reads for box in makers.get(value, [-1])] if op else [])
        for value in op.defines if op else ():
            makers.setdefault(value, []).append(position)
    return found


def _look(op: Op) -> Any:
    def look(x: Any) -> Any:
        return x.meta if isinstance(x, Ref) else Live if isinstance(x, Live) else repr(x)

    return op.expr.name, *attrs_of(op.expr), *map(look, op.operands), *map(look, op.made)


def _box(op: Op, mark: str, turns: dict[Fold, int]) -> Box:
    more = f" +{len(op.made) - 1}" * (len(op.made) > 1)
    made = short_meta(op.made[0].meta) + more if op.made else ""
    lines = [_start_of(op.expr.name), _start_of(made), _end_of(op.origin.module)]
    copies = math.prod(fold.turns for fold in turns)
    return Box(op, list(filter(None, lines)), kind_of(op.expr), mark, copies)


def _size(box: Box) -> tuple[int, int]:
    name, *rest = box.lines
    width = max([len(name) * _BOLD_LETTER, *(len(line) * _SMALL_LETTER for line in rest)])
    return round(width) + 18, _LINE * len(box.lines) + 10


def _shared_depth(a: list[str], b: list[str]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _title(fold: Fold, modules: list[list[str]]) -> str:
    """A fold's title: its number of turns, and the modules of its first and last turns."""
    last = fold.end - fold.period
    pairs = zip(modules[fold.start : fold.start + fold.period], modules[last : fold.end])
    ends = [
        (".".join(a[: depth + 1]), ".".join(b[depth : depth + 1]))
        for a, b in pairs
        if (depth := _shared_depth(a, b)) < min(len(a), len(b))
    ]
    span = " … ".join(max(ends, key=ends.count)) if ends else ""
    return f"\N{MULTIPLICATION SIGN} {fold.turns}  {_end_of(span)}".strip()


def _start_of(text: str) -> str:
    return text if len(text) <= _LETTERS else text[: _LETTERS - 1] + "…"


def _end_of(text: str) -> str:
    return _start_of(text[::-1])[::-1]
