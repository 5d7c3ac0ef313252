"""Compiles a call once more, and keeps the program as it is after each pass."""

from __future__ import annotations

import bisect
import contextlib
import copy
import dataclasses
import linecache
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from miniflow.core.call import Call
from miniflow.core.modes import thread
from miniflow.core.node import Node
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Cell, Tracer
from miniflow.lazy.compiler import Compiler, compile_call
from miniflow.lazy.function import LazyFunction
from miniflow.lazy.guards.slots import Watched
from miniflow.lazy.guards.watch import Assignment, Watch
from miniflow.lazy.ir import Instruction, Program, Value
from miniflow.lazy.patterns.rewriter import Rewriter, Rule
from miniflow.lazy.pipeline import Options
from miniflow.ops.generator import default_generator
from miniflow.tools.report.history import History, Op, Origin, Stage

_MODELS = ("miniflow.models.", "miniflow.cli.")  # written on the public API, like a user's code


class Recording(NamedTuple):
    name: str
    history: History
    program: Program  # the final one
    disabled: frozenset[str]
    arguments: list[Value]
    state_names: dict[int, str]  # by the id of a tensor's storage


def record(function: LazyFunction, arguments: Any) -> Recording:
    recorder = _Recorder(function.name, set(function.options.disabled))
    try:
        with _same_random_state(), function.traced_by(recorder, arguments) as compiled:
            state_names = recorder.state_names()
            recorder.state.undo()
    finally:
        recorder.restore_versions()
    return Recording(
        function.name,
        History(recorder.stages),
        compiled.program,
        frozenset(function.options.disabled),
        [ref.value for ref in compiled.inputs],
        state_names,
    )


@contextlib.contextmanager
def _same_random_state() -> Iterator[None]:
    """Ops draw nothing while they are traced, but the Python around them may."""
    ours, pythons, numpys = default_generator.get_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        default_generator.set_state(ours)
        random.setstate(pythons)
        np.random.set_state(numpys)


class _Recorder(Compiler):
    """A compiler that notes where each op came from, and that can undo all that it did."""

    state: _ForgetfulWatch
    rewriter: _TellingRewriter

    def __init__(self, name: str, disabled: set[str]) -> None:
        super().__init__(name, Options(disabled, on_stage=self._keep_stage))
        self.state, self.rewriter = _ForgetfulWatch(self), _TellingRewriter(self)
        self.stages: list[Stage] = []
        self._origins: dict[Instruction | Value, Origin] = {}
        self._taped: list[tuple[int, Origin]] = []  # by the order of their autograd nodes
        self._versions: dict[int, tuple[Any, int]] = {}

    def cell_of(self, tensor: Tensor) -> Cell:
        self._versions.setdefault(id(tensor._storage), (tensor._storage, tensor._storage.version))
        return super().cell_of(tensor)

    def restore_versions(self) -> None:
        """A traced write counts as one, and a pending eager backward would refuse the tensor."""
        for storage, version in self._versions.values():
            storage.version = version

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
                module = watched and self._short(watched.name)
            if not line and (not package.startswith("miniflow.") or package.startswith(_MODELS)):
                text = linecache.getline(code.co_filename, frame.f_lineno).strip()
                line = f"{Path(code.co_filename).name}:{frame.f_lineno}", text
            frame = frame.f_back
        return Origin(number, module or "", *line or ())

    def _keep_stage(self, name: str, program: Program) -> None:
        """An op that a pass made is from where its result was, or else from where it is needed."""
        ops, origin = [], Origin(len(self._origins))
        for instruction in reversed(program.instructions):
            keys: list[Instruction | Value] = [instruction, *instruction.defines()]
            origin = next((self._origins[key] for key in keys if key in self._origins), origin)
            self._origins.update(dict.fromkeys(keys, origin))
            ops.append(Op(instruction, origin))
        self.stages.append(Stage(name, ops[::-1]))

    def state_names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for watched in self.state.seen.values():
            for key, x in watched.before.items():
                if isinstance(x, Tensor):
                    names.setdefault(id(x._storage), self._short(watched.name_of(key)))
        return names

    def _short(self, name: str) -> str:
        return name.removeprefix(f"{self.name}.")


class _TellingRewriter(Rewriter):
    current: Instruction | None = None  # the one that a rule is looking at

    def apply(self, rule: Rule) -> None:
        def telling(rewriter: Rewriter, instruction: Instruction) -> Any:
            self.current = instruction
            return rule(rewriter, instruction)

        super().apply(telling)
        self.current = None


class _ForgetfulWatch(Watch):
    """Also undoes what a real trace leaves in place: new optimizer state, counts and logs."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer)
        self._as_found: list[Watched] = []

    def settle(self) -> list[Assignment]:
        self._as_found = [
            dataclasses.replace(w, before=dict(w.before), live={}, only=copy.copy(w.only))
            for w in self.seen.values()
        ]
        return super().settle()

    def undo(self) -> None:
        for watched in self._as_found or self.seen.values():
            watched.take_back()
