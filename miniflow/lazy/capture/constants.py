"""Computes, at compile time, the values that are the same in every replay.

A value is constant if it depends only on literals (tensors that never change) and plain numbers, as
a causal mask does. Constant folding uses this, and so does traced code that calls `item()`.
"""

from __future__ import annotations

from miniflow.core.live import Live
from miniflow.core.modes import switched
from miniflow.core.tensor import wrap
from miniflow.lazy.ir import Instruction, Ref, Value
from miniflow.ops.creation import filled
from miniflow.runtime.storage import Storage


def may_be_constant(instruction: Instruction) -> bool:
    """Whether the instruction's results are constant, provided that its tensor operands are."""
    is_live = any(isinstance(x, Live) for x in instruction.operands)
    writes_state = any(value.home for value in instruction.written.values())
    return not (is_live or writes_state or instruction.looks_outside)


class Evaluator:
    """Runs the instructions behind a constant value eagerly, and remembers their results."""

    def __init__(self) -> None:
        self._known: dict[Value, Storage] = {}

    def storage_of(self, value: Value) -> Storage | None:
        """Compute a value and return its memory, or None if it could differ between replays."""
        pending = [value]
        while pending:
            wanted = pending[-1]
            if wanted.is_literal and wanted.home:
                self._known[wanted] = wanted.home
            if wanted in self._known:
                pending.pop()
            elif wanted.producer is None or not may_be_constant(wanted.producer):
                return None
            else:
                wanted.producer.refresh()
                missing = [x for x in wanted.producer.reads() if x not in self._known]
                pending += missing
                if not missing:
                    self._run(wanted.producer)
        return self._known[value]

    def _run(self, instruction: Instruction) -> None:
        with switched(tracer=None, grad_enabled=False, autocast=(), observers=()):
            operands = []
            for i, x in enumerate(instruction.operands):
                if isinstance(x, Ref):
                    storage = self._known[x.value]
                    if i in instruction.written:
                        storage = wrap(storage, x.value.whole().meta).clone()._storage
                        storage = self._known.setdefault(instruction.written[i], storage)
                    x = wrap(storage, x.meta, x.offset)
                operands.append(x)
            results = instruction.expr(*operands)
            for ref, y in zip(
                instruction.outputs, results if isinstance(results, tuple) else [results]
            ):
                if ref:  # a pass may have given the output another layout than eager mode's
                    y = y if y._meta.same_layout(ref.meta) else filled(ref.meta, y)
                    self._known[ref.value] = y._storage
