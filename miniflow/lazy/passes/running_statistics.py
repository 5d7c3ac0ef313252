"""Updates the running statistics of all the batch norms together, in place of a launch for each."""

from __future__ import annotations

from miniflow.lazy.ir import Boundary, Instruction, Program, Value
from miniflow.ops.fused.batch_norm import TrackStatistics


def run(program: Program) -> None:
    groups: list[list[Instruction]] = [[]]
    updated: set[Value] = set()  # by the last group, which cannot wait beyond a reader of these
    for instruction in program.instructions:
        if isinstance(instruction.expr, Boundary) or not updated.isdisjoint(instruction.reads()):
            groups.append([])
            updated.clear()
        if isinstance(instruction.expr, TrackStatistics):
            groups[-1].append(instruction)
            updated.update(instruction.defines())
    merged = {group[-1]: _merge(group) for group in groups if group}
    program.instructions = [
        merged.get(instruction, instruction)
        for instruction in program.instructions
        if instruction in merged or not isinstance(instruction.expr, TrackStatistics)
    ]


def _merge(group: list[Instruction]) -> Instruction:
    merged = Instruction(TrackStatistics(len(group)), [])
    for instruction in group:
        merged.written |= {
            len(merged.operands) + i: value for i, value in instruction.written.items()
        }
        merged.operands += instruction.operands
    for value in merged.defines():
        value.producer = merged
    return merged
