"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base.errors import require
from miniflow.ops.optimizer_updates import SgdUpdate
from miniflow.optim.builtin import FusedOptimizer, check_settings
from miniflow.optim.optimizer import Group, ParamsT

__all__ = ["SGD"]


class SGD(FusedOptimizer):
    """Stochastic gradient descent, with optional momentum and weight decay.

    One fused op always updates a whole group, so `foreach` and `fused` have no effect.

    >>> w = flow.tensor([1.0, 2.0], requires_grad=True)
    >>> optimizer = flow.optim.SGD([w], lr=0.25)
    >>> (w * w).sum().backward()
    >>> optimizer.step()
    >>> w.tolist()
    [0.5, 1.0]
    """

    _op = SgdUpdate

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        check_settings("SGD", differentiable, lr=lr, momentum=momentum, weight_decay=weight_decay)
        require(
            not nesterov or (momentum > 0 and dampening == 0),
            f"SGD: nesterov needs a momentum and no dampening, got {momentum=} and {dampening=}",
        )
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _settings(self, group: Group) -> tuple[Sequence[float], bool]:
        return (group["momentum"], group["dampening"], 0.0), group["nesterov"]
