"""`Function`: an op whose forward and backward are the user's Python."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base.errors import type_name
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.call import Call
from miniflow.core.modes import switched, thread
from miniflow.core.node import Context, Node
from miniflow.core.op import OpExpr
from miniflow.core.tensor import UNTRACKED, Tensor
from miniflow.ops.creation import filled

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class FunctionCtx:
    """The `ctx` that carries values from a Function's forward to its backward.

    Save tensors with `save_for_backward`, and set any other value as an attribute.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._non_differentiable: Sequence[Tensor] = ()
        self._materializes = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`. Backward raises if any was modified in place since."""
        for x in tensors:
            if not (x is None or isinstance(x, Tensor)):
                got = f"got {type_name(x)}; keep other values as attributes, as in ctx.k = k"
                raise TypeError(f"save_for_backward: expected tensors, {got}")
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """The tensors that forward passed to `save_for_backward`, in the same order."""
        return tuple(self._saved)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Name the inputs that forward changed in place. Forward must also return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Name the outputs that have no gradient."""
        self._non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether an unused output's gradient arrives as zeros, or as None."""
        self._materializes = value


class Function:
    """The base class of ops whose forward and backward you write in Python.

    A subclass defines two static methods, and is run by calling `apply`. `forward(ctx, *args)`
    computes the outputs. `backward(ctx, *grads)` receives one gradient per output, and returns a
    gradient or None for each argument. Alternatively, `forward(*args)` takes no `ctx`, and a third
    method, `setup_context(ctx, inputs, output)`, saves what backward needs.

    >>> class RoundStraightThrough(flow.autograd.Function):
    ...     @staticmethod
    ...     def forward(ctx, x):
    ...         return x.round()
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return grad  # the true gradient is zero almost everywhere
    >>> x = flow.tensor([0.4, 1.7], requires_grad=True)
    >>> RoundStraightThrough.apply(x).sum().backward()
    >>> x.grad
    tensor([1., 1.])
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...) on the class, not an instance")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Run `forward`, and record the call so that the backward pass calls `backward`."""
        takes_ctx = not hasattr(cls, "setup_context")
        if kwargs or not takes_ctx:
            bound = inspect.signature(cls.forward).bind(*[None] * takes_ctx, *args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args[takes_ctx:], bound.kwargs
        edges = [x._gradient_edge() if isinstance(x, Tensor) else None for x in args]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        with switched(grad_enabled=False):
            if takes_ctx:
                result = cls.forward(ctx, *args, **kwargs)
            else:
                result = cls.forward(*args, **kwargs)
                cls.setup_context(ctx, args, result)
        if not (thread.modes.grad_enabled and any(edges)):
            return result
        outputs = _record(cls, ctx, args, edges, result if isinstance(result, tuple) else (result,))
        if not isinstance(result, tuple):
            return outputs[0]
        return getattr(type(result), "_make", tuple)(outputs)  # a named tuple stays one


class UserFunction(OpExpr):
    """The op that stands for one call of a Function on the tape. It launches no kernel.

    Its operands are the arguments, then the saved tensors that are neither argument nor result.
    """

    name: str
    function: type[Function]
    ctx: FunctionCtx
    results: tuple[Meta | None, ...]
    saved_inputs: Shape
    saved_outputs: Shape
    saved_order: tuple[int | None, ...]  # each saved tensor's index in [*operands, *outputs]
    runs_user_code = True

    def infer(self, *operands: Meta | None) -> tuple[Meta | None, ...]:
        return self.results

    def gradient(self, ctx: Context, *grads: Tensor | None) -> Any:
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self.name} does not define backward()")
        if self.ctx._materializes:
            grads = tuple(
                filled(meta.new(), 0) if meta and grad is None else grad
                for grad, meta in zip(grads, self.results)
            )
        values = [*map(_with_history, ctx.inputs, ctx.edges), *ctx.outputs]
        self.ctx._saved = [None if slot is None else values[slot] for slot in self.saved_order]
        try:
            results = self.function.backward(self.ctx, *grads)
        finally:
            self.ctx._saved = ()  # only the node keeps them, so that backward can free them
        results = results if isinstance(results, tuple | list) else (results,)
        self._check(results, ctx.metas[: len(self.ctx.needs_input_grad)])
        return results

    def _check(self, grads: Sequence[Any], arguments: Sequence[Meta | None]) -> None:
        name, count = f"{self.name}.backward", len(arguments)
        if len(grads) < count or any(grad is not None for grad in grads[count:]):
            raise RuntimeError(
                f"{name} must return {count} gradients, got {len(grads)}: return one for each "
                "argument of forward, with None for an argument that has no gradient"
            )
        for position, (grad, meta) in enumerate(zip(grads, arguments)):
            if grad is None:
                continue
            if meta is None or not isinstance(grad, Tensor):
                wanted = "None" if meta is None else "a tensor or None"
                got = type(grad).__name__
                raise RuntimeError(f"{name} must return {wanted} at position {position}, got {got}")
            pairs = zip(reversed(meta.shape), reversed(grad.shape))
            fits = grad.ndim >= meta.ndim and all(size in (1, given) for size, given in pairs)
            if self.ctx.needs_input_grad[position] and not fits:
                shapes = f"shaped {tuple(meta.shape)}, got {tuple(grad.shape)}"
                raise RuntimeError(
                    f"{name} must return for argument {position} a gradient {shapes}"
                )


def _with_history(x: Tensor | None, edge: Any) -> Tensor | None:
    """Give a saved input its history back, since the user's backward may run autograd on it."""
    if x is None or edge is None:
        return x
    if isinstance(edge[0], Tensor):
        return edge[0]
    x._edge, x._requires_grad = edge, True
    return x


def _position(x: Any, values: Sequence[Any]) -> int | None:
    return next((i for i, value in enumerate(values) if value is x), None)


def _record(
    function: type[Function],
    ctx: FunctionCtx,
    args: Sequence[Any],
    edges: list[Any],
    results: Sequence[Any],
) -> list[Any]:
    """Put a finished forward on the tape, and return its results with their history."""
    if any(None in (_position(x, args), _position(x, results)) for x in ctx._dirty):
        rule = "a tensor given to mark_dirty must be an argument of forward, and be returned"
        raise RuntimeError(f"{function.__name__}: {rule}")
    known = [*args, *results]
    extras = [x for x in ctx._saved if x is not None and _position(x, known) is None]
    operands = [*args, *extras]
    edges = edges + [x._gradient_edge() for x in extras]
    slots = [_saved_slot(x, ctx, operands, results) for x in ctx._saved]
    used, count = sorted({slot for slot in slots if slot is not None}), len(operands)
    expr = UserFunction(
        function.__name__,
        function,
        ctx,
        _metas(results),
        tuple(slot for slot in used if slot < count),
        tuple(slot - count for slot in used if slot >= count),
        tuple(slots),
    )
    call = Call(expr, _metas(operands))  # not cached, since no other call has this ctx
    call.differentiable = [
        i for i in call.differentiable if _position(results[i], ctx._non_differentiable) is None
    ]
    node = Node(call, edges)
    outputs = [y.detach() if isinstance(y, Tensor) else y for y in results]
    node.record(operands, outputs)
    for i, y in enumerate(results):
        if _position(y, ctx._dirty) is not None:
            outputs[i] = y.copy_(outputs[i])  # changes no values, but gives y the new history
        elif i in call.differentiable:
            _guard_alias(outputs[i], args)
    if ctx._dirty:  # the copy advanced the version counter, so save the tensors again
        node.record(operands, [y.detach() if isinstance(y, Tensor) else y for y in results])
    ctx._saved = ctx._dirty = ctx._non_differentiable = ()
    for observer in thread.modes.observers:
        observer(call, operands, outputs, node)
    return outputs


def _saved_slot(
    x: Tensor | None, ctx: FunctionCtx, operands: Sequence[Any], results: Sequence[Any]
) -> int | None:
    if x is None:
        return None
    if _position(x, ctx._dirty) is not None:  # an input that now holds an output's values
        operands = [None] * len(operands)
    return _position(x, [*operands, *results])


def _guard_alias(y: Tensor, args: Sequence[Any]) -> None:
    """Forbid in-place writes to an output that is a view of an input.

    The gradient of such a write would reach the input without passing the user's backward.
    """
    for x in args:
        if isinstance(x, Tensor) and x._storage is y._storage:
            y._base, y._base_edge = x if x._base is None else x._base, UNTRACKED


def _metas(values: Sequence[Any]) -> tuple[Meta | None, ...]:
    return tuple(x._meta if isinstance(x, Tensor) else None for x in values)


class _NoSecondGradient(Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Tensor:
        raise RuntimeError("cannot differentiate twice a backward that is @once_differentiable")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a Function's backward, so that differentiating it again raises an error."""

    def refusing(grad: Any) -> Any:
        if not (thread.modes.grad_enabled and isinstance(grad, Tensor)):
            return grad
        return _NoSecondGradient.apply(grad.detach().requires_grad_())

    @functools.wraps(backward)
    def wrapper(ctx: FunctionCtx, *grads: Any) -> Any:
        with switched(grad_enabled=False):
            results = backward(ctx, *grads)
        return tuple(map(refusing, results)) if isinstance(results, tuple) else refusing(results)

    return wrapper
