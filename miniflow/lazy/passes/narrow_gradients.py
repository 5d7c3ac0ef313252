"""Under autocast, makes products write the gradients of activations in 16 bits, as PyTorch does.

    before:  dx = matmul(dy, w, dtype=float32)
    after:   t = matmul(dy, w); dx = copy(t, float32)

In eager mode the product writes float32, which saves a cast. In a graph the cast is free, because
it fuses into the kernel that reads the gradient, so only half the bytes go through memory. The
gradients of weights stay in float32.
"""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.lazy.passes.nest import loops_of
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy
from miniflow.ops.matmul import Matmul


def run(program: Program) -> None:
    users, roots = program.users(), program.roots()
    kept: list[Instruction] = []
    for instruction in program.instructions:
        kept.append(instruction)
        if instruction.in_backward and instruction.expr is Matmul(dtypes.float32):
            (dy, weight, *added), (wide,) = instruction.operands, instruction.outputs
            is_activation = _is_weight(weight.value) and not _is_weight(dy.value)
            fuses = wide.value not in roots and all(map(loops_of, users[wide.value]))
            if is_activation and fuses and not any(added):
                narrow = Ref.fresh(wide.meta.new(dtype=dy.meta.dtype))
                kept[-1] = instruction.like(Matmul(), instruction.operands, [narrow])
                kept.append(instruction.like(Copy(dtypes.float32), [narrow], [wide]))
    program.instructions = kept


def _is_weight(value: Value) -> bool:
    """Whether the value is state from outside the graph, or a cast or concatenation of state."""
    if value.producer is None:
        return not (value.is_literal or isinstance(value.home, Cell))
    return value.producer.is_a(Copy, Cat) and all(map(_is_weight, value.producer.reads()))
