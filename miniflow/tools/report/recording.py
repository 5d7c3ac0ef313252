"""Compiles a call once more, and keeps the program as it is after each pass."""

from __future__ import annotations

import bisect
import linecache
import sys
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from miniflow.core.call import Call
from miniflow.core.modes import thread
from miniflow.core.node import Node
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.function import LazyFunction
from miniflow.lazy.ir import Instruction, Program, Value
from miniflow.lazy.patterns.rewriter import Rewriter, Rule
from miniflow.lazy.pipeline import Options
from miniflow.lazy.trace import compile_call
from miniflow.tools.report.history import History, Op, Origin, Stage

_MODELS = ("miniflow.models.", "miniflow.cli.")  # written on the public API, like a user's code


class Recording(NamedTuple):
    name: str
    history: History
    program: Program  # after the last pass
    disabled: frozenset[str]
    arguments: list[Value]


def record(function: LazyFunction, arguments: Any) -> Recording:
    recorder = _Recorder(function.name, set(function.options.disabled))
    try:
        with function.traced_by(recorder, arguments) as compiled:
            return Recording(
                function.name,
                History(recorder.stages),
                compiled.program,
                frozenset(function.options.disabled),
                [ref.value for ref in compiled.inputs],
            )
    finally:
        recorder.undo()


class _Recorder(Compiler):
    """A compiler that notes where each op came from."""

    rewriter: _TellingRewriter

    def __init__(self, name: str, disabled: set[str]) -> None:
        super().__init__(name, Options(disabled, on_stage=self._keep_stage))
        self.rewriter = _TellingRewriter(self)
        self.stages: list[Stage] = []
        self._origins: dict[Instruction | Value, Origin] = {}
        self._taped: list[tuple[int, Origin]] = []  # (node.order, origin) for each op with a node

    def emit(self, call: Call, operands: list[Any], node: Node | None = None) -> Instruction:
        instruction, number = super().emit(call, operands, node), len(self._origins)
        if current := self.rewriter.current:
            reads = set(instruction.reads())
            beside = [u for x in instruction.reads() for u in self.rewriter.users.get(x, ())]
            alike = (u for u in beside if u.expr is call.expr and reads <= set(u.reads()))
            origin = self._origins[next(alike, current)]
        elif (source := thread.modes.node_in_backward) and self._taped:
            # A view has a node but no instruction, so it belongs with the op before it.
            after = bisect.bisect(self._taped, source.order, key=lambda each: each[0])
            origin = self._taped[max(after - 1, 0)][1]
            origin = origin._replace(number=number, gradient_of=source.call.expr)
        else:
            origin = self._origin_on_the_stack(number)
        if node:
            self._taped.append((node.order, origin))
        self._origins[instruction] = origin
        return instruction

    def _origin_on_the_stack(self, number: int) -> Origin:
        """The innermost module being called, and the innermost line outside the engine."""
        module = line = None
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__") != compile_call.__module__:
            code, package = frame.f_code, str(frame.f_globals.get("__name__"))
            if module is None and code.co_qualname == "Module.__call__":
                watched = self.state.seen.get(id(vars(frame.f_locals.get("self", self))))
                module = watched and self.short_name(watched.name)
            if not line and (not package.startswith("miniflow.") or package.startswith(_MODELS)):
                text = linecache.getline(code.co_filename, frame.f_lineno).strip()
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}", text
            frame = frame.f_back
        return Origin(number, module or "", *line or ())

    def _keep_stage(self, name: str, program: Program) -> None:
        """Save the program. A new op inherits the origin of its result, or else of the next op."""
        ops, origin = [], Origin(len(self._origins))
        for instruction in reversed(program.instructions):
            keys: list[Instruction | Value] = [instruction, *instruction.defines()]
            origin = next((self._origins[key] for key in keys if key in self._origins), origin)
            self._origins.update(dict.fromkeys(keys, origin))
            ops.append(Op(instruction, origin))
        self.stages.append(Stage(name, ops[::-1]))


class _TellingRewriter(Rewriter):
    current: Instruction | None = None  # the instruction that a pattern is being tried on

    def apply(self, rule: Rule) -> None:
        def telling(rewriter: Rewriter, instruction: Instruction) -> Any:
            self.current = instruction
            return rule(rewriter, instruction)

        super().apply(telling)
        self.current = None
