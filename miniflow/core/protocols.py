"""What layers on either side of the compiler know of one another.

The layers below `lazy` reach the compiler as a `Tracer`. The compiler recognises the objects of the
layers above it by the three base classes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from miniflow.base import devices
from miniflow.core.call import Call
from miniflow.core.live import Live
from miniflow.core.node import Edge, Node
from miniflow.core.tensor import Tensor
from miniflow.runtime.plan import BoundPlan


class ModuleBase:
    """A trace depends on all the attributes of a module."""

    _member_tables: ClassVar[tuple[str, ...]]  # dicts whose entries users see as attributes


class OptimizerBase:
    """The numbers in an optimizer's groups and state change at every step, so they stay live."""

    param_groups: list[dict[str, Any]]
    state: dict[Tensor, Any]


class SchedulerBase:
    """A trace depends on those attributes of a scheduler that the user's code reads."""


class Tracer(Protocol):
    """Takes the place of launching while a graph is built. See lazy/compiler.py."""

    region: object  # the checkpointed call that is running, if any
    accumulates: bool  # `build` runs again before the optimizer reads the gradients

    @property
    def backward_calls(self) -> int:
        """How many have been traced, not counting those that only ask for some gradients."""

    def trace(self, call: Call, operands: Sequence[Any], node: Node | None) -> list[Any]: ...

    def cell_of(self, tensor: Tensor) -> Any:
        """Meet a tensor. Needed where it gets a gradient, but ops see only its `detach()`."""

    def live(self, source: Callable[[], Any], kind: type) -> Live:
        """A number that every replay takes afresh from one call of `source`."""

    def literal(self, tensor: Tensor) -> Tensor:
        """Take note that nothing else holds this tensor, so its values never change."""

    def constant(self, tensor: Tensor, reader: str) -> Tensor:
        """The tensor's value, if no replay can change it. Otherwise raises TracingError."""

    def before_backward(
        self, roots: list[Edge], grads: list[Tensor], wanted: list[Edge]
    ) -> tuple[list[Edge], list[Tensor]]:
        """Rewrite the forward ops to fused ones, and return what to start the walk with."""

    def before_autograd_changes(self, x: Tensor) -> None:
        """The tensor is about to get another `.grad`, or another history."""

    def watch(self, thing: object) -> None:
        """A module or an optimizer is in use, so the graph depends on its attributes."""

    def follow(self, function: Callable[..., Any], name: str) -> None:
        """The function is about to run, so the graph depends on whatever it can read."""

    def begin_training(self, scale_loss: Callable[[Tensor], Tensor]) -> None:
        """The graph is a whole training step: each `.grad` starts as None, and is gone after it."""


class Profiler(Protocol):
    """Launches in the backends' stead. See tools/profiler.py."""

    def launch(self, device: devices.device, launches: Sequence[BoundPlan]) -> None: ...
