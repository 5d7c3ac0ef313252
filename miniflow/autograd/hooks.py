"""Functions that see, and may replace, a tensor's gradient during backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Self

from miniflow.autograd.start import accumulate_grad
from miniflow.core.methods import attach, method
from miniflow.core.tensor import Tensor

Hooks = dict[object, Callable[..., Any]]

_RETAIN = "retain_grad"  # the key of the hook that keeps a gradient


class RemovableHandle:
    """Takes a hook away again, on `remove()` or at the end of a `with` block."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self.id = hooks, object()

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _hooks_of(name: str, x: Tensor) -> Hooks:
    """A leaf holds its own hooks. Other hooks sit on the node, and so outlive their tensor."""
    edge = x._gradient_edge()
    if edge is None:
        raise RuntimeError(f"{name}: the tensor does not require grad")
    target, index = edge
    if isinstance(target, Tensor):
        if target._hooks is None:
            target._hooks = {}
        return target._hooks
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
    if _RETAIN in hooks:  # what is retained is the gradient after every hook
        hooks[_RETAIN] = hooks.pop(_RETAIN)
    return handle


@method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook(self)` in each backward, once this leaf's `.grad` is complete."""
    if not (self.is_leaf and self.requires_grad):
        raise RuntimeError("register_post_accumulate_grad_hook: expected a leaf that requires grad")
    handle = RemovableHandle(hooks := _accumulation_hooks_of(self))
    hooks[handle.id] = hook
    return handle


def set_last_accumulation_hook(leaf: Tensor, key: object, hook: Callable[[Tensor], None]) -> None:
    """Have `hook` run after the leaf's other such hooks, in place of any that had this key."""
    hooks = _accumulation_hooks_of(leaf)
    hooks.pop(key, None)
    hooks[key] = hook


def _accumulation_hooks_of(leaf: Tensor) -> Hooks:
    if leaf._accumulation_hooks is None:
        leaf._accumulation_hooks = {}
    return leaf._accumulation_hooks


@method
def retain_grad(self: Tensor) -> None:
    """Have backward fill `.grad` although this is not a leaf: the gradient of its value now."""
    hooks, reference = _hooks_of("retain_grad", self), weakref.ref(self)

    def retain(grad: Tensor) -> None:
        if (x := reference()) is not None:
            accumulate_grad(x, grad, is_shared=True)

    if not self.is_leaf:
        hooks[_RETAIN] = retain


def _retains_grad(self: Tensor) -> bool:
    return not self.is_leaf and _RETAIN in _hooks_of("retains_grad", self)


attach("retains_grad", property(_retains_grad))
