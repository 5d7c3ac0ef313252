"""Merges chains of elementwise ops into one formula, so that the middle never reaches memory.

An op merges into the first op that reads it. Whatever later ops still need stays an output.
Each link keeps its rounding, so the results are those of eager mode.
"""

from __future__ import annotations

from typing import Any

from miniflow.base.meta import Meta
from miniflow.lazy.ir import Instruction, Program, Ref, Value, meta_of, operand_key
from miniflow.lazy.passes.windows import seen_like
from miniflow.ops.inplace import Update
from miniflow.ops.pointwise import Pointwise, TypedFormulas
from miniflow.primitives.formula.expr import (
    Expr,
    depends_on_position,
    load,
    loads,
    substitute,
    walk,
)
from miniflow.runtime.params import constant

Formulas = tuple[Expr, ...]


class Chain(TypedFormulas):
    """Merged formulas. Their operands alone may no longer tell the shape."""

    meta: Meta

    def layout(self, formulas: Formulas, *metas: Meta) -> Meta:
        return self.meta


def run(program: Program) -> None:
    roots = program.roots()
    unread = {value: len(users) for value, users in program.users().items()}  # by ops yet to come
    kept: dict[Instruction, None] = {}
    stuck: set[Instruction | None] = set()  # an op that stays where it is has read their results
    overwritten: set[Value] = set()
    for instruction in program.instructions:
        for value in set(instruction.reads()):
            unread[value] -= 1
        instruction.refresh()
        if isinstance(instruction.expr, Pointwise | Update):
            for source in dict.fromkeys(value.producer for value in instruction.reads()):
                movable = source in kept and source not in stuck
                if source and movable and overwritten.isdisjoint(source.reads()):
                    needed = {v for v in source.defines() if v in roots or unread.get(v)}
                    if merged := _merge(source, instruction, needed):
                        del kept[source]
                        instruction = merged
        stuck.update(value.producer for value in instruction.reads())
        overwritten.update(instruction.operands[i].value for i in instruction.written)
        if original := _plain_copy_of(instruction):
            instruction.outputs[0].value.successor = original
        else:
            kept[instruction] = None
    program.instructions = list(kept)


def _parts(instruction: Instruction) -> tuple[Formulas, list[Any]]:
    """The formulas, and the operands that their loads stand for."""
    op: Any = instruction.expr
    if not instruction.written:
        return op.formulas(*map(meta_of, instruction.operands)), instruction.operands
    target, *operands = instruction.operands
    (formula,) = op.source.formulas(*map(meta_of, operands))
    return (formula.cast(target.meta.dtype),), operands


def _merge(source: Instruction, reader: Instruction, needed: set[Value]) -> Instruction | None:
    together = source.region is reader.region and source.in_backward == reader.in_backward
    if not (isinstance(source.expr, Pointwise) and together) or (reader.written and needed):
        return None
    (inner, inner_operands), (outer, outer_operands) = _parts(source), _parts(reader)
    made = {ref.value: ref for ref in source.outputs}
    target = reader.operands[0] if reader.written else reader.outputs[0]
    links = {i: x for i, x in enumerate(outer_operands) if isinstance(x, Ref) and x.value in made}
    if target.value in made or not target.meta.numel:
        return None

    # One view must serve every link, and visit each element of the source once.
    view = next(iter(links.values()))
    output = made[view.value]
    if view.meta.shape != target.meta.shape or not all(
        x.is_whole and x.meta.same_layout(view.meta) and made[x.value].meta.same_layout(output.meta)
        for x in links.values()
    ):
        return None
    reshaped = view.meta.is_contiguous and output.meta.is_contiguous
    if depends_on_position(inner) and not (reshaped or view.meta.same_layout(output.meta)):
        return None
    moved = [seen_like(view, output, x) if isinstance(x, Ref) else x for x in inner_operands]
    extra = [seen_like(view, output, ref) for value, ref in made.items() if value in needed]
    if any(x is None for x in moved + extra):
        return None

    shifted = {x: load(len(outer_operands) + x.payload, x.dtype) for x in loads(inner)}
    inner_of = dict(zip(made, substitute(inner, shifted)))
    inlined = {load(i, x.meta.dtype): inner_of[x.value] for i, x in links.items()}
    formulas = substitute(outer, inlined) + tuple(inner_of[v] for v in made if v in needed)
    formulas, operands = _without_repeats(formulas, [*outer_operands, *moved])
    if not _fits_one_kernel(formulas, operands):
        return None
    chain = Chain(f"{source.expr.name}+{reader.expr.name}", formulas, target.meta.new())
    if reader.written:
        return reader.like(Update(chain.name, chain), [target, *operands], [])
    return reader.like(chain, operands, reader.outputs + extra)


def _without_repeats(formulas: Formulas, operands: list[Any]) -> tuple[Formulas, list[Any]]:
    """Keep each operand that is still loaded, once."""
    unique = {operand_key(x): x for x in (operands[old.payload] for old in loads(formulas))}
    position = {key: i for i, key in enumerate(unique)}
    renumbered = {
        old: load(position[operand_key(operands[old.payload])], old.dtype)
        for old in loads(formulas)
    }
    return substitute(formulas, renumbered), list(unique.values())


def _fits_one_kernel(formulas: Formulas, operands: list[Any]) -> bool:
    nodes = walk(formulas)
    return (
        len(operands) + len(formulas) <= constant("kMaxOperands")
        and len(nodes) + len(formulas) <= constant("kMaxInstructions")
        and len({node.payload for node in nodes if node.opcode == "require"}) <= 1
    )


def _plain_copy_of(instruction: Instruction) -> Value | None:
    """The temporary whose very bytes the instruction copies, if that is all it does."""
    if not isinstance(instruction.expr, Pointwise) or len(instruction.outputs) != 1:
        return None
    (formula,), operands = _parts(instruction)
    x = operands[formula.payload] if formula.opcode == "load" else None
    if isinstance(x, Ref) and x.is_whole and not x.value.home:
        return x.value if x.meta.same_layout(instruction.outputs[0].meta) else None
    return None
