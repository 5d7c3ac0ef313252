"""`miniflow.compile`: PyTorch's way into lazy mode."""

from __future__ import annotations

import copy
import functools
import os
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
    """Return a module or function that computes the same as `model`, but in lazy mode.

    The first call is traced and compiled, and later calls replay it. Eager code can call
    `backward()` through the result.

    Code that reads a tensor's value runs eagerly, and the modules that it calls are compiled
    instead; with `fullgraph=True` it raises. A shape is compiled once it recurs, or with
    `dynamic=False` at once. `backend`, `mode` and `options` tune PyTorch's compiler, and change
    nothing here. The result has `debug(level)` and `report(path)`, as an `nn.Graph` does.

    >>> norm = flow.compile(lambda x: (x * x).sum(-1).sqrt())  # one kernel
    >>> norm(flow.tensor([[3.0, 4.0], [6.0, 8.0]]))
    tensor([ 5., 10.])
    """
    require(backend in _BACKENDS, f"compile: backend must be one of {_BACKENDS}, got {backend!r}")
    require(mode in _MODES, f"compile: mode must be one of {_MODES}, got {mode!r}")
    again = functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, disable=disable)
    if model is None:
        return again
    if not callable(model):
        raise TypeError(f"compile: expected a module or a function, got {type(model).__name__}")
    if disable:
        return model
    name = getattr(model, "__name__", type(model).__name__)
    lazy = LazyFunction(model, name, Options(), differentiable=True)
    lazy.is_whole, lazy.always_traces = fullgraph, dynamic is False
    tools: dict[str, Callable[..., Any]]
    tools = {"debug": lazy.debug, "report": functools.partial(report, lazy)}
    if isinstance(model, Module):
        # The twin's class holds `lazy` until the cycle collector runs, so __del__ frees the traces.
        members = {name: staticmethod(x) for name, x in tools.items() if not hasattr(model, name)}
        return twin(model, lazy, again, __del__=lambda self: lazy.forget(), **members)

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return lazy(*args, **kwargs)

    vars(compiled).update(tools)
    return compiled


def report(
    lazy: LazyFunction, path: str | os.PathLike[str] | None = None, /, *args: Any, **kwargs: Any
) -> Any:
    """Make the page that `Graph.report` describes."""
    from miniflow.tools.report import write_report

    return write_report(path, lazy, (args, kwargs) if args or kwargs else None)


def twin(
    module: Module, call: Callable[..., Any], again: Callable[[Module], Module], /, **members: Any
) -> Module:
    """A second object of the module's class, which shares its attributes but whose call is `call`.

    A deep copy of the twin copies the module, and passes that copy to `again` to get its twin.
    """
    members |= {
        "__call__": staticmethod(call),
        "_orig_mod": property(lambda self: module),
        "__deepcopy__": lambda self, memo: again(copy.deepcopy(module, memo)),
    }
    made: Module = object.__new__(type(type(module).__name__, (type(module),), members))
    object.__setattr__(made, "__dict__", vars(module))
    return made
