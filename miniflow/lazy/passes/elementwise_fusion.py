"""Fuses formulas with one another and into anchors, so that what lies between never reaches memory.

An anchor is an op with a loop along rows: a norm, a softmax, a loss, rotary or a reduction. Each op
that has formulas tries to join the kernels that make its operands, and those that read the same.
merging.py says whether two loops can be one; this file, whether the order of the program allows it.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from miniflow.lazy.ir import Boundary, Instruction, Program, Value
from miniflow.lazy.passes.copies import copied_window
from miniflow.lazy.passes.merging import merged
from miniflow.lazy.passes.nest import Nest, nests_of

# The earlier of two kernels moves down to the later, and all that depends on it moves further.
# These limits keep that from stretching the lives of its operands, and keep the pass linear.
_FARTHEST = 64  # instructions
_MOST_FOLLOWERS = 16


@dataclass(eq=False)
class _Kernel:
    instructions: list[Instruction]
    nests: list[Nest]  # the ways to run them as a loop; none for an op such as a product
    position: int


def run(program: Program) -> None:
    fuser = _Fuser(program)
    for position, instruction in enumerate(program.instructions):
        fuser.add(instruction, position)
    program.instructions = fuser.finish()


class _Fuser:
    def __init__(self, program: Program) -> None:
        self.users, self.roots = program.users(), program.roots()
        self.kernel_of: dict[Instruction | None, _Kernel] = {}
        self.last_readers: defaultdict[Value, deque[Instruction]] = defaultdict(
            lambda: deque(maxlen=3)
        )
        self.overwritten: set[Value] = set()
        self.last_pause = -1

    def add(self, instruction: Instruction, position: int) -> None:
        kernel = self.kernel_of[instruction] = _Kernel(
            [instruction], nests_of(instruction), position
        )
        refused: set[_Kernel] = set()
        while other := next((k for k in self._neighbours(kernel) if k not in refused), None):
            if both := self._joined(other, kernel):
                kernel, refused = both, set()
                self.kernel_of.update(dict.fromkeys(both.instructions, both))
            else:
                refused.add(other)
        for value in instruction.reads() if kernel.nests else ():
            self.last_readers[value].append(instruction)
        self.overwritten.update(instruction.operands[i].value for i in instruction.written)
        if isinstance(instruction.expr, Boundary):
            self.last_pause = position

    def _neighbours(self, kernel: _Kernel) -> Iterator[_Kernel]:
        values = [x.value for x in kernel.nests[0].inputs] if kernel.nests else []
        readers = (reader for value in values for reader in reversed(self.last_readers[value]))
        too_early = max(self.last_pause, kernel.position - _FARTHEST)
        for instruction in itertools.chain((value.producer for value in values), readers):
            other = self.kernel_of.get(instruction)
            if other and other is not kernel and other.nests and other.position > too_early:
                yield other

    def _joined(self, other: _Kernel, kernel: _Kernel) -> _Kernel | None:
        first, second = other, kernel
        followers = self._followers(first, second)
        if (behind := self._followers(second, first)) is None or followers is None:
            return None
        if first in behind:
            first, second, followers = second, first, behind
        moved = [other, *(each for each in followers if each is not second)]
        if not all(map(self._may_move, moved)):
            return None
        # Backward joins forward only at a loss. Elsewhere it would keep forward's operands alive.
        is_one_phase = other.instructions[-1].in_backward == kernel.instructions[-1].in_backward
        if not (is_one_phase or all(each.nests for each in moved)):
            return None
        instructions = first.instructions + second.instructions
        inside = set(instructions)
        for a, b in itertools.product(first.nests, second.nests):
            if nest := merged(a, b, lambda value: self._is_needed(value, inside)):
                return _Kernel(instructions, [nest], kernel.position)
        return None

    def _readers(self, kernel: _Kernel) -> Iterator[_Kernel]:
        for value in (value for each in kernel.instructions for value in each.defines()):
            for user in self.users.get(value, ()):
                if (reader := self.kernel_of.get(user)) and reader is not kernel:
                    yield reader

    def _followers(self, start: _Kernel, goal: _Kernel) -> set[_Kernel] | None:
        """The kernels so far that depend on `start`. None if they are many, or if `goal` depends on
        it through one of them, since that one could then run neither before nor after both."""
        found, pending = set(), [start]
        while pending:
            kernel = pending.pop()
            for reader in self._readers(kernel):
                if reader is goal and kernel is not start:
                    return None
                if reader not in found and reader is not goal:
                    pending.append(reader)
                found.add(reader)
            if len(found) > _MOST_FOLLOWERS:
                return None
        return found

    def _may_move(self, kernel: _Kernel) -> bool:
        return all(
            not each.expr.is_collective and self.overwritten.isdisjoint(each.reads())
            for each in kernel.instructions
        )

    def _is_needed(self, value: Value, inside: set[Instruction]) -> bool:
        return value in self.roots or not inside.issuperset(self.users.get(value, ()))

    def finish(self) -> list[Instruction]:
        """The kernels in their old order, except that each waits for those that it reads."""
        kernels = list(dict.fromkeys(self.kernel_of.values()))
        readers = {kernel: set(self._readers(kernel)) for kernel in kernels}
        waiting = Counter(reader for each in readers.values() for reader in each)
        ready = sorted((kernel.position, kernel) for kernel in kernels if not waiting[kernel])
        instructions = []
        while ready:
            _, kernel = heapq.heappop(ready)
            if instruction := self._instruction(kernel):
                instructions.append(instruction)
            for reader in readers[kernel]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, (reader.position, reader))
        return instructions

    def _instruction(self, kernel: _Kernel) -> Instruction | None:
        instruction: Instruction | None = kernel.instructions[0]
        if len(inside := set(kernel.instructions)) > 1:
            instruction = kernel.nests[0].instruction(lambda value: self._is_needed(value, inside))
        if instruction and (source := copied_window(instruction)):
            (copy,) = instruction.outputs
            if source.is_whole and not source.value.home and source.meta.same_layout(copy.meta):
                copy.value.successor = source.value  # it would only copy a temporary's very bytes
                return None
        return instruction
