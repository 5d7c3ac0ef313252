"""Keeps a 16-bit copy of each float32 weight, so that no step has to cast it.

The optimizer's kernel writes the copy along with the weight. If anything else changes the weight,
its version shows that, and the executor makes the copy again before the next replay.
"""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy
from miniflow.runtime.backend import backend_of

Write = tuple[Instruction, int]


def run(program: Program) -> None:
    writes: dict[int, list[Write]] = {}
    for instruction in program.instructions:
        for position, value in instruction.written.items():
            writes.setdefault(id(value.home), []).append((instruction, position))
    users = program.users()
    shadowed: set[Value] = set()
    shadows: dict[Value, Value] = {}  # those that hold one weight alone

    def replace(value: Value, casts: list[Instruction]) -> None:
        """`value` holds the results of `casts`, end to end."""
        masters = [cast.operands[0].value for cast in casts]
        if len(set(masters) - shadowed) == len(masters):
            updates = [writes.get(id(master.home), []) for master in masters]
            if shadow := _new_shadow(program, masters, value.dtype, updates):
                value.successor = shadow
                shadowed.update(masters)
                shadows.update({masters[0]: shadow} if len(masters) == 1 else {})

    # The weights of products that have become one lie side by side in one copy.
    for cat in program.instructions:
        joins_casts = cat.expr is Cat(0) and all(_is_whole_cast(x, users) for x in cat.operands)
        if joins_casts and cat.outputs[0].meta.is_contiguous:
            replace(cat.outputs[0].value, [x.value.producer for x in cat.operands])
    for instruction in filter(_casts_a_weight, program.instructions):
        master, cast = instruction.operands[0].value, instruction.outputs[0].value
        if (shadow := shadows.get(master)) and shadow.dtype is cast.dtype:
            cast.successor = shadow
        else:
            replace(cast, [instruction])


def _is_whole_cast(part: Ref, users: dict[Value, list[Instruction]]) -> bool:
    cast = part.value.producer
    is_plain = part.is_whole and part.meta.is_contiguous and part.value.nbytes % ALIGNMENT == 0
    return bool(cast and is_plain and _casts_a_weight(cast) and len(users[part.value]) == 1)


def _casts_a_weight(instruction: Instruction) -> bool:
    if not isinstance(instruction.expr, Copy) or instruction.expr.dtype not in dtypes.HALF_FLOATS:
        return False
    (x,), (y,) = instruction.operands, instruction.outputs
    is_state = not (x.value.producer or x.value.is_literal or isinstance(x.value.home, Cell))
    # On the host, NumPy can change a weight without its version showing it.
    is_weight = is_state and x.meta.dtype is dtypes.float32 and x.meta.device.type == "cuda"
    return is_weight and x.is_whole and x.meta.same_layout(y.meta)


def _new_shadow(
    program: Program, masters: list[Value], dtype: dtypes.dtype, updates: list[list[Write]]
) -> Value | None:
    """None unless the weights stay as they are, or one op updates them all and can write it."""
    updaters = {each[0][0] if each else None for each in updates}
    for (update, position), *others in filter(None, updates):
        slot = update.expr.shadow_operand(position)
        if others or slot is None or not update.operands[position].is_whole or len(updaters) > 1:
            return None
    home = backend_of(masters[0].device).allocate(sum(master.nbytes for master in masters) // 2)
    shadow = Value(home.nbytes, dtype, masters[0].device, home=home)
    updated, offset = Value(home.nbytes, dtype, shadow.device, updaters.pop(), home), 0
    for master, writes in zip(masters, updates):
        program.shadows.append(
            (master.whole(), Ref(shadow, master.whole().meta.dense(dtype), offset))
        )
        for update, position in writes:
            slot = update.expr.shadow_operand(position)
            assert slot is not None
            update.operands[slot] = Ref(shadow, update.operands[position].meta.dense(dtype), offset)
            update.written[slot] = updated
        offset += master.nbytes // 2
    return shadow
