"""The backward pass: a walk over the tape, from the outputs to the leaves.

Gradients are computed by calling ordinary functors. So inside a graph, the same walk adds the
backward ops to the trace.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from miniflow.base.meta import Meta
from miniflow.core.modes import switched, thread
from miniflow.core.node import Context, Edge, Node, edge_meta
from miniflow.core.tensor import Tensor
from miniflow.ops.arithmetic import ADD
from miniflow.ops.creation import filled
from miniflow.ops.reductions import sum_to

# Receives an edge, its finished gradient, and whether other code may also hold that memory.
Sink = Callable[[Edge, Tensor, bool], None]


def walk(
    roots: list[Edge],
    grads: Sequence[Tensor],
    wanted: Sequence[Edge] | None,
    sink: Sink,
    retain_graph: bool,
    create_graph: bool,
) -> None:
    """Propagate `grads` backward from `roots`, and pass finished gradients to `sink`.

    The sink receives the gradient of each edge in `wanted` or, if that is None, of every leaf.
    """
    order = topological_order(target for target, _ in roots)
    asked = None if wanted is None else set(wanted)
    useful = None if wanted is None else _leading_to({target for target, _ in wanted}, order)
    pending: dict[Any, dict[int, Tensor]] = {}  # the sums so far, by node or leaf and by output
    # Storages that code outside this walk may hold. The sink must copy these before keeping them.
    shared = {id(grad._storage): grad._storage for grad in grads}

    def send(edge: Edge, grad: Tensor) -> None:
        target, index = edge
        if grad._meta is not (like := edge_meta(edge)):
            grad = _conform(grad, like)
        arrived = pending.setdefault(target, {})
        arrived[index] = ADD(arrived[index], grad) if index in arrived else grad

    with switched(grad_enabled=create_graph, autocast=(), node_in_backward=None):
        for root, grad in zip(roots, grads):
            send(root, grad)
        for target in order:
            arrived = pending.pop(target, {})
            is_leaf = isinstance(target, Tensor)
            if not is_leaf and target.feeds:
                _refuse_partial_gradients(target, arrived, asked or set())
            for index, grad in arrived.items():
                if hooks := (
                    target._hooks if is_leaf else target.hooks and target.hooks.get(index)
                ):
                    grad = arrived[index] = _run_hooks(hooks.values(), grad)
                    shared[id(grad._storage)] = grad._storage
                if is_leaf if asked is None else (target, index) in asked:
                    sink((target, index), grad, id(grad._storage) in shared)
                    shared[id(grad._storage)] = grad._storage
            if is_leaf:
                continue
            needs = target.needs
            if useful is not None:
                needs = tuple(edge is not None and edge[0] in useful for edge in target.edges)
            if arrived and True in needs:
                thread.modes.node_in_backward = target
                results = _gradients(target, needs, arrived, create_graph)
                for edge, needed, result in zip(target.edges, needs, results):
                    if needed and result is not None:
                        send(edge, result)
                        if target.call.expr.runs_user_code:
                            shared[id(result._storage)] = result._storage
                if not retain_graph:
                    target.saved = None


def _refuse_partial_gradients(node: Node, arrived: Iterable[int], asked: set[Edge]) -> None:
    """Raise if the gradient that was asked for would be incomplete.

    A compiled function is one node. If it computes one result from another, the gradient between
    the two flows inside the node, where this walk cannot see it.
    """
    for index in {inner for outer in arrived for inner in (node.feeds or {}).get(outer, ())}:
        if (node, index) in asked or (node.hooks and node.hooks.get(index)):
            raise RuntimeError(
                "a hook, retain_grad or grad() asks for the gradient of a compiled function's "
                "result, from which another of its results is computed. That gradient stays inside "
                "the function: ask for it there, or call the original."
            )


def topological_order(roots: Iterable[Any]) -> list[Any]:
    """Order the nodes and leaves so that each follows all its users. The newest node wins a tie."""
    users = dict.fromkeys(roots, 0)
    stack = [target for target in users if isinstance(target, Node)]
    while stack:
        for target, _ in filter(None, stack.pop().edges):
            if target not in users and isinstance(target, Node):
                stack.append(target)
            users[target] = users.get(target, 0) + 1
    order: list[Any] = [t for t, count in users.items() if not count and isinstance(t, Tensor)]
    ready = [(-t.order, t) for t, count in users.items() if not count and isinstance(t, Node)]
    heapq.heapify(ready)
    while ready:
        order.append(node := heapq.heappop(ready)[1])
        for target, _ in filter(None, node.edges):
            users[target] -= 1
            if not users[target]:
                if isinstance(target, Node):
                    heapq.heappush(ready, (-target.order, target))
                else:
                    order.append(target)
    return order


def _leading_to(goals: set[Any], order: list[Any]) -> set[Any]:
    """Add to `goals` each node from which a gradient can reach a goal."""
    for node in reversed(order):
        if isinstance(node, Node) and any(edge and edge[0] in goals for edge in node.edges):
            goals.add(node)
    return goals


def _gradients(
    node: Node, needs: tuple[bool, ...], arrived: dict[int, Tensor], create_graph: bool
) -> Sequence[Any]:
    expr, ctx = node.call.expr, node.context(needs)
    grads = list(map(arrived.get, range(len(node.call.outputs))[: expr.differentiable_outputs]))
    if create_graph and expr.is_fused:
        return through_decompose(ctx, grads)
    results = expr.gradient(ctx, *grads)
    return results if isinstance(results, (tuple, list)) else (results,)


def through_decompose(ctx: Context, grads: list[Any]) -> list[Any]:
    """Differentiate a fused op's `decompose`, so that the gradients have gradients of their own."""
    operands = []
    for x, meta, needed in zip(ctx.inputs, ctx.metas, ctx.needs):
        if x is None and meta is not None:  # not saved, so the gradients do not depend on it
            x = 0 if meta.is_number else filled(meta.new(), 0).requires_grad_(needed)
        # A view gives each operand an edge of its own, even where one tensor was passed twice.
        operands.append(x.view(x.shape) if needed else x)
    outputs = ctx.call.expr.decompose(*operands)
    pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), grads)
    given = [(y._gradient_edge(), g) for y, g in pairs if g is not None and y.requires_grad]
    edges = [x._gradient_edge() if needed else None for x, needed in zip(operands, ctx.needs)]
    found: dict[Any, Tensor] = {}
    walk(
        [edge for edge, _ in given],
        [grad for _, grad in given],
        [edge for edge in edges if edge],
        lambda edge, grad, is_shared: found.__setitem__(edge, grad),
        retain_graph=True,
        create_graph=True,
    )
    return [found.get(edge) for edge in edges]


def _conform(grad: Tensor, like: Meta) -> Tensor:
    """Give a gradient its operand's shape, dtype and device, undoing any broadcast or cast."""
    meta = grad._meta
    if meta.shape != like.shape:
        grad = sum_to(grad, like.shape, like.dtype)
    elif meta.dtype is not like.dtype:
        grad = grad.to(like.dtype)
    return grad if meta.device is like.device else grad.to(like.device)


def _run_hooks(hooks: Iterable[Callable[..., Any]], grad: Tensor) -> Tensor:
    for hook in list(hooks):
        if (replacement := hook(grad)) is not None:
            if not (isinstance(replacement, Tensor) and grad._accepts(replacement)):
                got = replacement._meta if isinstance(replacement, Tensor) else type(replacement)
                wanted = f"None or a gradient like {grad._meta} on {grad.device}"
                raise RuntimeError(f"a hook must return {wanted}, got {got}")
            grad = replacement
    return grad
