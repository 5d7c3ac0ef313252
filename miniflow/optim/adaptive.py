"""Adadelta, Adagrad and RMSprop, in plain tensor ops. Their `foreach` flags have no effect."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.optim.builtin import BuiltinOptimizer, check_settings, move_towards
from miniflow.optim.optimizer import Group, ParamsT

__all__ = ["Adadelta", "Adagrad", "RMSprop"]


def _with_decay(group: Group, p: Tensor, grad: Tensor) -> Tensor:
    return grad.add(p, alpha=group["weight_decay"]) if group["weight_decay"] else grad


class Adadelta(BuiltinOptimizer):
    """Scales each gradient by the ratio of two root mean squares: recent updates to gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        check_settings("Adadelta", differentiable, **settings)
        require(rho <= 1, f"Adadelta: rho must be at most 1, got {rho}")
        super().__init__(params, settings | {"maximize": maximize})

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("square_avg", "acc_delta")

    def _update_one(self, group: Group, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        grad, eps = _with_decay(group, p, grad), group["eps"]
        square_avg = move_towards(state["square_avg"], grad * grad, group["rho"])
        delta = (state["acc_delta"] + eps).sqrt() / (square_avg + eps).sqrt() * grad
        move_towards(state["acc_delta"], delta * delta, group["rho"])
        p.sub_(delta, alpha=group["lr"])


class Adagrad(BuiltinOptimizer):
    """Divides each gradient by the root of the sum of all its squares so far."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        settings["initial_accumulator_value"] = initial_accumulator_value
        check_settings("Adagrad", differentiable, **settings)
        super().__init__(params, settings | {"maximize": maximize})

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def _initial_value(self, group: Group) -> float:
        return group["initial_accumulator_value"]

    def _update_one(self, group: Group, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        grad = _with_decay(group, p, grad)
        rate = group["lr"] / (1 + (state["step"].double() - 1) * group["lr_decay"])
        p.sub_(rate * grad / (state["sum"].add_(grad * grad).sqrt() + group["eps"]))


class RMSprop(BuiltinOptimizer):
    """Divides each gradient by the root of a moving average of its squares."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        settings["momentum"] = momentum
        check_settings("RMSprop", differentiable, **settings)
        super().__init__(params, settings | {"centered": centered, "maximize": maximize})

    def _state_names(self, group: Group) -> tuple[str, ...]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ("square_avg", *(name for name, is_wanted in optional.items() if is_wanted))

    def _update_one(self, group: Group, p: Tensor, grad: Tensor, state: dict[str, Tensor]) -> None:
        grad = _with_decay(group, p, grad)
        variance = move_towards(state["square_avg"], grad * grad, group["alpha"])
        if group["centered"]:
            variance = variance - move_towards(state["grad_avg"], grad, group["alpha"]).square()
        update = grad / (variance.sqrt() + group["eps"])
        if group["momentum"]:
            update = state["momentum_buffer"].mul_(group["momentum"]).add_(update)
        p.sub_(update, alpha=group["lr"])
