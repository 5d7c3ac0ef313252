"""Functions with which user code queries or controls tracing, named as in `torch.compiler`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import type_name
from miniflow.core.modes import switched, thread
from miniflow.jit import Marked
from miniflow.nn.compiled import twin
from miniflow.nn.modules.module import Module

__all__ = ["allow_in_graph", "disable", "is_compiling"]


def allow_in_graph(fn: Marked) -> Marked:
    """Return `fn` unchanged: the tracer runs any Python, and records the ops that it calls."""
    return fn


def disable(
    fn: Callable[..., Any] | None = None, recursive: bool = True, *, reason: str | None = None
) -> Any:
    """Mark a function, a module or a class of modules as code that `compile` must run eagerly.

    With `recursive=False`, the modules that it calls may still be compiled. Calling marked code
    inside an `nn.Graph`, or under `fullgraph=True`, is an error.
    """
    again = functools.partial(disable, recursive=recursive, reason=reason)
    if fn is None:
        return again
    if not callable(fn):
        raise TypeError(f"disable: expected a function or a module, got {type_name(fn)}")
    if isinstance(fn, type):
        setattr(fn, "__call__", again(fn.__call__))  # noqa: B010
        return fn
    name = getattr(fn, "__name__", type(fn).__name__)

    def eager(*args: Any, **kwargs: Any) -> Any:
        if tracer := thread.modes.tracer:
            why = f": {reason}" if reason else ""
            tracer.refuse(f"{name} is marked with compiler.disable{why}")
        with switched(compiled_part=None if recursive else thread.modes.compiled_part):
            return fn(*args, **kwargs)

    return twin(fn, eager, again) if isinstance(fn, Module) else functools.wraps(fn)(eager)


def is_compiling() -> bool:
    """Whether this thread is tracing an `nn.Graph` or a `compile`d call."""
    return thread.modes.tracer is not None
