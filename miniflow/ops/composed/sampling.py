"""Draws from probabilities that a tensor holds."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.methods import method
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.composed.searching import searchsorted
from miniflow.ops.generator import Generator
from miniflow.ops.inplace import copy_
from miniflow.ops.pointwise import Formula, Result
from miniflow.ops.random import exponential_sample, uniform_sample
from miniflow.primitives.formula.expr import Expr, required

__all__ = ["bernoulli", "multinomial"]


def _heads(u: Expr, p: Expr) -> Expr:
    message = "bernoulli: probabilities must be in [0, 1]"
    return u < required(p, (p >= 0) * (p <= 1), message, ArgumentError)


_HEADS = Formula("bernoulli", _heads, Result.BOOL)


def _coins(x: Tensor, p: Operand, generator: Generator | None) -> Tensor:
    return _HEADS(uniform_sample(x._meta.new(dtype=dtypes.float32), 0, 1, generator), p)


@method
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the probabilities in `input`, or with the probability `p`, and otherwise zeros."""
    return _coins(input, input if p is None else p, generator).to(input.dtype)


@method
def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with the probability `p`, and otherwise with zeros."""
    return copy_(self, _coins(self, p, generator))


def checked_weight(weight: Expr, total: Expr, *, name: str = "multinomial: weights") -> Expr:
    message = f"{name} must be finite and not negative, with a positive sum"
    return required(
        weight, (weight >= 0) * (total > 0) * (total < math.inf), message, ArgumentError
    )


def _race(weight: Expr, total: Expr, time: Expr) -> Expr:
    return checked_weight(weight, total) / total / time


_WEIGHT, _RACE = Formula("multinomial", checked_weight), Formula("multinomial", _race)


@method
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw `num_samples` indices from each row of weights, with chances in proportion to them."""
    is_valid = input.ndim in (1, 2) and input.is_floating_point() and input.shape[-1]
    require(is_valid, f"multinomial: expected a vector or rows of weights, got {input._meta}")
    most = math.inf if replacement else input.shape[-1]
    require(
        0 < num_samples <= most, f"multinomial: expected 1 to {most} samples, got {num_samples}"
    )
    weights = input.detach().to(dtypes.compute_type(input.dtype))
    total = weights.sum(-1, keepdim=True)
    if replacement and num_samples > 1:
        edges = _WEIGHT(weights, total).cumsum(-1, dtype=dtypes.float64)
        u = uniform_sample(edges._meta.new((*input.shape[:-1], num_samples)), 0, 1, generator)
        return searchsorted(edges, u * edges[..., -1:], right=True)
    # Divide each weight by an exponential random number. The largest quotients are then a sample
    # without replacement, in proportion to the weights.
    speeds = _RACE(weights, total, exponential_sample(weights._meta.new(), 1, generator))
    return speeds.argmax(-1, keepdim=True) if num_samples == 1 else speeds.topk(num_samples)[1]
