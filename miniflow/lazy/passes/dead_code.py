"""Drops the instructions whose results nothing needs."""

from __future__ import annotations

from miniflow.lazy.ir import Boundary, Program


def run(program: Program) -> None:
    needed, kept = program.roots(), []
    for instruction in reversed(program.instructions):
        stays = isinstance(instruction.expr, Boundary) or instruction.expr.is_collective
        if stays or not needed.isdisjoint(instruction.defines()):
            needed.update(instruction.reads())
            kept.append(instruction)
    program.instructions = kept[::-1]
