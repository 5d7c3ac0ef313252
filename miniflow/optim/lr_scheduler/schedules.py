"""PyTorch's schedules. Most compute a rate from the current one, so that they can be chained."""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from miniflow.base.errors import require
from miniflow.optim.lr_scheduler.base import LRScheduler, checked_optimizer, for_each_group
from miniflow.optim.optimizer import Optimizer

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "StepLR",
]

Factor = Callable[[int], float]


def _falling_cosine(progress: float) -> float:
    """From 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class LambdaLR(LRScheduler):
    """Sets the rate to the initial rate times `lr_lambda(step)`."""

    def __init__(
        self, optimizer: Optimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = for_each_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [
            base * factor(self.last_epoch) for base, factor in zip(self.base_lrs, self.lr_lambdas)
        ]

    def state_dict(self) -> dict[str, Any]:
        """Return the state. A plain function is not saved, but a callable's attributes are."""
        kept = [None if inspect.isroutine(f) else dict(vars(f)) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": kept}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for factor, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(factor).update(attributes)
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})


class MultiplicativeLR(LambdaLR):
    """Each step multiplies the rate by `lr_lambda(step)`."""

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        return [
            rate * factor(self.last_epoch) for rate, factor in zip(self._rates(), self.lr_lambdas)
        ]


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        require(step_size > 0, f"StepLR: step_size must be positive, got {step_size}")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._rates(self.gamma if is_due else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each milestone."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        # A state dict from PyTorch has the milestones in a Counter already.
        return self._rates(self.gamma ** Counter(self.milestones)[self.last_epoch])


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._rates(1 if self._is_initial else self.gamma)


class _Curve(LRScheduler):
    """Follows `_factor`: each step scales the rate by _factor(step) / _factor(step - 1)."""

    def _factor(self, step: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates(self._factor(0))
        if self._is_initial:
            return self._rates()
        now, before = self._factor(self.last_epoch), self._factor(self.last_epoch - 1)
        return self._rates(now / before) if before else [base * now for base in self.base_lrs]


class ConstantLR(_Curve):
    """Scales the rate by `factor` for the first `total_iters` steps, and then restores it."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 <= factor <= 1, f"ConstantLR: factor must be in [0, 1], got {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return self.factor if step < self.total_iters else 1


class LinearLR(_Curve):
    """Scales the rate by a factor that moves linearly from `start_factor` to `end_factor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(
            0 < start_factor <= 1, f"LinearLR: start_factor must be in (0, 1], got {start_factor}"
        )
        require(0 <= end_factor <= 1, f"LinearLR: end_factor must be in [0, 1], got {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        progress = min(step, self.total_iters) / max(self.total_iters, 1)
        return self.start_factor + (self.end_factor - self.start_factor) * progress


class PolynomialLR(_Curve):
    """Scales the initial rate by (1 - step / total_iters) ** power."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, step: int) -> float:
        return (1 - min(step, self.total_iters) / max(self.total_iters, 1)) ** self.power


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate along half a cosine, from the initial rate to `eta_min` at step `T_max`.

    >>> optimizer = flow.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    >>> scheduler = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=3)
    >>> for _ in range(3):
    ...     scheduler.step()
    ...     print(round(optimizer.param_groups[0]["lr"], 2))
    0.75
    0.25
    0.0
    """

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self._is_initial:
            return self._rates()
        # The constructor accepts 0, since a run of no steps never gets here.
        advice = "set it to the number of steps over which the rate should fall"
        require(self.T_max != 0, f"{type(self).__name__}: T_max must not be 0: {advice}")
        now, before = (_falling_cosine((self.last_epoch - k) / self.T_max) for k in (0, 1))
        floor = self.eta_min
        if (self.last_epoch - 1 - self.T_max) % (2 * self.T_max) == 0:  # rising from the floor
            return [rate + (base - floor) * now for rate, base in zip(self._rates(), self.base_lrs)]
        return [floor + (rate - floor) * now / before for rate in self._rates()]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Lowers the rate along half a cosine to `eta_min`, and then restarts from the initial rate.

    The first cycle lasts `T_0` steps, and each later cycle is `T_mult` times as long as the last.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            is_count = isinstance(value, int) and value > 0
            require(is_count, f"{type(self).__name__}: {name} must be a positive int, got {value}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Advance by one step, or jump to `epoch`, which may be a fraction."""
        position = self.last_epoch + 1 if epoch is None else epoch
        require(position >= 0, f"step: epoch must be at least 0, got {epoch}")
        self.last_epoch, self.T_i = math.floor(position), self.T_0
        self.T_cur = position % self.T_0 if self.T_mult == 1 else position
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())

    def get_lr(self) -> list[float]:
        height = _falling_cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below its start; the momentum does the opposite."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        require(total > 0, "OneCycleLR: give total_steps, or epochs and steps_per_epoch, above 0")
        require(0 <= pct_start <= 1, f"OneCycleLR: pct_start must be in [0, 1], got {pct_start}")
        is_known = anneal_strategy in ("cos", "linear")
        require(is_known, f"OneCycleLR: expected 'cos' or 'linear', got {anneal_strategy!r}")
        has_momentum = checked_optimizer(optimizer).defaults.keys() & {"momentum", "betas"}
        require(has_momentum or not cycle_momentum, "OneCycleLR: the optimizer has no momentum")
        self.total_steps, self.cycle_momentum = total, cycle_momentum
        self._is_linear = anneal_strategy == "linear"
        # Each phase's last step, and the keys of the rate and momentum that it ends at.
        rise = pct_start * total - 1
        back = [(2 * rise, "initial_lr", "max_momentum")] if three_phase else []
        self._phases = [(rise, "max_lr", "base_momentum"), *back]
        self._phases.append((total - 1, "min_lr", "max_momentum"))
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        columns = {name: for_each_group(optimizer, name, value) for name, value in given.items()}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: values[number] for name, values in columns.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        limit = self.total_steps
        require(step <= limit, f"OneCycleLR: stepped {step} times, but total_steps is {limit}")
        start, end = (0.0, "initial_lr", "max_momentum"), self._phases[0]
        for following in self._phases[1:]:
            if step > end[0]:
                start, end = end, following
        progress = (step - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1
        left = 1 - progress if self._is_linear else _falling_cosine(progress)
        rates = []
        for group in self.optimizer.param_groups:
            rates.append(left * group[start[1]] + (1 - left) * group[end[1]])
            momentum = left * group[start[2]] + (1 - left) * group[end[2]]
            if self.cycle_momentum and "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            elif self.cycle_momentum:
                group["momentum"] = momentum
        return rates


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        name = type(self).__name__
        require(factor < 1, f"{name}: factor must be below 1, got {factor}")
        require(mode in ("min", "max"), f"{name}: mode must be 'min' or 'max', got {mode!r}")
        is_known = threshold_mode in ("rel", "abs")
        require(is_known, f"{name}: threshold_mode must be 'rel' or 'abs', got {threshold_mode!r}")
        self.optimizer, self.min_lrs = optimizer, for_each_group(optimizer, "min_lr", min_lr)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode, self.eps = threshold, threshold_mode, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Record the metric's latest value, and lower the rate if the metric has stalled."""
        self.last_epoch += 1
        if self._improves(value := float(metrics)):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._rates()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            lowered = map(max, self._rates(self.factor), self.min_lrs)
            rates = [new if old - new > self.eps else old for old, new in zip(rates, lowered)]
        self._set_rates(rates)

    def _improves(self, value: float) -> bool:
        margin = self.threshold if self.mode == "max" else -self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value > bar if self.mode == "max" else value < bar
