"""The base class of schedulers, and those that are made of others."""

from __future__ import annotations

import bisect
import copy
from collections.abc import Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.core.protocols import SchedulerBase
from miniflow.optim.optimizer import Optimizer

__all__ = ["ChainedScheduler", "LRScheduler", "SequentialLR"]


class LRScheduler(SchedulerBase):
    """Subclass it and write `get_lr`. `last_epoch` counts the calls of `step`."""

    _is_initial = False  # during the step that sets the first rate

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
        """Each group's rate at `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that the last `step` set."""
        return self._last_lr

    def step(self) -> None:
        """Move on by one, and write each group's "lr"."""
        self._step_count += 1
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer, which has a state_dict of its own."""
        return {key: copy.copy(value) for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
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
    """A setting that is given once, or as a list with one for each param group."""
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
    """Steps all its schedulers, in order."""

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
    """One scheduler after another. At each milestone the next begins, from the initial rate."""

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
