"""Indexing the ops that a GPU can run beside the others: those whose results are not wanted soon.

In training these are the gradients of weights and biases, which only the optimizer reads. On a
second stream they fill the gaps that the chain of input gradients leaves.
"""

from __future__ import annotations

import numpy as np

from miniflow.lazy.ir import Boundary, Program
from miniflow.lazy.replay.memory import Blocks

_LEEWAY = 8  # ops. Until then the op's operands cannot be freed.


def choose_side_ops(program: Program, blocks: Blocks) -> dict[int, int]:
    """For each such op's position, that of the op which waits for it. Its blocks are kept so long.

    An op stays on the main stream if keeping them would raise the peak of memory.
    """
    in_use = np.zeros(len(program.instructions) + 1, np.int64)
    for block in blocks.distinct():
        in_use[block.first : block.last + 1] += block.nbytes
    peak, joins = in_use.max(), {}
    for position in _unhurried(program, blocks):
        join, held = position + _LEEWAY, blocks.used_at(position, program.instructions[position])
        extra = np.zeros(_LEEWAY + 1, np.int64)
        for block in held:
            extra[block.last + 1 - position :] += block.nbytes
        if (in_use[position : join + 1] + extra).max() <= peak:
            in_use[position : join + 1] += extra
            joins[position] = join
            for block in held:
                block.last = max(block.last, join)
    return joins


def _unhurried(program: Program, blocks: Blocks) -> list[int]:
    """The backward ops whose results nothing reads soon, and whose operands nothing overwrites."""
    count = len(program.instructions)
    next_read: dict[object, int] = {}
    next_write: dict[object, int] = {}
    pause, found = count, []
    for position in reversed(range(count)):
        instruction = program.instructions[position]
        if isinstance(instruction.expr, Boundary):
            pause = position
        read, made = (
            [blocks.of_values.get(value) or id(value.home) for value in values]
            for values in (instruction.reads(), instruction.defines())
        )
        needed_at = min(
            [pause]
            + [next_read.get(memory, count) for memory in made]
            + [next_write.get(memory, count) for memory in read]
        )
        if instruction.in_backward and not instruction.written and needed_at > position + _LEEWAY:
            found.append(position)
        next_read.update(dict.fromkeys(read, position))
        next_write.update(dict.fromkeys(made, position))
    return found
