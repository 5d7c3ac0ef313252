"""Updates the running statistics of all batch norms together, instead of with one launch each.

    before:  track(layer1); ...; track(layer2); ...; track(layer3)
    after:   ...; ...; track(layer1, layer2, layer3)

Each update is tiny, and usually nothing reads its result in the same step, so it can wait.
"""

from __future__ import annotations

from miniflow.lazy.ir import Boundary, Instruction, Program, Value
from miniflow.ops.fused.batch_norm import TrackStatistics


def run(program: Program) -> None:
    groups: list[list[Instruction]] = [[]]
    # The values that the last group writes. An instruction that reads one of them ends the group.
    updated: set[Value] = set()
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
