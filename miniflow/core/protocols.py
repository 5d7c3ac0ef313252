"""Interfaces that let the layers above and below the compiler work with it without importing it.

Dispatch, autograd and the ops lie below `lazy`, and see the compiler only as a `Tracer`. Modules
and optimizers lie above `lazy`, and the compiler recognises them by ModuleBase and OptimizerBase.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from miniflow.base import devices
from miniflow.core.call import Call
from miniflow.core.live import Live
from miniflow.core.node import Edge, Node
from miniflow.core.tensor import Tensor
from miniflow.runtime.plan import BoundPlan


class ModuleBase:
    """The base class of nn.Module. A trace depends on the attributes that it uses of a module."""

    _is_temporary = False  # it was built inside a compiled call, so each call may build a new one
    _member_tables = ("_parameters", "_buffers", "_modules")  # users see their items as attributes


class OptimizerBase:
    """The base class of optimizers. In a trace, the numbers in their groups and state are live."""

    param_groups: list[dict[str, Any]]
    state: dict[Tensor, Any]


class Tracer(Protocol):
    """Records ops instead of launching them while a graph is traced. See lazy/compiler.py."""

    region: object  # the checkpointed call that is running, if any
    accumulates: bool  # gradients accumulate: `build` runs again before the optimizer's step

    @property
    def backward_calls(self) -> int:
        """How many backward calls were traced, not counting those that ask for some gradients."""

    def trace(self, call: Call, operands: Sequence[Any], node: Node | None) -> list[Any]: ...

    def cell_of(self, tensor: Tensor) -> Any:
        """Register a tensor with the trace, and return the cell that stands in for its storage.

        Call it for a tensor that gets a gradient although ops see only its `detach()`.
        """

    def live(self, source: Callable[[], Any], kind: type) -> Live:
        """A live number, which every replay gets anew by calling `source` once."""

    def literal(self, tensor: Tensor) -> Tensor:
        """Make a constant of a tensor that nothing else holds, so that its values never change."""

    def constant(self, tensor: Tensor, reader: str) -> Tensor:
        """The tensor's real values, if they are the same in every replay; else TracingError."""

    def before_backward(self, roots: list[Edge], wanted: list[Edge]) -> list[Edge]:
        """Rewrite the forward ops into fused ops, and return the edges that backward starts at."""

    def before_autograd_changes(self, x: Tensor) -> None:
        """Called before the tensor's `.grad`, history or `requires_grad` changes."""

    def before_hooks_change(self, x: Tensor, hooks: dict[Any, Any]) -> None:
        """Called before a hook is added to `hooks`, which is one of a leaf's tables of hooks."""

    def refuse(self, message: str) -> NoReturn:
        """Raise TracingError. The trace fails even if the traced code catches the error."""

    def before_reading_grad(self, x: Tensor) -> None:
        """Called before Python code reads the tensor's `.grad`."""

    def before_rebinding(self, x: Tensor) -> None:
        """Called before an assignment to `.data` gives the tensor other memory."""

    def watch(self, thing: object) -> None:
        """Make the trace depend on the attributes of a module, an optimizer or a graph in use."""

    def watch_callable(self, function: object, name: str) -> None:
        """Make the trace depend on what a callable holds, such as a partial's arguments."""

    def begin_training(self) -> None:
        """Declare a whole training step: each `.grad` starts as None, and is dropped at the end."""


class Profiler(Protocol):
    """Launches plans in place of the backend, in order to time them. See tools/profiler.py."""

    def launch(self, device: devices.device, launches: Sequence[BoundPlan]) -> None: ...
