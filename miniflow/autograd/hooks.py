"""Tensor hooks: functions that see, and may replace, a tensor's gradient during backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

from miniflow.autograd.start import accumulate_grad
from miniflow.core.methods import attach, method
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor

Hooks = dict[object, Callable[..., Any]]

_RETAIN = "retain_grad"  # the key of the hook that keeps a gradient


class RemovableHandle:
    """A registered hook. The hook is removed by `remove()`, or at the end of a `with` block."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self.id = hooks, object()

    def remove(self) -> None:
        """Unregister the hook. A second call does nothing."""
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks_of(name: str, x: Tensor) -> Hooks:
    """The hooks of `x`. A leaf holds its own. Other hooks are on the node, and outlive `x`."""
    edge = x._gradient_edge()
    if edge is None:
        raise RuntimeError(f"{name}: the tensor does not require grad, so it never gets a gradient")
    target, index = edge
    if isinstance(target, Tensor):
        if target._hooks is None:
            target._hooks = {}
        return _about_to_change(target, target._hooks)
    if target.hooks is None:
        target.hooks = {}
    return target.hooks.setdefault(index, {})


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(gradient)` in each backward. A tensor that it returns replaces the gradient."""
    if not callable(hook):
        raise TypeError(f"register_hook: expected a function, got {type(hook).__name__}")
    hooks = _hooks_of("register_hook", self)
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    if _RETAIN in hooks:  # retain_grad must run last, to keep the gradient after all hooks
        hooks[_RETAIN] = hooks.pop(_RETAIN)
    return handle


@method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(self)` in each backward, once this leaf's `.grad` is complete."""
    if not (self.is_leaf and self.requires_grad):
        raise RuntimeError("register_post_accumulate_grad_hook: expected a leaf that requires grad")
    handle = RemovableHandle(hooks := _about_to_change(self, _accumulation_hooks_of(self)))
    hooks[handle.id] = hook
    return handle


def set_last_accumulation_hook(leaf: Tensor, key: object, hook: Callable[[Tensor], None]) -> None:
    """Make `hook` the leaf's last post-accumulate hook, replacing any hook with the same key."""
    hooks = _accumulation_hooks_of(leaf)
    hooks.pop(key, None)
    hooks[key] = hook


def _accumulation_hooks_of(leaf: Tensor) -> Hooks:
    if leaf._accumulation_hooks is None:
        leaf._accumulation_hooks = {}
    return leaf._accumulation_hooks


def _about_to_change(leaf: Tensor, hooks: Hooks) -> Hooks:
    if tracer := thread.modes.tracer:
        tracer.before_hooks_change(leaf, hooks)
    return hooks


@method
def retain_grad(self: Tensor) -> None:
    """Have backward fill the `.grad` of this tensor even though it is not a leaf.

    The gradient is that of the tensor's current value, before any later in-place write.
    """
    hooks, reference = _hooks_of("retain_grad", self), weakref.ref(self)

    def retain(grad: Tensor) -> None:
        if (x := reference()) is not None:
            accumulate_grad(x, grad, is_shared=True)

    if not self.is_leaf:
        hooks[_RETAIN] = retain


def _retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad` was called on this tensor. It is False for a leaf."""
    return not self.is_leaf and _RETAIN in _hooks_of("retains_grad", self)


attach("retains_grad", property(_retains_grad))
