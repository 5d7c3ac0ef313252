"""Functions that run around a module's forward and backward."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from miniflow.autograd.function import Function
from miniflow.autograd.hooks import RemovableHandle
from miniflow.core.modes import is_grad_enabled
from miniflow.core.tensor import Tensor

Hook: TypeAlias = Callable[..., Any]
Hooks: TypeAlias = OrderedDict[object, Any]


def add_hook(hooks: Hooks, hook: Any, prepend: bool = False) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    hooks.move_to_end(handle.id, last=not prepend)
    return handle


class ForwardHook(NamedTuple):
    function: Hook
    with_kwargs: bool
    always_call: bool = False

    def __call__(self, module: Any, args: Any, kwargs: dict[str, Any], *output: Any) -> Any:
        return self.function(module, args, *[kwargs] * self.with_kwargs, *output)


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output, waiting = None, list(module._forward_hooks.values())
    try:
        for hook in list(module._forward_pre_hooks.values()):
            if (changed := hook(module, args, kwargs)) is not None:
                args, kwargs = changed if hook.with_kwargs else (_as_tuple(changed), kwargs)
        watch = _BackwardWatch(module)
        args = watch.inputs(args)
        output = module.forward(*args, **kwargs)
        while waiting:
            if (changed := waiting.pop(0)(module, args, kwargs, output)) is not None:
                output = changed
    except Exception:
        for hook in waiting:
            if hook.always_call:
                hook(module, args, kwargs, output)
        raise
    return watch.outputs(output)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Tap(Function):
    """An identity op whose backward hands all the gradients to `swap`, which may replace them."""

    @staticmethod
    def forward(ctx: Any, swap: Hook, *values: Any) -> tuple[Any, ...]:
        ctx.swap = swap
        ctx.set_materialize_grads(False)
        return values

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.swap(grads)


def _needs_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad


def _tapped(swap: Hook, values: tuple[Any, ...]) -> tuple[Any, ...]:
    taps = _Tap.apply(swap, *(x if _needs_grad(x) else None for x in values))
    return tuple(x if tap is None else tap for x, tap in zip(values, taps))


class _BackwardWatch:
    """Runs a module's backward hooks for one call.

    A `_Tap` on the outputs runs the pre-hooks, and a `_Tap` on the inputs runs the other hooks.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.pre_hooks = list(module._backward_pre_hooks.values())
        self.hooks = list(module._backward_hooks.values())
        self.is_active = is_grad_enabled() and bool(self.pre_hooks or self.hooks)
        self.input_needs: list[bool] = []
        self.grad_output: tuple[Any, ...] | None = None

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self.input_needs = list(map(_needs_grad, args))
        return _tapped(self._after, args) if self.is_active and self.hooks else args

    def outputs(self, output: Any) -> Any:
        if not self.is_active:
            return output
        taps = _tapped(self._before, _as_tuple(output))
        return getattr(output, "_make", tuple)(taps) if isinstance(output, tuple) else taps[0]

    def _run(self, hooks: list[Hook], grads: tuple[Any, ...], *more: Any) -> tuple[Any, ...]:
        for hook in hooks:
            if (changed := hook(self.module, grads, *more)) is not None:
                if len(_as_tuple(changed)) != len(grads):
                    counts = f"{len(grads)} gradients, got {len(_as_tuple(changed))}"
                    raise RuntimeError(f"a backward hook must return None or {counts}")
                grads = _as_tuple(changed)
        return grads

    def _before(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        self.grad_output = grads = self._run(self.pre_hooks, grads)
        if not any(self.input_needs):  # no gradient will reach the tap on the inputs
            self._after((None,) * len(self.input_needs))
        return grads

    def _after(self, grads: tuple[Any, ...]) -> tuple[Any, ...]:
        grad_output, self.grad_output = self.grad_output, None
        return grads if grad_output is None else self._run(self.hooks, grads, grad_output)
