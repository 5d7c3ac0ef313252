"""The autograd graph, or *tape*: one Node for each recorded op, in both eager and lazy mode.

A node has an *edge* for each operand that needs a gradient. The edge points to the node that made
the operand, or to the operand itself if that is a leaf. autograd/walk.py follows the edges.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.core.call import Call
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor, wrap

# Where a gradient goes: (node, index of the node's output), or (leaf tensor, 0).
Edge: TypeAlias = tuple[Any, int]

_order = itertools.count()


def edge_meta(edge: Edge) -> Meta:
    """The meta of the tensor whose gradient travels along `edge`."""
    target, index = edge
    return target._meta if isinstance(target, Tensor) else target.call.outputs[index]


class Context(NamedTuple):
    """The `ctx` that an op's `gradient` receives. A value that the op did not save is None.

    `needs[i]` says whether operand i needs a gradient.
    """

    inputs: list[Any]
    outputs: list[Any]
    needs: tuple[bool, ...]
    call: Call
    edges: Sequence[Edge | None]

    @property
    def metas(self) -> tuple[Any, ...]:
        """The operands' metas, after dispatch's casts."""
        return self.call.operands

    def gradient_dtype(self, index: int) -> dtypes.dtype:
        """An operand's dtype before any cast. A gradient in this dtype needs no cast back."""
        edge = self.edges[index]
        return (edge_meta(edge) if edge else self.metas[index]).dtype


class Node:
    """One recorded op: the edges to its operands, and the values that its gradient needs."""

    saved: Sequence[Any] | None = ()  # None once backward has freed it
    recompute: Callable[[], None] | None = None  # refills `saved` for a checkpointed op
    hooks: dict[int, dict[object, Callable[..., Any]]] | None = None  # by output index
    # Set only for a compiled call: for each output, the other outputs that it is computed from.
    feeds: dict[int, set[int]] | None = None
    note: Any  # anomaly mode keeps the user's line here; unset otherwise

    def __init__(self, call: Call, edges: list[Edge | None], needs: int | None = None) -> None:
        """Bit i of `needs` says that edge i is not None. A caller that knows it saves the count."""
        if needs is None:
            needs = sum(1 << i for i, edge in enumerate(edges) if edge is not None)
        self.call, self.edges = call, edges
        self.needs, self._slots = call.saving.get(needs) or call.decide_saving(needs)
        self.order = next(_order)

    def record(self, operands: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Save the values that the gradient needs, and make this node the outputs' `grad_fn`."""
        if self._slots:
            values, saved = [*operands, *outputs], []
            # Save the storage, not the tensor: an output points to this node, so saving the tensor
            # would make a reference cycle.
            for slot in self._slots:
                x = values[slot]
                is_tensor = isinstance(x, Tensor)
                saved.append((x._storage, x._offset, x._storage.version) if is_tensor else x)
            self.saved = saved
        for index in self.call.differentiable:
            y = outputs[index]
            y._edge, y._requires_grad = (self, index), True

    def context(self, needs: tuple[bool, ...]) -> Context:
        """Rebuild the saved tensors for `gradient`, and check that none was overwritten or freed.

        Under create_graph they get their history back, so that backward can be differentiated.
        """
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
        """The name of the op that this node records."""
        return self.call.expr.name

    def __repr__(self) -> str:
        return f"<{self.name()}_backward>"
