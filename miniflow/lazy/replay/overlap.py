"""Picks the work that a GPU can run on a second stream, because its results are not needed soon.

In training, this *side work* is the gradients of weights and biases, which only the optimizer
reads. On a second stream it fills the gaps that the chain of input gradients leaves. The *leeway*
of side work is the number of instructions after which the main stream waits for it. Its memory
cannot be reused until then.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from miniflow.lazy.ir import Boundary, Program, Value
from miniflow.lazy.replay.memory import Block, Blocks, bytes_in_use
from miniflow.runtime.plan import Plan

LEEWAY = 8  # the longest leeway of work that holds much memory
_LEAST_LEEWAY = 3
_SMALL = 1 << 20  # so few bytes are not worth saving


class SideWork(NamedTuple):
    """A whole op, or only its plan's last steps (the tail), such as the second stage of a sum."""

    first_step: int
    blocks: set[Block]
    leeway: int  # the op this many positions later waits for the work


def choose_side_work(
    program: Program, plans: Sequence[Plan | None], blocks: Blocks
) -> dict[int, SideWork]:
    """The side work by position. Also extends its blocks' lives until the main stream waits.

    Each wait stalls the main stream, so work with little memory is awaited as late as possible.
    Work stays on the main stream if keeping its blocks would raise peak memory by over a little.
    """
    in_use = bytes_in_use(blocks.distinct(), len(program.instructions) + 1)
    limit, chosen = in_use.max() + min(_SMALL, in_use.max() // 16), {}
    for position, work in _deferrable_work(program, plans, blocks).items():
        is_small = sum(block.nbytes for block in work.blocks) <= _SMALL
        for leeway in [work.leeway] * is_small + [min(work.leeway, LEEWAY)]:
            join, extra = position + leeway, np.zeros(leeway + 1, np.int64)
            for block in work.blocks:
                extra[block.last + 1 - position :] += block.nbytes
            if (in_use[position : join + 1] + extra).max() <= limit:
                in_use[position : join + 1] += extra
                chosen[position] = work._replace(leeway=leeway)
                for block in work.blocks:
                    block.last = max(block.last, join)
                break
    return chosen


def _deferrable_work(
    program: Program, plans: Sequence[Plan | None], blocks: Blocks
) -> dict[int, SideWork]:
    """The work in backward whose results are not read soon, nor its operands overwritten soon."""
    count = len(program.instructions)
    next_read: dict[object, int] = {}
    next_write: dict[object, int] = {}
    found: dict[int, SideWork] = {}
    pause = count

    def memories(values: Iterable[Value]) -> list[object]:
        return [blocks.of_values.get(value) or id(value.home) for value in values]

    def needed_at(read: Iterable[Value], made: Iterable[Value]) -> int:
        reads = (next_read.get(memory, count) for memory in memories(made))
        writes = (next_write.get(memory, count) for memory in memories(read))
        return min([pause, *reads, *writes])

    for position in reversed(range(count)):
        instruction, plan = program.instructions[position], plans[position]
        if isinstance(instruction.expr, Boundary):
            pause = position
        read, made = instruction.reads(), instruction.defines()
        choices = [(0, read, made)]
        if plan and (tail := plan.tail):
            choices.append(
                (tail.first_step, [], [instruction.outputs[k].value for k in tail.outputs])
            )
        for first_step, its_read, its_made in choices if instruction.in_backward else ():
            leeway = needed_at(its_read, its_made) - position
            if not instruction.written and leeway >= _LEAST_LEEWAY:
                used = blocks.used_at(position, [*its_read, *its_made])
                found.setdefault(position, SideWork(first_step, used, leeway))
        next_read.update(dict.fromkeys(memories(read), position))
        next_write.update(dict.fromkeys(memories(made), position))
    return found
