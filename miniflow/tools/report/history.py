"""Works out which ops each pass removed and added, and which old ops each new op replaces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from miniflow.core.op import OpExpr
from miniflow.lazy.ir import Instruction, Ref, Value
from miniflow.lazy.pipeline import PATTERNS
from miniflow.ops.pointwise import Pointwise

PHASES = ("forward", "backward", "update")


class Origin(NamedTuple):
    number: int  # grows as the trace goes on
    module: str = ""
    place: str = ""  # file:line
    code: str = ""
    gradient_of: OpExpr | None = None


class Op:
    """An instruction as it was at one stage. Equal across stages until its results change."""

    def __init__(self, instruction: Instruction, origin: Origin) -> None:
        self.expr, self.origin, self.in_backward = instruction.expr, origin, instruction.in_backward
        self.operands = list(instruction.operands)
        self.reads, self.defines = instruction.reads(), instruction.defines()
        written = [self.operands[i]._replace(value=new) for i, new in instruction.written.items()]
        self.made: list[Ref] = [*filter(None, instruction.outputs), *written]
        self._key = instruction, *self.defines
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


class Stage(NamedTuple):
    name: str
    ops: list[Op]


class Row(NamedTuple):
    """An op before and after a pass. A removed op has no `after`, and an added op no `before`."""

    before: Op | None
    after: Op | None

    @property
    def op(self) -> Op:
        op = self.after or self.before
        assert op is not None
        return op


class Change:
    def __init__(self, name: str, before: list[Op], after: list[Op]) -> None:
        self.name, self.before, self.after = name, before, after
        self.rows = _side_by_side(before, after)
        self.removed = [row.op for row in self.rows if not row.after]
        self.added = [row.op for row in self.rows if not row.before]


class Ancestry(NamedTuple):
    parts: tuple[str, ...]  # the traced ops that an op stands for
    passes: tuple[str, ...]  # the passes that merged those ops


class History:
    def __init__(self, stages: list[Stage]) -> None:
        programs = [[], *_without_leftovers(stages)]
        self.changes = [
            Change(stage.name, before, after)
            for stage, before, after in zip(stages, programs, programs[1:])
        ]
        self.final: list[Op] = programs[-1]
        self.traced = [op for each in self.changes if each.name == "traced" for op in each.added]
        backward = (op.origin.number for op in self.traced if op.in_backward)
        self._end_of_backward = max(backward, default=None)
        self._ancestry: dict[Op, Ancestry] = {}
        for change in self.changes:
            self._follow(change)

    def phase(self, op: Op) -> str:
        is_late = self._end_of_backward is not None and op.origin.number > self._end_of_backward
        return "backward" if op.in_backward else "update" if is_late else "forward"

    def ancestry(self, op: Op) -> Ancestry:
        return self._ancestry.get(op) or Ancestry((op.expr.name,), ())

    def _follow(self, change: Change) -> None:
        """Trace each new op back to the removed ops that made its results, directly or not."""
        makers = producers(change.removed, latest=True)
        order = {op: position for position, op in enumerate(change.removed)}
        # An op that a pass rebuilt, such as a product without its bias, descends from the old op.
        known = {(old.expr, old.origin): old for old in change.removed}
        twins = {op: old for op in change.added if (old := known.get((op.expr, op.origin)))}
        helpers = producers(change.added) if change.name in PATTERNS else {}
        claimed = set(twins.values())
        for op in change.added:
            found = [twins[op]] if op in twins else []
            pending = op.defines + [value for old in found for value in old.reads]
            while pending:
                for old in makers.get(pending.pop().latest(), ()):
                    if old not in claimed:
                        claimed.add(old)
                        found.append(old)
                        pending += old.reads
            if olds := [self.ancestry(old) for old in sorted(found, key=order.__getitem__)]:
                # A rule may end with a copy of its fused op's result, into the old result's layout.
                heir = helpers.get(op.reads[0], [op])[0] if _is_plain_copy(op) else op
                passes = [name for old in olds for name in old.passes] + [change.name]
                self._ancestry[heir] = Ancestry(
                    tuple(part for old in olds for part in old.parts), tuple(dict.fromkeys(passes))
                )


def producers(ops: Iterable[Op], latest: bool = False) -> dict[Value, list[Op]]:
    """The ops that define each value. There are several if each writes its own part of it."""
    found = defaultdict(list)
    for op in ops:
        for value in op.defines:
            found[value.latest() if latest else value].append(op)
    return dict(found)


def readers(ops: Iterable[Op]) -> dict[Value, list[Op]]:
    found = defaultdict(list)
    for op in ops:
        for value in dict.fromkeys(op.reads):
            found[value].append(op)
    return dict(found)


def _is_plain_copy(op: Op) -> bool:
    if not (isinstance(op.expr, Pointwise) and len(op.operands) == len(op.reads) == 1):
        return False
    return all(y.opcode == "load" for y in op.expr.formulas(op.operands[0].meta))


def _without_leftovers(stages: list[Stage]) -> list[list[Op]]:
    """Each stage's ops, without those that a pattern made unused and `dead_code` drops later."""
    survivors = set(next(stage.ops for stage in stages if stage.name == "dead_code"))
    gone: set[Op] = set()
    programs: list[list[Op]] = []
    for stage in stages:
        ops = [op for op in stage.ops if op not in gone]
        if stage.name in PATTERNS:
            read = readers(programs[-1])
            ends = (op for op in programs[-1] if read.keys().isdisjoint(op.defines))
            wanted = {value.latest() for op in ends for value in op.defines}
            needed: set[Value] = set()
            for op in reversed(ops):
                is_kept = op in survivors or any(x.latest() in wanted for x in op.defines)
                if is_kept or not needed.isdisjoint(op.defines):
                    needed.update(op.reads)
                else:
                    gone.add(op)
        programs.append([op for op in ops if op not in gone])
    return programs


def _side_by_side(before: list[Op], after: list[Op]) -> list[Row]:
    """Align two programs like a diff. Between unchanged ops, removals come before additions."""
    positions, staying = {op: i for i, op in enumerate(before)}, set(after)
    rows: list[Row] = []
    came: list[Row] = []
    done = 0
    for op in [*after, None]:
        if op and op not in positions:
            came.append(Row(None, op))
            continue
        end = positions[op] if op else len(before)
        rows += [Row(old, None) for old in before[done:end] if old not in staying] + came
        rows += [Row(before[end], op)] if op else []
        came, done = [], max(done, end)
    return rows
