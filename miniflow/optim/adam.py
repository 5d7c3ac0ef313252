"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base.errors import require
from miniflow.ops.optimizer_updates import AdamUpdate
from miniflow.optim.builtin import FusedOptimizer, check_settings
from miniflow.optim.optimizer import Group, ParamsT

__all__ = ["Adam", "AdamW"]


class Adam(FusedOptimizer):
    """The Adam optimizer. Its weight decay is added to the gradient, unlike that of `AdamW`.

    The update is always fused and never waits for the device, so `foreach`, `capturable` and
    `fused` have no effect.
    """

    _op = AdamUpdate

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        name = type(self).__name__
        check_settings(name, differentiable, lr=lr, eps=eps, weight_decay=weight_decay)
        if isinstance(betas, int | float):
            raise TypeError(f"{name}: betas must be a pair, such as (0.9, 0.999), got {betas}")
        are_decays = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
        require(are_decays, f"{name}: betas must be two numbers in [0, 1), got {betas}")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        moments = ("exp_avg", "exp_avg_sq")
        return (*moments, "max_exp_avg_sq") if group["amsgrad"] else moments

    def _settings(self, group: Group) -> tuple[Sequence[float], bool]:
        return (*group["betas"], group["eps"]), group["decoupled_weight_decay"]


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the parameters directly.

    The first step moves each element by about `lr`, whatever the size of its gradient:

    >>> w = flow.tensor([1.0, 20.0], requires_grad=True)
    >>> optimizer = flow.optim.AdamW([w], lr=0.1, weight_decay=0.0)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.detach()
    tensor([ 0.9000, 19.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            differentiable=differentiable,
            decoupled_weight_decay=True,
        )
