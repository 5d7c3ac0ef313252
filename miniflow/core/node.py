"""The autograd graph: one Node for each recorded op, in eager and in lazy mode alike."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.core.call import Call
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor, wrap

# Where a gradient goes: to (node, which of its outputs), or to (leaf tensor, 0).
Edge: TypeAlias = tuple[Any, int]

_order = itertools.count()


def edge_meta(edge: Edge) -> Meta:
    """The layout of the value whose gradient travels along `edge`."""
    target, index = edge
    return target._meta if isinstance(target, Tensor) else target.call.outputs[index]


class Context(NamedTuple):
    """What an op's `gradient` may know. Whatever the op did not ask to save is None."""

    inputs: list[Any]
    outputs: list[Any]
    needs: tuple[bool, ...]
    call: Call
    edges: Sequence[Edge | None]

    @property
    def metas(self) -> tuple[Any, ...]:
        """The operands' layouts, as the op saw them."""
        return self.call.operands

    def gradient_dtype(self, index: int) -> dtypes.dtype:
        """The dtype that an operand had before any cast. Writing it directly spares a kernel."""
        edge = self.edges[index]
        return (edge_meta(edge) if edge else self.metas[index]).dtype


class Node:
    """One op's place on the tape: where its operands came from, and the values that it saved."""

    saved: Sequence[Any] | None = ()  # None once backward has freed it
    recompute: Callable[[], None] | None = None  # fills `saved`, under a checkpoint
    hooks: dict[int, dict[object, Callable[..., Any]]] | None = None  # by output
    note: Any  # free for debugging tools; unset otherwise

    def __init__(self, call: Call, edges: list[Edge | None], needs: int | None = None) -> None:
        """`needs` has a bit for each edge that is there, if the caller knows that already."""
        if needs is None:
            needs = sum(1 << i for i, edge in enumerate(edges) if edge is not None)
        self.call, self.edges = call, edges
        self.needs, self._slots = call.saving.get(needs) or call.decide_saving(needs)
        self.order = next(_order)

    def record(self, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Save what the gradient needs, and make the outputs point here."""
        if self._slots:
            values, saved = [*operands, *outputs], []
            # The memory and not the tensor, which for an output would be a reference cycle.
            for slot in self._slots:
                x = values[slot]
                is_tensor = isinstance(x, Tensor)
                saved.append((x._storage, x._offset, x._storage.version) if is_tensor else x)
            self.saved = saved
        for index in self.call.differentiable:
            y = outputs[index]
            y._edge, y._requires_grad = (self, index), True

    def context(self, needs: tuple[bool, ...]) -> Context:
        """Unpack the saved values, each with its history if backward is itself being recorded."""
        call, count, slots = self.call, len(self.edges), self._slots
        if self.recompute:
            self.recompute()
        if self.saved is None and slots:
            raise RuntimeError(
                f"backward through {self.name()} a second time, after its saved tensors were "
                "freed; pass retain_graph=True to the first call"
            )
        metas = call.operands + call.outputs
        values: list[Any] = [None] * len(metas)
        for slot, saved in zip(slots, self.saved or ()):
            meta = metas[slot]
            if meta is None or meta.is_number:
                values[slot] = saved
                continue
            storage, offset, version = saved
            if storage.version != version:
                raise RuntimeError(
                    f"the gradient of {self.name()} needs a tensor ({meta}) that has since been "
                    f"modified by an inplace operation (version {storage.version}, not {version})"
                )
            values[slot] = tensor = wrap(storage, meta, offset)
            if thread.modes.grad_enabled:
                tensor._edge = self.edges[slot] if slot < count else self._output_edge(slot - count)
                tensor._requires_grad = tensor._edge is not None
        return Context(values[:count], values[count:], needs, call, self.edges)

    def _output_edge(self, index: int) -> Edge | None:
        return (self, index) if index in self.call.differentiable else None

    def name(self) -> str:
        return self.call.expr.name

    def __repr__(self) -> str:
        return f"<{self.name()}_backward>"
