"""`explain`, which prints what the engine does for each op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from miniflow.base.frames import PACKAGE, own_frames, user_line
from miniflow.core.call import Call, make_plan
from miniflow.core.modes import switched, thread
from miniflow.core.node import Node

_FUNCTOR_FOLDERS = tuple(PACKAGE + folder for folder in ("ops", "nn", "optim"))


@contextlib.contextmanager
def explain(file: TextIO | None = None) -> Iterator[None]:
    """Print the casts, inference, kernels and autograd node of each op that runs in the block.

    This covers the current thread, and includes gradient ops. A graph's replay bypasses dispatch,
    so only the copies of its arguments and results appear. Use `Graph.report` to look inside it.
    """
    with switched(observers=(*thread.modes.observers, _Narrator(file))):
        yield


class _Narrator:
    """The observer that dispatch calls after each op. It also reads the stack and caches."""

    def __init__(self, file: TextIO | None) -> None:
        self._file, self._plans_made = file, make_plan.cache_info().misses
        self._casts: list[tuple[str, str]] = []

    def __call__(
        self, call: Call, operands: Sequence[Any], outputs: Sequence[Any], node: Node | None
    ) -> None:
        codes = [frame.f_code for frame in own_frames()]
        plan = self._plan(call)
        if any(code.co_name == "_convert" for code in codes):  # a cast, shown with the next op
            kernels = ", ".join(text for label, text in plan if label == "launch")
            self._casts += [("cast", f"{call.operands[0]} -> {call.outputs[0]}, by {kernels}")]
            return
        if forward := thread.modes.node_in_backward:
            heading = f"gradient of {forward.name()}"
        else:
            own = [c.co_qualname for c in codes if c.co_filename.startswith(_FUNCTOR_FOLDERS)]
            public = [name for name in own if "<" not in name and "._" not in f".{name}"]
            functors = " > ".join(public or [call.expr.name])
            heading = f"{functors}, at {user_line()}"
        rows = [
            ("op", repr(call.expr)),
            *self._casts,
            ("infer", f"{_listed(call.operands)} -> {_listed(call.outputs)}"),
            *plan,
            *([("node", _describe(node))] if node else []),
        ]
        self._casts = []
        print(heading, *(f"  {label:<7}{text}" for label, text in rows), sep="\n", file=self._file)

    def _plan(self, call: Call) -> list[tuple[str, str]]:
        if call.view_offsets is not None:
            return [("plan", "none: a view launches nothing")]
        if not call.has_plan:
            return [("plan", f"none for {call.device.type}: the ops above are its decompose")]
        if thread.modes.tracer:
            return [("plan", "none yet: traced")]
        before, self._plans_made = self._plans_made, make_plan.cache_info().misses
        outcome = "cache miss" if self._plans_made > before else "cache hit"
        return [("plan", outcome), *(("launch", step.name) for step in call.plan.steps)]


def _listed(metas: Sequence[Any]) -> str:
    """The metas as text, without trailing Nones. A long list, such as an optimizer's, is cut."""
    words = [repr(meta) for meta in metas]
    while words and words[-1] == "None":
        words.pop()
    more = [f"and {len(words) - 12} more"] if len(words) > 12 else []
    return ", ".join(words[:12] + more) or "nothing"


def _describe(node: Node) -> str:
    metas, count = node.call.operands + node.call.outputs, len(node.edges)
    saved = [
        f"operand {slot}" if slot < count else f"output {slot - count}"
        for slot in node._slots
        if metas[slot] and not metas[slot].is_number  # type: ignore[union-attr]
    ]
    return f"{node!r}, saving {', '.join(saved) or 'no tensor'}"
