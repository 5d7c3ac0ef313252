"""The categorical distribution: a random choice among a fixed number of classes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.strides import Size
from miniflow.core.tensor import Tensor
from miniflow.ops.composed.rearrange import broadcast_tensors
from miniflow.ops.composed.sampling import checked_weight
from miniflow.ops.limits import finfo
from miniflow.ops.pointwise import Formula
from miniflow.primitives.formula.expr import Expr, required


def _share(weight: Expr, total: Expr) -> Expr:
    return checked_weight(weight, total, name="Categorical: probs") / total


def _log_share(logit: Expr, log_total: Expr) -> Expr:
    message = "Categorical: logits must not be NaN or +inf, nor all -inf"
    is_valid = (log_total > -math.inf) * (log_total < math.inf)
    return required(logit, is_valid, message, ArgumentError) - log_total


def _whole(value: Expr, floor: Expr) -> Expr:
    return required(
        value, value <= floor, "log_prob: a class index must be a whole number", ArgumentError
    )


_SHARE, _LOG_SHARE = Formula("categorical", _share), Formula("categorical", _log_share)
_WHOLE = Formula("categorical", _whole)


class Categorical:
    """A distribution over the classes along the last dim of `probs` or `logits`.

    Give either the classes' weights (`probs`) or the logarithms of the weights (`logits`). The
    attributes `probs` and `logits` are both normalised.
    """

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        require((probs is None) != (logits is None), "Categorical: give either probs or logits")
        given = logits if probs is None else probs
        if not isinstance(given, Tensor):
            raise TypeError(f"Categorical: expected a tensor, got {type_name(given)}")
        require(
            given.ndim and given.shape[-1],
            f"Categorical: the last dim must hold at least one class, got {given._meta}",
        )
        is_checked = validate_args is not False
        if probs is None:
            total = given.logsumexp(-1, keepdim=True)
            self.logits = _LOG_SHARE(given, total) if is_checked else given - total
            self.probs = self.logits.softmax(-1)
        else:
            total = given.sum(-1, keepdim=True)
            self.probs = _SHARE(given, total) if is_checked else given / total
            eps = finfo(self.probs.dtype).eps  # keeps the logarithm and its gradient finite
            self.logits = self.probs.clamp(eps, 1 - eps).log()
        self.batch_shape, self.event_shape = Size(given.shape[:-1]), Size()

    @property
    def mode(self) -> Tensor:
        """The likeliest class."""
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Classes drawn at random, shaped `sample_shape + batch_shape`."""
        rows = self.probs.reshape(-1, self.probs.shape[-1])
        draws = rows.multinomial(math.prod(sample_shape), replacement=True)
        return draws.t().reshape((*sample_shape, *self.batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability of each class index in `value`, broadcast with `batch_shape`."""
        if value.is_floating_point():
            value = _WHOLE(value, value.floor())
        classes, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, classes[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        """The entropy, in nats. A class with probability 0 contributes nothing."""
        return -(self.probs * self.logits.clamp(min=finfo(self.logits.dtype).min)).sum(-1)

    def perplexity(self) -> Tensor:
        """The exponential of the entropy."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        return f"Categorical(probs: {self.probs.shape})"
