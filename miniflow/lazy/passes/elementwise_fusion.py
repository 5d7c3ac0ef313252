"""Fuses elementwise ops, norms, softmaxes and sums, to keep intermediate results out of memory.

    before:  t = x + r; n = rms_norm(t); y = copy(n, float16)  # three kernels
    after:   y = add+rms_norm+copy(x, r)                       # one kernel

A *formula* gives an output element as an expression of input elements, so two ops fuse by
substituting one formula into the other. An *anchor* is an op whose formulas work along rows: a
norm, a softmax, a loss, rotary or a reduction. Elementwise ops fuse with anchors and with each
other.

The pass visits the instructions in order. Each op that has formulas tries to join the kernels that
compute its operands, and the kernels that read the same operands. merging.py decides whether two
loops can become one, and this file decides whether the order of the program allows it.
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

# When two kernels join, the earlier one moves down to the later one, and its *followers* (the
# kernels that depend on it) move below both. These limits keep the move from extending the
# lifetimes of operands by much, and keep the pass's time linear.
_FARTHEST = 64  # instructions
_MOST_FOLLOWERS = 16


@dataclass(eq=False)
class _Kernel:
    """The instructions that have been fused so far into one kernel."""

    instructions: list[Instruction]
    nests: list[Nest]  # the ways to run them as one loop; empty for an op without formulas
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
        """Start a kernel for the instruction, and join it with neighbours until none will join."""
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
        """The nearby kernels that compute this kernel's inputs, or that recently read them."""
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
        # A forward kernel joins a backward kernel only at a loss, where every kernel that moves has
        # formulas. Elsewhere the join would keep the forward's operands alive until backward.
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
        """The kernels seen so far that depend on `start`, or None if they prevent the join.

        They prevent it if there are too many, or if `goal` depends on `start` through one of them.
        That follower could run neither before nor after the joined kernel.
        """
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
        """Whether the value must reach memory, because it is used outside these instructions."""
        return value in self.roots or not inside.issuperset(self.users.get(value, ()))

    def finish(self) -> list[Instruction]:
        """One instruction for each kernel, in the old order as far as their dependencies allow."""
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
                copy.value.successor = source.value  # the copy would have exactly the same bytes
                return None
        return instruction
