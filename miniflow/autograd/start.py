"""`backward` and `grad`: the two ways to start the reverse walk."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Sequence
from typing import Any

from miniflow.autograd.walk import walk
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.core.methods import attach
from miniflow.core.modes import thread
from miniflow.core.node import Edge
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import Empty, filled

Tensors = Tensor | Sequence[Tensor]
Gradients = Tensor | Sequence[Tensor | None] | None

_accumulating = threading.RLock()  # threads may share a leaf, and kernels run without the GIL
# What a hook puts on this stack is left when the innermost running `backward` ends.
_ending: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("ending")


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradients of `tensors` to the `.grad` of every leaf, or of `inputs` alone."""
    receivers = {} if inputs is None else dict(zip(_edges("backward", inputs), _listed(inputs)))
    wanted = None if inputs is None else list(receivers)
    roots, grads = _roots("backward", tensors, grad_tensors, wanted or [])

    def accumulate(edge: Edge, grad: Tensor, is_shared: bool) -> None:
        accumulate_grad(x := edge[0] if inputs is None else receivers[edge], grad, is_shared)
        if x._accumulation_hooks:
            for hook in list(x._accumulation_hooks.values()):
                hook(x)

    keep = create_graph if retain_graph is None else retain_graph
    with contextlib.ExitStack() as ending:
        ending.callback(_ending.reset, _ending.set(ending))
        walk(roots, grads, wanted, accumulate, keep, create_graph)


def until_backward_ends(context: contextlib.AbstractContextManager[Any]) -> None:
    """For a hook: enter `context` now, and leave it at the end of the running `backward`."""
    _ending.get().enter_context(context)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` by each of `inputs`. No `.grad` changes."""
    require(only_inputs, "grad: only_inputs=False is not supported; use backward()")
    wanted = _edges("grad", inputs)
    roots, grads = _roots("grad", outputs, grad_outputs, wanted)
    found: dict[Edge, Tensor] = {}

    def collect(edge: Edge, grad: Tensor, is_shared: bool) -> None:
        found[edge] = grad.clone() if is_shared or grad._meta.has_repeats else grad

    keep = create_graph if retain_graph is None else retain_graph
    walk(roots, grads, wanted, collect, keep, create_graph)
    for position, (edge, x) in enumerate(zip(wanted, _listed(inputs))):
        if edge not in found and materialize_grads:
            found[edge] = filled(x._meta.dense(), 0)
        elif edge not in found and not allow_unused:
            raise RuntimeError(f"grad: input {position} was not used; pass allow_unused=True")
    return tuple(found.get(edge) for edge in wanted)


def accumulate_grad(x: Tensor, grad: Tensor, is_shared: bool) -> None:
    """`x.grad += grad`. The first gradient is kept as it is if no one else can see its memory."""
    if tracer := thread.modes.tracer:
        tracer.before_autograd_changes(x)
    with _accumulating:
        if x._grad is not None:
            x.grad = x._grad + grad if thread.modes.grad_enabled else x._grad.add_(grad)
            return
        layout = x._meta.dense()
        owns_storage = grad._meta.nbytes == grad._storage.nbytes and not is_shared
        if not (owns_storage and grad._meta.same_layout(layout)):
            grad = Empty(layout)().copy_(grad)
        x._grad = grad if thread.modes.grad_enabled else grad.detach()


def _listed(values: Any) -> list[Any]:
    return [values] if isinstance(values, Tensor) else list(values)


def _edges(name: str, tensors: Tensors) -> list[Edge]:
    edges = []
    for position, x in enumerate(_listed(tensors)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected tensors, got {type_name(x)}")
        if (edge := x._gradient_edge()) is None:
            raise RuntimeError(f"{name}: tensor {position} does not require grad")
        edges.append(edge)
    require(edges, f"{name}: expected at least one tensor, got none")
    return edges


def _roots(
    name: str, tensors: Tensors, given: Gradients, wanted: list[Edge]
) -> tuple[list[Edge], list[Tensor]]:
    """The edges to start from, and the gradient to send along each."""
    outputs = _listed(tensors)
    roots = _edges(name, outputs)
    grads: list[Any] = [None] * len(outputs) if given is None else _listed(given)
    require(len(grads) == len(outputs), f"{name}: got {len(grads)} gradients for {len(outputs)}")
    for y, dy in zip(outputs, grads):
        if dy is None and y.numel() != 1:
            raise ArgumentError(f"{name}: only a scalar needs no gradient, got {tuple(y.shape)}")
        if dy is None and y.dtype.is_complex:
            raise ArgumentError(f"{name}: only a real scalar needs no gradient, got {y.dtype}")
        if dy is not None and not (isinstance(dy, Tensor) and dy.shape == y.shape):
            got = tuple(dy.shape) if isinstance(dy, Tensor) else type(dy).__name__
            raise ArgumentError(f"{name}: the gradient must be shaped {tuple(y.shape)}, got {got}")
    grads = [filled(y._meta.new(), 1) if dy is None else dy for y, dy in zip(outputs, grads)]
    tracer = thread.modes.tracer
    return tracer.before_backward(roots, grads, wanted) if tracer else (roots, grads)


def _backward_method(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add this tensor's gradients to the `.grad` of every leaf that it depends on."""
    backward(self, gradient, retain_graph, create_graph, inputs)


attach("backward", _backward_method)
