"""Sorts a final program's ops into fused ops, elementwise ops that were not fused, and the rest."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from miniflow.tools.report.history import Op, readers
from miniflow.tools.report.recording import Recording
from miniflow.tools.report.wording import has_formulas, is_elementwise


class Group(NamedTuple):
    """Ops that share one row of the page's table."""

    ops: list[Op]
    phase: str
    note: str

    @property
    def written_bytes(self) -> int:
        return sum(y.meta.numel * y.meta.dtype.itemsize for op in self.ops for y in op.made)


class Fusion(NamedTuple):
    fused: list[Group]  # the note names the passes that fused the ops, or their other origin
    apart: list[Group]  # elementwise ops; the note says why they were not fused with their readers
    others: list[Group]


def sort_ops(recording: Recording) -> Fusion:
    history = recording.history
    users = readers(history.final)
    fused, apart, others = (defaultdict[tuple[object, ...], list[Op]](list) for _ in range(3))
    for op in history.final:
        phase, (parts, passes) = history.phase(op), history.ancestry(op)
        forward = op.origin.gradient_of
        if len(parts) > 1:
            fused[phase, ", ".join(passes), op.expr.name, parts].append(op)
        elif forward and forward.is_fused and op.expr.name.endswith("_grad"):
            fused[phase, f"the gradient of {forward.name}", op.expr.name].append(op)
        elif op.expr.is_fused:
            fused[phase, "called as a fused op", op.expr.name].append(op)
        elif is_elementwise(op.expr):
            its_readers = [reader for value in op.defines for reader in users.get(value, ())]
            apart[phase, _why_apart(op, its_readers, recording), op.expr.name].append(op)
        else:
            others[phase, "", op.expr.name].append(op)
    return Fusion(
        *(
            [Group(ops, str(key[0]), str(key[1])) for key, ops in groups.items()]
            for groups in (fused, apart, others)
        )
    )


def _why_apart(op: Op, its_readers: list[Op], recording: Recording) -> str:
    """Guess why an op was not fused, by the rules of merging.py and elementwise_fusion.py."""
    if "elementwise_fusion" in recording.disabled:
        return "elementwise_fusion is off"
    if not its_readers:
        is_state = any(value.home for value in op.defines)
        return "it only updates a tensor" if is_state else "no op reads its result"
    reader = min(its_readers, key=recording.history.final.index)
    name = reader.expr.name
    if not has_formulas(reader.expr):
        return f"its first reader, {name}, has no formula"
    if reader.in_backward != op.in_backward:
        return f"its first reader, {name}, is in another phase"
    if op.expr.writes:
        return "it writes in place"
    if reader.made[0].meta.numel > op.made[0].meta.numel:
        return f"its first reader, {name}, would compute it again for many elements"
    return f"a layout, a write, the order of the ops or the size of a kernel keeps it from {name}"
