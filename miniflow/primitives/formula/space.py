"""The iteration space of a kernel of formulas, in the form that both devices take."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.primitives.formula.expr import POSITIONAL, Expr, walk
from miniflow.primitives.formula.rows import REDUCTIONS, TURNS, is_scattered, is_summed
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.faults import fault

_NO_SLOT = -2


def positions(like: Meta, first: int, strides: Sequence[int]) -> Buffer:
    """A stand-in buffer whose element offsets are the positions that `index` and `uniform` use.

    It can be viewed like any buffer, but has no memory and is never read.
    """
    meta = Meta(like.shape, dtypes.int64, like.device, strides)
    return Buffer(_NO_SLOT, first * 8, meta)


def is_positions(buffer: Buffer) -> bool:
    return buffer.slot == _NO_SLOT


def first_position(buffer: Buffer) -> int:
    return buffer.offset // 8


@dataclass
class Space:
    """Formulas and their buffers, seen as `rows` rows of `width` elements.

    The last `row_axes` axes make up a row. The axes before them are those that every sum adds up
    over, and their rows form a group. Any axes before those tell the groups apart.
    """

    formulas: Sequence[Expr]
    buffers: list[Buffer]  # the inputs, the positions and then the outputs, all in one shape
    row_axes: int
    group_rows: int  # the rows that a sum adds up; without sums, all of them
    is_coupled: bool  # the formulas look along the row, so one task must take all of it

    @property
    def shape(self) -> Shape:
        return self.buffers[0].shape

    @property
    def width(self) -> int:
        return math.prod(self.shape[-self.row_axes :])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[: -self.row_axes])

    @property
    def groups(self) -> int:
        return self.rows // self.group_rows

    @property
    def outputs(self) -> list[tuple[int, Expr]]:
        """Each output's number among the buffers, with its formula."""
        return list(enumerate(self.formulas, len(self.buffers) - len(self.formulas)))

    @property
    def sums(self) -> list[tuple[int, Expr]]:
        return [(number, formula) for number, formula in self.outputs if is_summed(formula)]

    @property
    def is_flat(self) -> bool:
        """Whether this is plain elementwise work, in which the whole space counts as one row."""
        return not (self.is_coupled or self.sums)

    @functools.cached_property
    def nodes(self) -> list[Expr]:
        return walk(self.formulas)

    def moves_along_row(self, operand: int) -> bool:
        return any(self.buffers[operand].strides[-self.row_axes :])

    def is_row_output(self, operand: int) -> bool:
        """Whether an output has just one element for each row."""
        return self.width > 1 and not self.moves_along_row(operand)

    @functools.cached_property
    def per_row(self) -> set[Expr]:
        """The values that are constant along a row, and so are computed once for each row."""
        found: set[Expr] = set()
        for node in self.nodes:
            if node.opcode == "load":
                is_level = not self.moves_along_row(node.payload)
            else:
                varies = node.opcode in (*POSITIONAL, *TURNS, "add_at_column")
                is_level = node.opcode in REDUCTIONS or (not varies and found.issuperset(node.args))
            if is_level:
                found.add(node)
        return found

    @property
    def loaded_arrays(self) -> list[Expr]:
        """The loads that vary along a row."""
        return [x for x in self.nodes if x.opcode == "load" and x not in self.per_row]

    def fields(self, pieces: int, segments: int, piece_strides: dict[int, int]) -> dict[str, Any]:
        """The fields of the struct `LoopParams` in csrc/common/loop.h."""
        messages = {node.payload for node in self.nodes if node.opcode == "require"}
        places = {number: y.payload for number, y in self.outputs if is_scattered(y)}
        messages |= {(each.message, IndexError) for each in places.values()}
        assert len(messages) <= 1, "a formula may have one requirement"
        piece_strides = piece_strides | {number: each.stride for number, each in places.items()}
        divisors = {number: formula.payload for number, formula in self.sums}
        space = {
            "rows": self.rows,
            "width": self.width,
            "group_rows": self.group_rows,
            "pieces": pieces,
            "segments": segments,
            "row_axes": self.row_axes,
            "axes": len(self.shape),
            "sizes": self.shape[::-1],
            "fault": fault(*messages.pop()) if messages else None,
        }
        operands = [
            {
                "data": first_position(buffer) if is_positions(buffer) else buffer,
                "strides": buffer.strides[::-1],
                "piece_stride": piece_strides.get(number),
                "divisor": divisors.get(number),
                "places": places[number].size if number in places else None,
            }
            for number, buffer in enumerate(self.buffers)
        ]
        return {"space": space, "operands": operands}
