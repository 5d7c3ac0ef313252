"""Clipping gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable

from miniflow.core.live import as_float
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import zeros
from miniflow.ops.inplace import write
from miniflow.ops.pointwise import Formula
from miniflow.ops.tensor_lists import clip_factor, scale_all_, total_norm
from miniflow.optim.optimizer import as_list, not_a_parameter
from miniflow.primitives.formula.expr import apply

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
]

Tensors = Tensor | Iterable[Tensor]

_CLIP = Formula("clip", lambda x, limit: apply("minimum", apply("maximum", x, -limit), limit))


def _listed(tensors: Tensors) -> list[Tensor]:
    listed = as_list(tensors)
    for x in listed:
        if not isinstance(x, Tensor):
            raise not_a_parameter("gradient clipping", x)
    return listed


def _gradients(parameters: Tensors) -> list[Tensor]:
    """A tied parameter counts once, however often it is listed."""
    return [grad for p in dict.fromkeys(_listed(parameters)) if (grad := p.grad) is not None]


def get_total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors as one vector, in at least float32. `foreach` has no effect."""
    listed = _listed(tensors)
    norm = total_norm(listed, norm_type) if listed else zeros(())
    if error_if_nonfinite and not math.isfinite(norm.item()):
        raise RuntimeError(f"the total norm of order {norm_type} is non-finite: {norm.item()}")
    return norm


def clip_grads_with_norm_(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients so that their norm, given as `total_norm`, is at most `max_norm`."""
    scale_all_(_gradients(parameters), clip_factor(total_norm, max_norm))


def clip_grad_norm_(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`.

    Returns the norm before clipping. The call waits for the device only with `error_if_nonfinite`.

    >>> w = flow.zeros(2, requires_grad=True)
    >>> w.grad = flow.tensor([3.0, 4.0])
    >>> nn.utils.clip_grad_norm_([w], max_norm=1.0).item()
    5.0
    >>> w.grad
    tensor([0.6000, 0.8000])
    """
    grads = _gradients(parameters)
    norm = get_total_norm(grads, norm_type, error_if_nonfinite)
    scale_all_(grads, clip_factor(norm, max_norm))
    return norm


def clip_grad_value_(parameters: Tensors, clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]."""
    with switched(grad_enabled=False):
        for grad in _gradients(parameters):
            write(grad, _CLIP, grad, as_float(clip_value))
