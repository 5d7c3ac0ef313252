"""Keeps a 16-bit copy of each float32 weight on a GPU, so that no step has to cast the weight.

    before:  h = copy(w, float16); y = linear(x, h); ...; adam(w, dw)
    after:   y = linear(x, shadow); ...; adam(w, dw, shadow)

The float32 weight is the *master*, and its lasting copy is the *shadow*. The optimizer's kernel
writes the shadow along with the master. If anything else changes the master, its version counter
shows that, and the executor casts it again before the next replay.
"""

from __future__ import annotations

import weakref

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy
from miniflow.runtime.backend import backend_of
from miniflow.runtime.storage import BorrowedStorage, Storage

Write = tuple[Instruction, int]


class _SharedStorage(BorrowedStorage):
    """A BorrowedStorage that supports weak references."""


_in_use: weakref.WeakValueDictionary[object, _SharedStorage] = weakref.WeakValueDictionary()


def run(program: Program) -> None:
    writes: dict[int, list[Write]] = {}
    for instruction in program.instructions:
        for position, value in instruction.written.items():
            writes.setdefault(id(value.home), []).append((instruction, position))
    users = program.users()
    shadowed: set[Value] = set()
    shadows: dict[Value, Value] = {}  # by master, for the shadows that hold a single weight

    def replace(value: Value, casts: list[Instruction]) -> None:
        """Replace `value`, which holds the results of `casts` end to end, by a shadow."""
        masters = [cast.operands[0].value for cast in casts]
        if len(set(masters) - shadowed) == len(masters):
            updates = [writes.get(id(master.home), []) for master in masters]
            if shadow := _new_shadow(program, masters, value.dtype, updates):
                value.successor = shadow
                shadowed.update(masters)
                shadows.update({masters[0]: shadow} if len(masters) == 1 else {})

    # The weights that patterns/shared_products.py concatenates get one shadow, side by side.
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
    # The CPU is left out, because there NumPy can change a weight without changing its version.
    is_weight = is_state and x.meta.dtype is dtypes.float32 and x.meta.device.type == "cuda"
    return is_weight and x.is_whole and x.meta.same_layout(y.meta)


def _memory_for(masters: list[Value], dtype: dtypes.dtype) -> Storage:
    """The shadow's memory, which all the programs that use these weights share."""
    key = (dtype, *(id(master.home) for master in masters))
    if (shared := _in_use.get(key)) is None:
        memory = backend_of(masters[0].device).allocate(sum(x.nbytes for x in masters) // 2)
        owner = memory, [master.home for master in masters]
        shared = _in_use[key] = _SharedStorage(memory.address, memory.nbytes, owner)
    return shared


def _new_shadow(
    program: Program, masters: list[Value], dtype: dtypes.dtype, updates: list[list[Write]]
) -> Value | None:
    """Make one shadow for these masters, and have the op that updates them write it too.

    Returns None unless the masters are never written, or one op updates them all and accepts
    shadows.
    """
    updaters = {each[0][0] if each else None for each in updates}
    for (update, position), *others in filter(None, updates):
        slot = update.expr.shadow_operand(position)
        if others or slot is None or not update.operands[position].is_whole or len(updaters) > 1:
            return None
    home = _memory_for(masters, dtype)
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
