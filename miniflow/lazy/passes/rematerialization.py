"""Makes backward recompute a cheap value inside the kernel that reads it, instead of keeping it.

    before:  h = x + bias; y = gelu(h); ...; dh = gelu_grad(dy, h)
    after:   h = x + bias; y = gelu(h); ...; dh = gelu_grad(dy, x + bias)

Unlike recomputation.py, this needs no `checkpoint` from the user. A value is *dropped* only if
keeping its *sources* (here x and bias) takes about as much memory and traffic or less, compared
with keeping the value itself. Elementwise fusion then merges the repeated ops into their reader.
"""

from __future__ import annotations

import math

from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Boundary, Instruction, Program, Ref, Value
from miniflow.lazy.passes.nest import loops_of
from miniflow.lazy.passes.recomputation import make_again
from miniflow.lazy.passes.windows import bytes_shown
from miniflow.ops.loop_op import Loop
from miniflow.primitives.formula.expr import walk

_LONGEST_CHAIN = 8  # ops
_SLACK = 1.125  # the sources may be this much larger, to allow for small operands such as a bias


def run(program: Program) -> None:
    backward = [i for i, instruction in enumerate(program.instructions) if instruction.in_backward]
    if backward:
        make_again(program, _Chooser(program, backward[-1]).sources.__contains__)


class _Chooser:
    def __init__(self, program: Program, end: int) -> None:
        self.users, self.roots = program.users(), program.roots()
        instructions = program.instructions[:end]
        self.overwritten = Program(instructions).overwritten()
        self.pauses = any(isinstance(each.expr, Boundary) for each in instructions)
        # An op's depth is the number of ops without formulas, such as products, on the longest path
        # to it. A reader that is deeper than a value's producer cannot share its kernel.
        self.depths: dict[Instruction | None, int] = {None: 0}
        for each in program.instructions:
            before = max((self.depths.get(x.producer, 0) for x in each.reads()), default=0)
            self.depths[each] = before + (not loops_of(each))
        # For each dropped value: the kept windows that it is computed from, and the number of ops.
        self.sources: dict[Value, tuple[set[Ref], int]] = {}
        for each in instructions:
            if not each.in_backward and (loops := loops_of(each)):
                self._consider(each, loops[0].shape)

    def _consider(self, instruction: Instruction, shape: tuple[int, ...]) -> None:
        known = [
            self.sources.get(x.value, ({x}, 0)) for x in instruction.operands if type(x) is Ref
        ]
        sources = {x for windows, _ in known for x in windows}
        length = 1 + sum(count for _, count in known)
        if length > _LONGEST_CHAIN or not all(self._lasts(x.value) for x in sources):
            return
        memory = sum(x.nbytes for x in {x.value for x in sources} if not self._is_kept(x))
        traffic = sum(
            bytes_shown(x) * (1 if self._is_kept(x.value) else self._trips(x.value))
            for x in sources
        )
        for y in instruction.outputs:
            if y and y.meta.shape == shape and self._may_drop(y.value):
                allowed = y.value.nbytes * _SLACK
                if memory <= allowed and traffic <= allowed * self._trips(y.value):
                    self.sources[y.value] = sources, length

    def _lasts(self, value: Value) -> bool:
        """Whether the value is sure to be unchanged when backward runs."""
        is_state = value.home and not value.is_literal and not isinstance(value.home, Cell)
        may_change = self.pauses and is_state and not self._is_read_by_backward(value)
        return not may_change and value not in self.overwritten

    def _is_read_by_backward(self, value: Value) -> bool:
        return any(reader.in_backward for reader in self.users[value])

    def _is_kept(self, value: Value) -> bool:
        return bool(value.home) or value in self.roots or self._is_read_by_backward(value)

    def _trips(self, value: Value) -> int:
        """How many extra times the value crosses the memory bus if it is kept for backward.

        It is read once, and it is written once unless the forward has to write it anyway.
        """
        source = value.producer
        depth = self.depths.get(source, 0)
        leaves_its_kernel = any(
            self.depths[r] > depth for r in self.users[value] if not r.in_backward
        )
        return 1 if not source or not loops_of(source) or leaves_its_kernel else 2

    def _may_drop(self, value: Value) -> bool:
        """Whether each reader in backward can fuse the value's formula into its own kernel."""
        for reader in self.users[value]:
            loops = loops_of(reader)
            if loops and math.prod(loops[0].shape) * value.dtype.itemsize > value.nbytes:
                return False  # a broadcast value is cheap to keep and costly to recompute
            if reader.in_backward and (not loops or _tests_equality(loops[0])):
                return False
        return value not in self.roots


def _tests_equality(loop: Loop) -> bool:
    """Whether the loop compares floats for equality. A recomputed value may round differently."""
    return any(x.opcode in ("eq", "ne") and x.dtype.is_floating_point for x in walk(loop.given))
