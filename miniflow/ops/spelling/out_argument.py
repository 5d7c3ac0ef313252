"""Adds `out=` and `layout=` to the top-level functions. `out` receives a copy of the result."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.ops.dlpack import refuse_foreign
from miniflow.ops.inplace import is_recorded
from miniflow.ops.spelling.storages import strided

_CREATORS = ("miniflow.ops.creation", "miniflow.ops.random")


def add_out_arguments(namespace: dict[str, Any]) -> None:
    """Replace the functors in a module's namespace by functions that also take `out=`."""
    for name, value in namespace.items():
        if inspect.isfunction(value) and value.__module__.startswith("miniflow.ops."):
            if value.__module__ in _CREATORS:
                value = _with_layout(name, value)
            namespace[name] = function = _with_out(name, value)
            function.__module__, function.__qualname__ = namespace["__name__"], name  # for pickle


def _with_out(name: str, functor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(functor)
    def function(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        try:
            result = functor(*args, **kwargs)
        except AttributeError:
            refuse_foreign(name, args)
            raise
        return result if out is None else _deliver(name, result, out)

    return function


def _with_layout(name: str, functor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(functor)
    def function(*args: Any, layout: Any = None, **kwargs: Any) -> Any:
        if layout is not None and layout is not strided:
            raise ArgumentError(f"{name}: the only layout is strided, got {layout!r}")
        return functor(*args, **kwargs)

    return function


def _deliver(name: str, result: Any, out: Any) -> Any:
    results, targets = (x if isinstance(x, tuple | list) else [x] for x in (result, out))
    if len(results) != len(targets) or not all(isinstance(x, Tensor) for x in (*results, *targets)):
        raise TypeError(f"{name}: out= must have a tensor for each tensor that is returned")
    require(not is_recorded(*results, *targets), f"{name}: out= has no gradient; use no_grad()")
    for x, target in zip(results, targets):
        fits = target.shape == x.shape or not target.numel()
        fits = fits and x.dtype._kind <= target.dtype._kind
        require(fits, f"{name}: the result is {x._meta}, and does not fit in out={target._meta}")
    for x, target in zip(results, targets):
        if target.shape != x.shape:  # an empty tensor grows to fit
            target.data = target.new_empty(x.shape)
        target.copy_(x)
    return result._make(targets) if hasattr(result, "_make") else out
