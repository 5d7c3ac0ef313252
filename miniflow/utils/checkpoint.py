"""Activation checkpointing: forward forgets what backward needs, and backward computes it again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.core.modes import switched, thread
from miniflow.core.node import Node
from miniflow.core.pytree import tree_leaves
from miniflow.core.tensor import Tensor
from miniflow.ops.generator import default_generator

__all__ = ["checkpoint", "checkpoint_sequential"]


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping its arguments for backward and nothing in between.

    Dropout always repeats its mask, and parameters always get their gradients, so neither
    `use_reentrant` nor `preserve_rng_state` changes anything.
    """
    modes = thread.modes
    if (tracer := modes.tracer) is not None:  # a pass does the work: lazy/passes/recomputation.py
        outer, tracer.region = tracer.region, tracer.region or object()
        try:
            return function(*args, **kwargs)
        finally:
            tracer.region = outer
    if not modes.grad_enabled:
        return function(*args, **kwargs)
    return _Region(lambda: function(*args, **kwargs), tree_leaves((args, kwargs))).first_run()


class _Region:
    """Stands in for the saved values of the nodes that one call recorded."""

    def __init__(self, run: Callable[[], Any], arguments: list[Any]) -> None:
        self._run, self._autocast = run, thread.modes.autocast
        self._random_state = default_generator.get_state()
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self._versions = [(x._storage, x._storage.version) for x in tensors]
        self._nodes: list[weakref.ref[Node]] = []

    def first_run(self) -> Any:
        result, nodes = self._record()
        self._nodes = [weakref.ref(node) for node in nodes]
        for node in nodes:
            node.saved, node.recompute = None, self._second_run
        return result

    def _record(self) -> tuple[Any, list[Node]]:
        nodes: list[Node] = []

        def observe(call: Any, operands: Any, outputs: Any, node: Node | None) -> None:
            # A Function's saved values, and an inner checkpoint's, are their own affair.
            if node is not None and node.saved and not call.expr.runs_user_code:
                nodes.append(node)

        with switched(observers=(*thread.modes.observers, observe)):
            result = self._run()
        return result, [node for node in nodes if node.recompute is None]

    def _second_run(self) -> None:
        if any(storage.version != version for storage, version in self._versions):
            raise RuntimeError("checkpoint: an argument has been modified by an inplace operation")
        now = default_generator.get_state()
        default_generator.set_state(self._random_state)
        try:
            with switched(grad_enabled=True, autocast=self._autocast):
                fresh = self._record()[1]
        finally:
            default_generator.set_state(now)
        nodes = [reference() for reference in self._nodes]
        pairs = [(node, again) for node, again in zip(nodes, fresh) if node is not None]
        if len(fresh) != len(nodes) or any(a.call.operands != b.call.operands for a, b in pairs):
            raise RuntimeError("checkpoint: the function ran other ops the second time")
        for node, again in pairs:
            node.saved, node.recompute = again.saved, None


def checkpoint_sequential(
    functions: Sequence[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Run `functions` in turn, in so many segments, all but the last of them checkpointed."""
    stages = list(functions)
    require(0 < segments <= len(stages), f"expected 1 to {len(stages)} segments, got {segments}")
    size = len(stages) // segments

    def run(x: Any, start: int, end: int | None) -> Any:
        for stage in stages[start:end]:
            x = stage(x)
        return x

    for start in range(0, size * (segments - 1), size):
        input = checkpoint(run, input, start, start + size)
    return run(input, size * (segments - 1), None)
