"""Removes the instructions whose results nothing needs.

    before:  a = exp(x); b = sin(x); return b
    after:   b = sin(x); return b

It walks backwards from the program's results and final state. It also runs after every other pass,
so that no pass has to remove the instructions that it has made unnecessary.
"""

from __future__ import annotations

from miniflow.lazy.ir import Program


def run(program: Program) -> None:
    needed, kept = program.roots(), []
    for instruction in reversed(program.instructions):
        if instruction.looks_outside or not needed.isdisjoint(instruction.defines()):
            needed.update(instruction.reads())
            kept.append(instruction)
    program.instructions = kept[::-1]
