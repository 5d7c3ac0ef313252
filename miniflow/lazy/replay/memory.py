"""Gives every temporary an offset in the arena, reusing memory wherever lifetimes allow.

A *position* is an instruction's index in the program. A *block* is memory that is in use over a
range of positions, for a value or for a plan's workspace. `find_blocks` works out those ranges, and
lets an op overwrite an operand that nothing reads later. `place` then packs the blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from miniflow.base import devices
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.runtime.plan import BLOCK_ALIGNMENT, Plan, round_up


@dataclass(eq=False)
class Block:
    """Memory that is in use from position `first` to position `last`, both included."""

    device: devices.device
    nbytes: int
    first: int
    last: int
    offset: int = 0


class Blocks(NamedTuple):
    of_values: dict[Value, Block]  # a value that is computed in place shares its operand's block
    of_workspaces: dict[int, Block]  # by position

    def distinct(self) -> list[Block]:
        return list(dict.fromkeys([*self.of_values.values(), *self.of_workspaces.values()]))

    def used_at(self, position: int, values: list[Value]) -> set[Block]:
        """The blocks of these values, and of the workspace of the instruction at `position`."""
        found = map(self.of_values.get, values)
        return set(filter(None, (*found, self.of_workspaces.get(position))))


def find_blocks(program: Program, plans: Sequence[Plan | None], in_place: bool) -> Blocks:
    last, blocks = program.last_uses(), Blocks({}, {})

    def new_block(device: devices.device, nbytes: int, position: int) -> Block:
        return Block(device, round_up(max(nbytes, 1), BLOCK_ALIGNMENT), position, position)

    for position, instruction in enumerate(program.instructions):
        heirs = {new: instruction.operands[i].value for i, new in instruction.written.items()}
        ending = {v for v in instruction.reads() if not v.home and last[v] == position}
        if in_place and (donor := _donor(instruction, ending)):
            heirs[instruction.outputs[0].value] = donor
        for value in instruction.defines():
            if not value.home:
                block = blocks.of_values.get(heirs.get(value, value))
                block = block or new_block(value.device, value.nbytes, position)
                blocks.of_values[value] = block
                block.last = max(block.last, last.get(value, 0), position)
        if (plan := plans[position]) and plan.workspace_bytes:
            blocks.of_workspaces[position] = new_block(plan.device, plan.workspace_bytes, position)
    return blocks


def place(blocks: list[Block], reuse: bool) -> int:
    """Set each block's offset, and return the arena's size.

    Picture the blocks as rectangles, with time across and bytes up, that are dropped in one by one.
    A block comes to rest on the placed blocks whose lifetimes overlap its own. The next block is
    the one that would rest lowest. A tie goes to the largest area, which is bytes times lifetime.
    """
    blocks = sorted(blocks, key=lambda block: block.nbytes * (block.first - block.last - 1))
    firsts = np.array([block.first if reuse else 0 for block in blocks])
    lasts = np.array([block.last for block in blocks])
    resting_at = np.zeros(len(blocks), np.int64)
    for _ in blocks:
        block = blocks[i := resting_at.argmin()]
        block.offset, resting_at[i] = int(resting_at[i]), np.iinfo(np.int64).max
        meets = (firsts <= lasts[i]) & (lasts >= firsts[i])
        np.maximum(resting_at, meets * (block.offset + block.nbytes), out=resting_at)
    return max((block.offset + block.nbytes for block in blocks), default=0)


def bytes_in_use(blocks: list[Block], positions: int) -> np.ndarray:
    """The total size of the live blocks at each position of the program."""
    in_use = np.zeros(positions, np.int64)
    for block in blocks:
        in_use[block.first : block.last + 1] += block.nbytes
    return in_use


def _donor(instruction: Instruction, dying: set[Value]) -> Value | None:
    """An operand's value that is last read here, and whose memory the first output can reuse."""
    output = instruction.outputs[0] if instruction.outputs else None
    if not output or not output.spans_value:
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
