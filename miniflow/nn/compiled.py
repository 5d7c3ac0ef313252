"""`miniflow.compile`: PyTorch's way into lazy mode."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import require
from miniflow.lazy.function import LazyFunction
from miniflow.lazy.pipeline import Options
from miniflow.nn.modules.module import Module

__all__ = ["compile"]

_BACKENDS = ("inductor", "cudagraphs", "aot_eager", "eager")
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
) -> Any:
    """A module or function that does the same in lazy mode. Eager code can differentiate it.

    `fullgraph`, `dynamic`, `backend`, `mode` and `options` tune PyTorch's compiler, and change
    nothing here: the whole call is always one graph, traced again for each new shape.
    """
    require(backend in _BACKENDS, f"compile: backend must be one of {_BACKENDS}, got {backend!r}")
    require(mode in _MODES, f"compile: mode must be one of {_MODES}, got {mode!r}")
    if model is None:
        return functools.partial(compile, disable=disable)
    if not callable(model):
        raise TypeError(f"compile: expected a module or a function, got {type(model).__name__}")
    if disable:
        return model
    name = getattr(model, "__name__", type(model).__name__)
    lazy = LazyFunction(model, name, Options(), differentiable=True)
    if isinstance(model, Module):
        return _twin(model, lazy)

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return lazy(*args, **kwargs)

    return compiled


def _twin(module: Module, lazy: LazyFunction) -> Module:
    """An object of the module's class, with the very same attributes, whose call is `lazy`."""
    members = {
        "__call__": staticmethod(lazy),
        "__del__": lambda self: lazy.executables.clear(),  # its class lives on until a collection
        "_orig_mod": property(lambda self: module),
        "__deepcopy__": lambda self, memo: compile(copy.deepcopy(module, memo)),
    }
    twin: Module = object.__new__(type(type(module).__name__, (type(module),), members))
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
