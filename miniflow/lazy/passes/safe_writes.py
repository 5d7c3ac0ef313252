"""Makes every write safe to run in place, by first copying an old value that is still needed.

    before:  x2 = add_(x1, 1); y = x1 * 2
    after:   old = copy(x1); x2 = add_(x1, 1); y = old * 2

In the program a write defines a new value, and the earlier passes may leave a reader of the old
value after it. In a replay both values have the same memory. If that memory is a home, such as a
weight's storage, the write stays there and later readers get the copy, as above. If it is a
temporary, the write goes to the copy instead. This pass runs last, and cannot be turned off.
"""

from __future__ import annotations

from typing import Any

from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.ops.convert import Copy


def run(program: Program) -> None:
    last = program.last_uses()
    saved: dict[Value, Value] = {}  # for the old contents of a home, their copy in the arena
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
