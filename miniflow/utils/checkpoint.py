"""Activation checkpointing: backward recomputes intermediate results instead of storing them."""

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
    """Call `function(*args, **kwargs)`, and save only its arguments for the backward pass.

    The backward pass runs the function again to recompute the intermediate results. Dropout always
    repeats its mask, and parameters always get their gradients, so neither `use_reentrant` nor
    `preserve_rng_state` changes anything.
    """
    modes = thread.modes
    # In a graph, only mark the region. The pass in lazy/passes/recomputation.py does the rest.
    if (tracer := modes.tracer) is not None:
        outer, tracer.region = tracer.region, tracer.region or object()
        try:
            return function(*args, **kwargs)
        finally:
            tracer.region = outer
    if not modes.grad_enabled:
        return function(*args, **kwargs)
    return _Region(lambda: function(*args, **kwargs), tree_leaves((args, kwargs))).first_run()


class _Region:
    """One checkpointed call in eager mode.

    The first run drops the values that the call's tape nodes saved. When backward needs them, a
    second run computes them again, with the same random state and the same modes.
    """

    def __init__(self, run: Callable[[], Any], arguments: list[Any]) -> None:
        self._run, self._autocast = run, thread.modes.autocast
        self._compiled_part = thread.modes.compiled_part
        self._choices: list[bool] = []  # whether each call of a compiled function was replayed
        self._random_state = default_generator.get_state()
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        self._versions = [(x._storage, x._storage.version) for x in tensors]
        self._nodes: list[weakref.ref[Node]] = []

    def first_run(self) -> Any:
        outer = thread.modes.choose

        def choose(decide: Callable[[], bool]) -> bool:
            self._choices.append(outer(decide))
            return self._choices[-1]

        with switched(choose=choose):
            result, nodes = self._record()
        self._nodes = [weakref.ref(node) for node in nodes]
        for node in nodes:
            node.saved, node.recompute = None, self._second_run
        return result

    def _record(self) -> tuple[Any, list[Node]]:
        nodes: list[Node] = []

        def observe(call: Any, operands: Any, outputs: Any, node: Node | None) -> None:
            # An `autograd.Function` or an inner checkpoint manages its own saved values.
            if node is not None and node.saved and not call.expr.runs_user_code:
                nodes.append(node)

        with switched(observers=(*thread.modes.observers, observe)):
            result = self._run()
        return result, [node for node in nodes if node.recompute is None]

    def _second_run(self) -> None:
        if any(storage.version != version for storage, version in self._versions):
            raise RuntimeError("checkpoint: an argument has been modified by an inplace operation")
        now, choices = default_generator.get_state(), iter(self._choices)
        default_generator.set_state(self._random_state)
        try:
            with (
                switched(grad_enabled=True, autocast=self._autocast),
                switched(compiled_part=self._compiled_part, choose=lambda _: next(choices, False)),
            ):
                fresh = self._record()[1]
        finally:
            default_generator.set_state(now)
        nodes = [reference() for reference in self._nodes]
        pairs = [(node, again) for node, again in zip(nodes, fresh) if node is not None]
        if len(fresh) != len(nodes) or any(a.call.operands != b.call.operands for a, b in pairs):
            raise RuntimeError(
                "checkpoint: the function ran different ops the second time, in backward; "
                "it must run the same ops, on the same shapes, at every call"
            )
        for node, again in pairs:
            node.saved, node.recompute = again.saved, None


def checkpoint_sequential(
    functions: Sequence[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
) -> Any:
    """Run `functions` in order, split into `segments` groups. Checkpoint all but the last group."""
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
