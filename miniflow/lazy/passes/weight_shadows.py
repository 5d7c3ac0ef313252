"""Keeps a 16-bit copy of each float32 weight, so that no step has to cast it.

The optimizer's kernel writes the copy along with the weight. If anything else changes the weight,
its version shows that, and the executor makes the copy again before the next replay.
"""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.ops.convert import Copy
from miniflow.runtime.backend import backend_of

Write = tuple[Instruction, int]


def run(program: Program) -> None:
    writes: dict[int, list[Write]] = {}
    for instruction in program.instructions:
        for position, value in instruction.written.items():
            writes.setdefault(id(value.home), []).append((instruction, position))
    shadows: dict[Value, Value | None] = {}
    for instruction in filter(_casts_a_weight, program.instructions):
        master, cast = instruction.operands[0].value, instruction.outputs[0].value
        if master not in shadows:
            updates = writes.get(id(master.home), [])
            shadows[master] = _new_shadow(program, master, cast.dtype, updates)
        if (shadow := shadows[master]) and shadow.dtype is cast.dtype:
            cast.successor = shadow


def _casts_a_weight(instruction: Instruction) -> bool:
    if not isinstance(instruction.expr, Copy) or instruction.expr.dtype not in dtypes.HALF_FLOATS:
        return False
    (x,), (y,) = instruction.operands, instruction.outputs
    is_state = not (x.value.producer or x.value.is_literal or isinstance(x.value.home, Cell))
    # On the host, NumPy can change a weight without its version showing it.
    is_weight = is_state and x.meta.dtype is dtypes.float32 and x.meta.device.type == "cuda"
    return is_weight and x.is_whole and x.meta.same_layout(y.meta)


def _new_shadow(
    program: Program, master: Value, dtype: dtypes.dtype, updates: list[Write]
) -> Value | None:
    slot = None
    if updates:
        (update, position), *others = updates
        slot = update.expr.shadow_operand(position)
        if others or slot is None or not update.operands[position].is_whole:
            return None
    home = backend_of(master.device).allocate(master.nbytes // 2)
    shadow = Value(home.nbytes, dtype, master.device, home=home)
    program.shadows.append((master.whole(), shadow.whole()))
    if slot is not None:
        update.operands[slot] = Ref(shadow, update.operands[position].meta.dense(dtype))
        update.written[slot] = Value(home.nbytes, dtype, master.device, update, home)
    return shadow
