"""Computes once what the program computes twice."""

from __future__ import annotations

from miniflow.lazy.ir import Boundary, Instruction, Program, meta_of, operand_key


def run(program: Program) -> None:
    # A value that is overwritten later would only have to be copied again.
    overwritten = program.overwritten()
    first: dict[object, Instruction] = {}
    kept = []
    for instruction in program.instructions:
        instruction.refresh()
        original = instruction
        is_pure = not instruction.written and not isinstance(instruction.expr, Boundary)
        is_pure = is_pure and not instruction.expr.is_collective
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
