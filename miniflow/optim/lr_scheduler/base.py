"""The base class of schedulers, and the schedulers that combine several others."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.optim.optimizer import Optimizer

__all__ = ["ChainedScheduler", "LRScheduler", "SequentialLR"]


class LRScheduler:
    """The base class of learning-rate schedulers. A subclass defines `get_lr`.

    Call `step` after the optimizer's own step. `last_epoch` counts those calls.
    """

    _is_initial = False  # True during the step that sets the first rate

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self.optimizer = checked_optimizer(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", group["lr"])
            elif "initial_lr" not in group:
                raise KeyError(f"to resume at last_epoch, param group {number} needs 'initial_lr'")
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def get_lr(self) -> list[float]:
        """Compute the learning rate of each parameter group, for the step `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The learning rates that the last `step` set, one for each parameter group."""
        return self._last_lr

    def step(self) -> None:
        """Advance the schedule by one step, and set the "lr" of each parameter group."""
        self._step_count += 1
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's attributes, except the optimizer, which is saved separately."""
        return {key: copy.copy(value) for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. The optimizer's own state dict holds the rates."""
        vars(self).update({key: copy.copy(value) for key, value in state_dict.items()})

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _rates(self, factor: float = 1) -> list[float]:
        return [group["lr"] * factor for group in self.optimizer.param_groups]


def checked_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs an Optimizer, got {type(optimizer).__name__}")
    return optimizer


def for_each_group(optimizer: Optimizer, name: str, value: Any) -> list[Any]:
    """Return one value for each param group, from a list of them or from a single value."""
    count = len(checked_optimizer(optimizer).param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    require(len(values) == count, f"expected {count} values of {name}, got {len(values)}")
    return values


class _Compound(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Sequence[LRScheduler]) -> None:
        name = type(self).__name__
        require(schedulers, f"{name}: expected at least one scheduler, got none")
        self.optimizer = checked_optimizer(optimizer or schedulers[0].optimizer)
        for scheduler in schedulers:
            require(scheduler.optimizer is self.optimizer, f"{name}: expected one optimizer")
            require(
                hasattr(scheduler, "base_lrs"), f"{name} cannot hold {type(scheduler).__name__}"
            )
        self._schedulers = list(schedulers)
        self.base_lrs, self._last_lr = list(schedulers[0].base_lrs), self._rates()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})


class ChainedScheduler(_Compound):
    """Steps all of its schedulers at every step, in order, so that their effects combine."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(optimizer, schedulers)
        self.last_epoch = 0

    def step(self) -> None:
        self.last_epoch += 1
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self.last_epoch = 0
        for scheduler in self._schedulers:
            _restart(scheduler)
        self._last_lr = self._rates()


class SequentialLR(_Compound):
    """Runs one scheduler after another. At each milestone the next starts from the initial rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, schedulers)
        counts = f"{len(schedulers) - 1} milestones, got {len(milestones)}"
        require(len(milestones) == len(schedulers) - 1, f"SequentialLR: expected {counts}")
        self._milestones = list(milestones)
        self._initial_step()
        for _ in range(last_epoch + 1):
            self.step()

    def step(self) -> None:
        self.last_epoch += 1
        scheduler = self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            self._set_rates(scheduler.base_lrs)
            _restart(scheduler)
        else:
            scheduler.step()
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self.last_epoch = -1
        self.step()


def _restart(scheduler: LRScheduler) -> None:
    scheduler.last_epoch = -1
    scheduler._initial_step()
