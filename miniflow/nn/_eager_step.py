"""Gives a graph's call the same side effects whether it runs eagerly or is replayed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from miniflow.core.modes import switched, thread
from miniflow.core.node import Node
from miniflow.core.tensor import Tensor


@contextlib.contextmanager
def like_a_replay(trained: list[Tensor], arguments: list[Any]) -> Iterator[None]:
    """Run a block eagerly, and then remove the autograd state that a replay would not leave.

    Tensors made in the block lose their autograd history. If the graph trains parameters, each
    leaf other than the arguments starts the block with no `.grad`, and gets its old one back.
    """
    made: list[weakref.ref[Tensor]] = []
    grads: dict[Tensor, Tensor | None] = {}
    given = set(map(id, arguments))

    def set_grad_aside(x: Tensor) -> None:
        if x not in grads:
            grads[x], x._grad = x._grad, None

    def observe(call: Any, operands: Any, outputs: Sequence[Any], node: Node | None) -> None:
        if node is not None:
            made.extend(weakref.ref(y) for y in outputs if isinstance(y, Tensor))
            for edge in node.edges if trained else ():
                if edge and isinstance(edge[0], Tensor) and id(edge[0]) not in given:
                    set_grad_aside(edge[0])

    try:
        for parameter in trained:
            set_grad_aside(parameter)
        with switched(observers=(*thread.modes.observers, observe)):
            yield
    finally:
        for x, grad in grads.items():
            x._grad = grad
        for reference in made:
            if (y := reference()) is not None:
                y._edge, y._requires_grad, y._base = None, False, None
