"""Makes every write safe to do in place, by copying the old value where it is still wanted."""

from __future__ import annotations

from typing import Any

from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.ops.convert import Copy


def run(program: Program) -> None:
    last = program.last_uses()
    saved: dict[Value, Value] = {}  # old contents of a home, now kept in the arena
    kept: list[Instruction] = []

    def copy_of(value: Value) -> Value:
        copy = Instruction(Copy(value.dtype), [value.whole()])
        copy.outputs = [Ref.fresh(value.whole().meta, copy)]
        kept.append(copy)
        return copy.outputs[0].value

    def renamed(x: Any) -> Any:
        return x._replace(value=saved[x.value]) if isinstance(x, Ref) and x.value in saved else x

    for position, instruction in enumerate(program.instructions):
        before, operands = instruction.operands, list(map(renamed, instruction.operands))
        positions: dict[Value, list[int]] = {}
        for k, x in enumerate(before):
            if isinstance(x, Ref):
                positions.setdefault(x.value, []).append(k)
        for i, new in instruction.written.items():
            target, old = operands[i], before[i].value
            readers = positions[old]
            clashes = [k for k in readers if not instruction.may_share(k, i)]
            if not new.home:
                views = [k for k in readers if instruction.written.get(k) is new]
                if i != views[0]:
                    continue
                shared = views != readers and sum(k in instruction.written for k in readers) > 1
                if last[old] > position or set(clashes) - set(views) or shared or target.value.home:
                    copy = copy_of(target.value)
                    for k in views:
                        operands[k] = operands[k]._replace(value=copy)
            elif last[old] > position or any(k not in instruction.written for k in clashes):
                saved[old] = copy_of(old)
                for k in set(clashes) - instruction.written.keys():
                    operands[k] = renamed(operands[k])
        instruction.operands = operands
        kept.append(instruction)
    program.instructions, program.results = kept, list(map(renamed, program.results))
