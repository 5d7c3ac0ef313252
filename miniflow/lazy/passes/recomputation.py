"""Carries out activation checkpointing: backward recomputes values instead of keeping them.

    before:  h = f(x); y = g(h); ...; dh = g_grad(dy, h)
    after:   h = f(x); y = g(h); ...; h2 = f(x); dh = g_grad(dy, h2)

A *region* is the instructions that one call of `checkpoint` ran, here f and g. A value is *dropped*
if the forward reads it only inside its region. Its memory is then free until backward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from miniflow.lazy.ir import Instruction, Program, Ref, Value


def run(program: Program) -> None:
    users, roots = program.users(), program.roots()

    def is_dropped(value: Value) -> bool:
        source = value.producer
        if not source or source.region is None or source.in_backward or source.written:
            return False
        leaves = any(u.region is not source.region and not u.in_backward for u in users[value])
        return not leaves and value not in roots

    make_again(program, is_dropped)


def make_again(program: Program, is_dropped: Callable[[Value], bool]) -> None:
    """Make backward recompute each dropped value of the forward, just before its first use."""
    again: dict[Value, Value] = {}
    kept: list[Instruction] = []

    def renamed(x: Any) -> Any:
        is_renamed = isinstance(x, Ref) and x.value in again and is_dropped(x.value)
        return x._replace(value=again[x.value]) if is_renamed else x

    def recompute(wanted: Value) -> None:
        pending = [wanted]
        while pending:
            source = pending[-1].producer
            assert source is not None
            if missing := [x for x in source.reads() if x not in again and is_dropped(x)]:
                pending += missing
            elif pending.pop() not in again:
                outputs = [ref and Ref.fresh(ref.meta) for ref in source.outputs]
                copy = source.like(source.expr, map(renamed, source.operands), outputs)
                copy.region, copy.in_backward = None, True
                again.update(zip(source.defines(), copy.defines()))
                kept.append(copy)

    for instruction in program.instructions:
        if instruction.in_backward:
            for value in filter(is_dropped, instruction.reads()):
                recompute(value)
            instruction.operands = list(map(renamed, instruction.operands))
        kept.append(instruction)
    program.instructions = kept
