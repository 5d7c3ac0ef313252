"""Removes an instruction that repeats an earlier one, and reuses the earlier result.

    before:  a = exp(x); b = exp(x); y = a + b
    after:   a = exp(x); y = a + a

Two instructions are the same if their op, attrs, operands and output layouts are all equal.
"""

from __future__ import annotations

from miniflow.lazy.ir import Instruction, Program, meta_of, operand_key


def run(program: Program) -> None:
    # Sharing a value that is overwritten later gains nothing, since it would then need a copy.
    overwritten = program.overwritten()
    first: dict[object, Instruction] = {}
    kept = []
    for instruction in program.instructions:
        instruction.refresh()
        original = instruction
        is_pure = not (instruction.written or instruction.looks_outside)
        if is_pure and overwritten.isdisjoint(instruction.defines()):
            operands, layouts = (
                map(operand_key, instruction.operands),
                map(meta_of, instruction.outputs),
            )
            key = (instruction.expr, instruction.region, *operands, *layouts)
            original = first.setdefault(key, instruction)
        if original is instruction:
            kept.append(instruction)
        else:
            for again, earlier in zip(instruction.defines(), original.defines()):
                again.successor = earlier
    program.instructions = kept
