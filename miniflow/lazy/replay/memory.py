"""Gives every temporary a place in one arena. Values that never live at once share memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.runtime.plan import BLOCK_ALIGNMENT, round_up


@dataclass(eq=False)
class Block:
    """Memory that is in use from one position to another, both included."""

    nbytes: int
    first: int
    last: int
    offset: int = 0


class Blocks(NamedTuple):
    of_values: dict[Value, Block]  # a value made in place has its predecessor's
    of_workspaces: dict[int, Block]  # by position

    def distinct(self) -> list[Block]:
        return list(dict.fromkeys([*self.of_values.values(), *self.of_workspaces.values()]))

    def used_at(self, position: int, instruction: Instruction) -> set[Block]:
        found = map(self.of_values.get, (*instruction.reads(), *instruction.defines()))
        return set(filter(None, (*found, self.of_workspaces.get(position))))


def find_blocks(program: Program, workspace_bytes: list[int], in_place: bool) -> Blocks:
    last, blocks = program.last_uses(), Blocks({}, {})

    def new_block(nbytes: int, position: int) -> Block:
        return Block(round_up(max(nbytes, 1), BLOCK_ALIGNMENT), position, position)

    for position, instruction in enumerate(program.instructions):
        heirs = {new: instruction.operands[i].value for i, new in instruction.written.items()}
        ending = {v for v in instruction.reads() if not v.home and last[v] == position}
        if in_place and (donor := _donor(instruction, ending)):
            heirs[instruction.outputs[0].value] = donor
        for value in instruction.defines():
            if not value.home:
                block = blocks.of_values.get(heirs.get(value, value))
                block = blocks.of_values[value] = block or new_block(value.nbytes, position)
                block.last = max(block.last, last.get(value, 0), position)
        if workspace_bytes[position]:
            blocks.of_workspaces[position] = new_block(workspace_bytes[position], position)
    return blocks


def place(blocks: list[Block], reuse: bool) -> int:
    """Set each block's offset, and return the arena's size.

    The largest go first, each as low as it fits among those that it shares a moment with.
    """
    blocks = sorted(blocks, key=lambda block: (-block.nbytes, block.first - block.last))
    firsts, lasts, starts, ends = np.zeros((4, len(blocks)), np.int64)
    for i, block in enumerate(blocks):
        apart = (firsts[:i] > block.last) | (lasts[:i] < block.first)
        meets = np.flatnonzero(~apart) if reuse else np.arange(i)
        meets = meets[starts[meets].argsort()]
        floors = np.maximum.accumulate(np.concatenate([[0], ends[meets]]))
        fitting = np.flatnonzero(starts[meets] - floors[:-1] >= block.nbytes)
        block.offset = int(floors[fitting[0] if fitting.size else -1])
        firsts[i], lasts[i] = block.first, block.last
        starts[i], ends[i] = block.offset, block.offset + block.nbytes
    return int(ends.max(initial=0))


def _donor(instruction: Instruction, dying: set[Value]) -> Value | None:
    """An operand's value that ends here, and that the op can overwrite with its first output."""
    output, *others = instruction.outputs or [None]
    if not output or not output.spans_value or (others and not instruction.expr.in_place_operands):
        return None
    for i, x in enumerate(instruction.operands):
        if isinstance(x, Ref) and x.value in dying and instruction.expr.may_overwrite(i):
            readers = [(k, y) for k, y in enumerate(instruction.operands) if isinstance(y, Ref)]
            in_step = all(
                x.same_as(y) and instruction.expr.may_overwrite(k)
                for k, y in readers
                if y.value is x.value
            )
            alike = x.meta.same_layout(output.meta) and x.meta.dtype is output.meta.dtype
            if in_step and alike and x.spans_value:
                return x.value
    return None
