"""`backward` and `grad`, which check their arguments and start the backward pass in walk.py."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Sequence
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

_NEEDS_GRAD = {
    "input": "call .requires_grad_() on it before computing the outputs",
    "output": "compute it from a tensor with requires_grad=True, outside no_grad(), and without "
    "detach() or item() on the way",
}

# Guards `.grad +=`, because threads may share a leaf and kernels run without the GIL.
_accumulating = threading.RLock()
# The contexts that hooks have entered. They exit when the innermost running `backward` ends.
_ending: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("ending")
# A training graph sets this function, which `backward` applies to its starting gradient. It applies
# the micro-batch's weight under gradient accumulation, and the loss scale under mixed precision.
loss_scaling: contextvars.ContextVar[Callable[[Tensor], Tensor] | None] = contextvars.ContextVar(
    "loss_scaling", default=None
)


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Differentiate `tensors`, and add the result to the `.grad` of each leaf they depend on.

    With `inputs`, only those tensors receive a gradient. See `Tensor.backward` for the options.
    """
    edges = [] if inputs is None else _edges("backward", "input", inputs)
    receivers = {} if inputs is None else dict(zip(edges, as_list(inputs)))
    wanted = None if inputs is None else list(receivers)
    roots, grads = _roots("backward", tensors, grad_tensors, wanted or [])
    if (scale := loss_scaling.get()) and thread.modes.node_in_backward is None:
        grads = list(map(scale, grads))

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
    """Enter `context` from inside a hook, and exit it when the running `backward` ends."""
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
    """Return the gradient of `outputs` with respect to each of `inputs`, leaving `.grad` alone.

    With `create_graph=True` the gradients can be differentiated again. An input that the outputs
    do not depend on is an error. It gets None with `allow_unused`, or zeros with
    `materialize_grads`.

    >>> x = flow.tensor(2.0, requires_grad=True)
    >>> (slope,) = flow.autograd.grad(x**3, x, create_graph=True)
    >>> (curvature,) = flow.autograd.grad(slope, x)
    >>> slope.item(), curvature.item()
    (12.0, 12.0)
    """
    require(only_inputs, "grad: only_inputs=False is not supported; use backward()")
    wanted = _edges("grad", "input", inputs)
    roots, grads = _roots("grad", outputs, grad_outputs, wanted)
    found: dict[Edge, Tensor] = {}

    def collect(edge: Edge, grad: Tensor, is_shared: bool) -> None:
        found[edge] = grad.clone() if is_shared or grad._meta.has_repeats else grad

    keep = create_graph if retain_graph is None else retain_graph
    walk(roots, grads, wanted, collect, keep, create_graph)
    for position, (edge, x) in enumerate(zip(wanted, as_list(inputs))):
        if edge not in found and materialize_grads:
            found[edge] = filled(x._meta.dense(), 0)
        elif edge not in found and not allow_unused:
            raise RuntimeError(
                f"grad: input {position} was not used to compute the outputs; "
                "pass allow_unused=True to get None for it"
            )
    return tuple(found.get(edge) for edge in wanted)


def accumulate_grad(x: Tensor, grad: Tensor, is_shared: bool) -> None:
    """Do `x.grad += grad`. A first gradient is adopted without a copy if nothing else holds it."""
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


def as_list(values: Any) -> list[Any]:
    is_single = isinstance(values, Tensor) or not isinstance(values, Iterable)
    return [values] if is_single else list(values)


def _edges(name: str, role: str, tensors: Tensors) -> list[Edge]:
    edges = []
    for position, x in enumerate(listed := as_list(tensors)):
        which = f"{role} {position}" if len(listed) > 1 else f"the {role}"
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected tensors, but {which} is {type_name(x)}")
        if (edge := x._gradient_edge()) is None:
            raise RuntimeError(f"{name}: {which} does not require grad: {_NEEDS_GRAD[role]}")
        edges.append(edge)
    require(edges, f"{name}: expected at least one {role}, got none")
    return edges


def _roots(
    name: str, tensors: Tensors, given: Gradients, wanted: list[Edge]
) -> tuple[list[Edge], list[Tensor]]:
    """The edges to start from, and the gradient to send along each."""
    outputs = as_list(tensors)
    roots = _edges(name, "output", outputs)
    grads: list[Any] = [None] * len(outputs) if given is None else as_list(given)
    counts = f"{len(grads)} gradients for {len(outputs)} outputs"
    require(len(grads) == len(outputs), f"{name}: expected one gradient per output, got {counts}")
    for y, dy in zip(outputs, grads):
        if dy is None and y.numel() != 1:
            raise ArgumentError(
                f"{name}() needs a scalar, got shape {tuple(y.shape)}: call .sum() or .mean() "
                "first, or pass a gradient of that shape"
            )
        if dy is None and y.dtype.is_complex:
            raise ArgumentError(
                f"{name}() needs a real scalar, got {y.dtype}: take .real or .abs() first, "
                "or pass a gradient"
            )
        if dy is not None and not (isinstance(dy, Tensor) and dy.shape == y.shape):
            got = tuple(dy.shape) if isinstance(dy, Tensor) else type(dy).__name__
            wanted_shape = f"a tensor of the output's shape, {tuple(y.shape)}"
            raise ArgumentError(f"{name}: the gradient must be {wanted_shape}, got {got}")
    grads = [filled(y._meta.new(), 1) if dy is None else dy for y, dy in zip(outputs, grads)]
    tracer = thread.modes.tracer
    return tracer.before_backward(roots, wanted) if tracer else roots, grads


def _backward_method(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Differentiate this tensor, and add the result to the `.grad` of each leaf it depends on.

    The tensor must be a scalar, unless `gradient` gives the gradient to start from. The tensors
    that ops saved are freed on the way, so a second call needs `retain_graph=True` in the first.
    `create_graph=True` records the backward pass too, for higher derivatives.

    >>> x = flow.tensor([1.0, 2.0, 3.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    tensor([2., 4., 6.])
    """
    backward(self, gradient, retain_graph, create_graph, inputs)


attach("backward", _backward_method)
