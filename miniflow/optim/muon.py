"""Muon: momentum, made nearly orthogonal before it is applied."""

from __future__ import annotations

import math

from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import stack
from miniflow.optim.builtin import BuiltinOptimizer, check_settings, move_towards
from miniflow.optim.optimizer import Group, ParamsT

__all__ = ["Muon"]


class Muon(BuiltinOptimizer):
    """Momentum whose update is orthogonalized by Newton-Schulz steps before it is applied.

    Muon is for the weight matrices of hidden layers. Give the other parameters to AdamW.
    `adjust_lr_fn` scales the rate by each matrix's shape: "original", the default, by
    sqrt(max(1, rows / columns)), and "match_rms_adamw" by 0.2 sqrt(max(rows, columns)).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        check_settings("Muon", lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps)
        known = (None, "original", "match_rms_adamw")
        require(adjust_lr_fn in known, f"Muon: adjust_lr_fn must be in {known}, got {adjust_lr_fn}")
        require(len(ns_coefficients) == 3, f"Muon: expected 3 coefficients, got {ns_coefficients}")
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if others := [tuple(p.shape) for p in param_group["params"] if p.ndim != 2]:
            self.param_groups.pop()
            advice = "give biases and other such parameters to AdamW"
            raise ArgumentError(f"Muon: parameters must be 2D, got the shape {others[0]}; {advice}")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _update_all(self) -> None:
        """Matrices of one shape take their Newton-Schulz steps together, as one batch."""
        for group in self.param_groups:
            alike: dict[object, list[Tensor]] = {}
            for p in group["params"]:
                if p._grad is not None:
                    alike.setdefault((p.shape, p.device), []).append(p)
            for parameters in alike.values():
                directions = stack([self._direction(group, p).bfloat16() for p in parameters])
                rate = group["lr"] * _gain(group, *parameters[0].shape)
                for p, update in zip(parameters, _orthogonalized(directions, group).unbind()):
                    p.mul_(1 - group["lr"] * group["weight_decay"])
                    p.sub_(update, alpha=rate)

    def _direction(self, group: Group, p: Tensor) -> Tensor:
        state, grad = self._state_of(p, group), p._grad
        assert grad is not None
        grad = -grad if group.get("maximize") else grad
        state["step"].add_(1)
        average = move_towards(state["momentum_buffer"], grad, group["momentum"])
        return grad.add(average - grad, alpha=group["momentum"]) if group["nesterov"] else average


def _gain(group: Group, rows: int, columns: int) -> float:
    if group["adjust_lr_fn"] == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / max(columns, 1)))


def _orthogonalized(x: Tensor, group: Group) -> Tensor:
    """Newton-Schulz steps, which push every singular value of each matrix towards 1."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return _orthogonalized(x.mT, group).mT
    a, b, c = group["ns_coefficients"]
    norms = x.float().square().sum((1, 2), keepdim=True).sqrt()
    x = (x / norms.maximum(group["eps"])).to(x.dtype)
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = ((gram * b).add(gram @ gram, alpha=c) @ x).add(x, alpha=a)
    return x
