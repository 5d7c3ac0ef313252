"""Cards: the details that the page shows when an op is clicked."""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.core.live import Live
from miniflow.lazy.ir import Ref
from miniflow.lazy.printing import attrs_of
from miniflow.lazy.replay.executor import Schedule
from miniflow.tools.report.history import Op, producers, readers
from miniflow.tools.report.kernels import Generated, formula_of
from miniflow.tools.report.recording import Recording

Entry = tuple[str, str]  # a layout or a number, and where it comes from or goes


class Card(NamedTuple):
    name: str
    attrs: str
    module: str
    place: str
    code: str
    gradient_of: str
    parts: tuple[str, ...]
    operands: tuple[Entry, ...]
    results: tuple[Entry, ...]
    formula: str
    steps: tuple[str, ...]  # `steps` and `kernels` are empty unless the op is in the final program
    kernels: tuple[int, ...]


class Cards:
    """Gives each distinct card a number, so that the page stores it only once."""

    def __init__(self, recording: Recording, schedule: Schedule, kernels: list[Generated]) -> None:
        self.numbers: dict[Card, int] = {}
        self._recording = recording
        self._plans = dict(zip(recording.history.final, schedule.plans))
        self._kernels: dict[Op, list[int]] = {}
        for number, generated in enumerate(kernels):
            for op in generated.ops:
                self._kernels.setdefault(op, []).append(number)
        self._returned = {ref.value for ref in recording.program.results}
        self._links: dict[int, Any] = {}  # by the id of a stage's list of ops

    def number(self, op: Op, ops: list[Op]) -> int:
        """The number of the op's card. `ops` is the program at the stage where `op` is shown."""
        if id(ops) not in self._links:
            self._links[id(ops)] = producers(ops), readers(ops)
        makers, users = self._links[id(ops)]
        parts, plan = self._recording.history.ancestry(op).parts, self._plans.get(op)
        card = Card(
            op.expr.name,
            ", ".join(attrs_of(op.expr)),
            op.origin.module,
            op.origin.place,
            op.origin.code,
            op.origin.gradient_of.name if op.origin.gradient_of else "",
            parts if len(parts) > 1 else (),
            tuple(self._operand(x, makers) for x in op.operands if x is not None),
            tuple(self._result(y, users) for y in op.made),
            formula_of(op),
            tuple(step.name for step in plan.steps) if plan else (),
            tuple(self._kernels.get(op, ())),
        )
        return self.numbers.setdefault(card, len(self.numbers))

    def _operand(self, x: Any, makers: dict[Any, list[Op]]) -> Entry:
        if not isinstance(x, Ref):
            return ("a number", "set at each call") if isinstance(x, Live) else (repr(x), "")
        if x.value in makers:
            return repr(x.meta), f"from {_listed(makers[x.value])}"
        return repr(x.meta), self._outside(x)

    def _result(self, y: Ref, users: dict[Any, list[Op]]) -> Entry:
        ways = [f"into {self._outside(y)}"] if y.value.home else []
        ways += [f"to {_listed(users[y.value])}"] if y.value in users else []
        ways += ["returned"] * (y.value.latest() in self._returned)
        return repr(y.meta), "; ".join(ways)

    def _outside(self, x: Ref) -> str:
        for number, argument in enumerate(self._recording.arguments):
            if argument.home is x.value.home:
                return f"argument {number}"
        unnamed = "a constant" if x.value.is_literal else "a tensor outside the arena"
        return self._recording.program.names.get(id(x.value.home), unnamed)


def _listed(ops: list[Op]) -> str:
    return ", ".join(dict.fromkeys(op.expr.name for op in ops))
