"""Running averages of a model's weights."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.core.modes import no_grad
from miniflow.core.tensor import Tensor
from miniflow.nn.modules.batchnorm import _BatchNorm
from miniflow.nn.modules.module import Module
from miniflow.ops.creation import zeros

__all__ = [
    "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn",
    "get_swa_multi_avg_fn", "update_bn",
]  # fmt: skip

# Both kinds of function take the average, the current value, and the number of updates so far.
Average: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
AverageInPlace: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def get_swa_avg_fn() -> Average:
    """Return an `avg_fn` that keeps the plain mean of all the values so far."""
    return lambda average, current, count: average + (current - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """Return an `avg_fn` for an exponential moving average, with weight `decay` on the past."""
    require(0 <= decay <= 1, f"decay must be in [0, 1], got {decay}")
    return lambda average, current, count: average + (current - average) * (1 - decay)


def _in_place(average: Average) -> AverageInPlace:
    @no_grad()
    def update(averages: Sequence[Tensor], currents: Sequence[Tensor], count: Tensor) -> None:
        for ours, theirs in zip(averages, currents, strict=True):
            ours.copy_(average(ours, theirs, count.to(ours.device)))

    return update


def get_swa_multi_avg_fn() -> AverageInPlace:
    """Return a `multi_avg_fn` that does what `get_swa_avg_fn` does, in place on lists."""
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> AverageInPlace:
    """Return a `multi_avg_fn` that does what `get_ema_avg_fn` does, in place on lists."""
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """Holds a copy of a model, as `module`, whose weights are a running average of the model's.

    The default is the plain mean. Buffers are averaged with `use_buffers`, and otherwise copied at
    each update.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: devices.DeviceLike | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: AverageInPlace | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        require(not (avg_fn and multi_avg_fn), "AveragedModel: give avg_fn or multi_avg_fn")
        self.module = copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", zeros((), dtype=dtypes.int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        """Add the model's current weights to the average."""
        weights: list[Any] = list(zip(self.module.parameters(), model.parameters(), strict=True))
        buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
        averaged, copied = (weights + buffers, []) if self.use_buffers else (weights, buffers)
        if not self.n_averaged:
            averaged, copied = [], weights + buffers
        for ours, theirs in copied:
            ours.copy_(theirs)
        if averaged:
            update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
            averages = [ours.detach() for ours, _ in averaged]
            currents = [theirs.detach().to(ours.device) for ours, theirs in averaged]
            update(averages, currents, self.n_averaged)
        self.n_averaged += 1


@no_grad()
def update_bn(
    loader: Iterable[Any], model: Module, device: devices.DeviceLike | None = None
) -> None:
    """Recompute the running statistics of the model's batch norms, in one pass over `loader`.

    If a batch is a list or a tuple, its first item is the model's input.
    """
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    was_training = model.training
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        model.train()
        for batch in loader if momenta else ():
            model((batch[0] if isinstance(batch, list | tuple) else batch).to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)
