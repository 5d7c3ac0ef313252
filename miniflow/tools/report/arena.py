"""Finds, for each block of the arena, the op that fills the block and the block's purpose."""

from __future__ import annotations

from typing import NamedTuple

from miniflow.lazy.replay.executor import Schedule
from miniflow.lazy.replay.memory import Block
from miniflow.tools.report.history import History, Op


class Use(NamedTuple):
    op: Op  # the first op that writes to the block; later ops may overwrite it in place
    kind: str  # that op's phase, or "saved" if the block is kept for backward, or "workspace"


def block_uses(history: History, schedule: Schedule) -> dict[Block, Use]:
    ops, blocks = history.final, schedule.blocks
    in_backward = {blocks.of_values.get(x) for op in ops if op.in_backward for x in op.reads}
    uses = {}
    for block in blocks.of_values.values():
        phase = history.phase(op := ops[block.first])
        uses[block] = Use(op, "saved" if phase == "forward" and block in in_backward else phase)
    return uses | {block: Use(ops[i], "workspace") for i, block in blocks.of_workspaces.items()}
