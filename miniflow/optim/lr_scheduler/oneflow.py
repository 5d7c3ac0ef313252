"""The schedules that OneFlow has and PyTorch lacks. Their `last_step` is `last_epoch`."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.optim.lr_scheduler.base import LRScheduler, _Compound, _restart
from miniflow.optim.lr_scheduler.schedules import ConstantLR, _falling_cosine
from miniflow.optim.optimizer import Optimizer

__all__ = ["CosineDecayLR", "WarmUpLR", "WarmupLR"]


class CosineDecayLR(LRScheduler):
    """Lowers the rate along half a cosine, to `alpha` times the initial rate at `decay_steps`.

    The rate then stays at that value.
    """

    def __init__(
        self, optimizer: Optimizer, decay_steps: int, alpha: float = 0.0, last_step: int = -1
    ) -> None:
        require(decay_steps > 0, f"CosineDecayLR: decay_steps must be positive, got {decay_steps}")
        self.decay_steps, self.alpha = decay_steps, alpha
        super().__init__(optimizer, last_step)

    def get_lr(self) -> list[float]:
        height = _falling_cosine(min(self.last_epoch / self.decay_steps, 1))
        return [base * (self.alpha + (1 - self.alpha) * height) for base in self.base_lrs]


class WarmUpLR(_Compound):
    """Warms up from `warmup_factor` times the initial rate, and then follows another scheduler.

    The warm-up replaces that scheduler's first `warmup_iters` steps or, with `warmup_prefix`, comes
    before them. The method "constant" holds the starting rate, and "linear" rises to the rate that
    follows the warm-up.
    """

    def __init__(
        self,
        scheduler_or_optimizer: LRScheduler | Optimizer,
        warmup_factor: float = 1 / 3,
        warmup_iters: int = 5,
        warmup_method: str = "linear",
        warmup_prefix: bool = False,
        last_step: int = -1,
    ) -> None:
        is_known = warmup_method in ("linear", "constant")
        require(is_known, f"WarmUpLR: expected 'linear' or 'constant', got {warmup_method!r}")
        is_valid = 0 <= warmup_factor <= 1
        require(is_valid, f"WarmUpLR: warmup_factor must be in [0, 1], got {warmup_factor}")
        require(warmup_iters >= 0, f"WarmUpLR: warmup_iters must be at least 0, got {warmup_iters}")
        given = scheduler_or_optimizer
        super().__init__(None, [given if isinstance(given, LRScheduler) else ConstantLR(given, 1)])
        self.warmup_factor, self.warmup_iters = warmup_factor, warmup_iters
        self.warmup_method, self.warmup_prefix = warmup_method, warmup_prefix
        self._initial_step()
        for _ in range(last_step + 1):
            self.step()

    def step(self) -> None:
        self.last_epoch += 1
        (scheduler,) = self._schedulers
        if self.last_epoch > self.warmup_iters:
            scheduler.step()
        rates = scheduler.get_last_lr()
        if self.last_epoch < self.warmup_iters:
            progress = self.last_epoch / self.warmup_iters if self.warmup_method == "linear" else 0
            starts = (base * self.warmup_factor for base in self.base_lrs)
            rates = [start + (end - start) * progress for start, end in zip(starts, rates)]
        self._set_rates(rates)

    def _initial_step(self) -> None:
        """Advance the inner scheduler to the step at which it takes over. It waits there."""
        (scheduler,) = self._schedulers
        self._set_rates(self.base_lrs)
        _restart(scheduler)
        for _ in range(0 if self.warmup_prefix else self.warmup_iters):
            scheduler.step()
        self.last_epoch = -1
        self.step()


WarmupLR = WarmUpLR
