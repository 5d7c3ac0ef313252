"""Computes at compile time the values that never change, such as masks and position numbers.

    before:  mask = tril(ones(n, n)); y = x * mask
    after:   y = x * MASK  # a literal: a tensor that is computed once and kept

A value is constant if it depends on no argument, no state and no live number.
"""

from __future__ import annotations

from miniflow.base import devices
from miniflow.lazy.capture.constants import Evaluator, may_be_constant
from miniflow.lazy.ir import Program, Value
from miniflow.ops.convert import Transfer

# In bytes. A larger constant costs as much to read as to compute, and would hold memory for good.
_LARGEST = 1 << 20


def run(program: Program) -> None:
    evaluator = Evaluator()
    constants: set[Value] = set()
    for instruction in program.instructions:
        instruction.refresh()
        known = all(value.is_literal or value in constants for value in instruction.reads())
        if not (known and may_be_constant(instruction)):
            continue
        constants.update(instruction.defines())
        # An upload to the GPU would split the CUDA graph in two, so it is folded at any size.
        uploads = (
            isinstance(instruction.expr, Transfer) and instruction.expr.device is not devices.CPU
        )
        for value in instruction.defines():
            if uploads or value.nbytes <= _LARGEST:
                home = evaluator.storage_of(value)
                value.successor = Value(value.nbytes, value.dtype, value.device, None, home, True)
