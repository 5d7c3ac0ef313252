"""The normal distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base.errors import ArgumentError
from miniflow.base.strides import Size
from miniflow.core.modes import no_grad
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.composed.rearrange import broadcast_tensors
from miniflow.ops.creation import full
from miniflow.ops.limits import get_default_dtype
from miniflow.ops.pointwise import Formula
from miniflow.ops.random import randn
from miniflow.primitives.formula.expr import required

_LOG_ROOT_OF_TAU = math.log(math.tau) / 2
_POSITIVE = Formula(
    "normal", lambda x: required(x, x > 0, "Normal: scale must be positive", ArgumentError)
)


class Normal:
    """Independent normal distributions, with means `loc` and standard deviations `scale`."""

    has_rsample = True

    def __init__(self, loc: Operand, scale: Operand, validate_args: bool | None = None) -> None:
        like = next((x for x in (loc, scale) if isinstance(x, Tensor)), None)
        dtype, device = (get_default_dtype(), None) if like is None else (like.dtype, like.device)
        mean, spread = (
            x if isinstance(x, Tensor) else full((), x, dtype=dtype, device=device)
            for x in (loc, scale)
        )
        checked = spread if validate_args is False else _POSITIVE(spread)
        self.loc, self.scale = broadcast_tensors(mean, checked)
        self.batch_shape, self.event_shape = self.loc.shape, Size()

    @property
    def mean(self) -> Tensor:
        """The mean, `loc`, which is also the mode."""
        return self.loc

    mode = mean

    @property
    def stddev(self) -> Tensor:
        """The standard deviation, `scale`."""
        return self.scale

    @property
    def variance(self) -> Tensor:
        """The variance, which is the square of `scale`."""
        return self.scale**2

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw samples shaped `sample_shape + batch_shape`. Gradients reach `loc` and `scale`."""
        shape = (*sample_shape, *self.batch_shape)
        return self.loc + self.scale * randn(shape, dtype=self.loc.dtype, device=self.loc.device)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw samples shaped `sample_shape + batch_shape`, without gradients."""
        with no_grad():
            return self.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the probability density at `value`."""
        return -(((value - self.loc) / self.scale) ** 2) / 2 - self.scale.log() - _LOG_ROOT_OF_TAU

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw below `value`."""
        return (1 + ((value - self.loc) / (self.scale * math.sqrt(2))).erf()) / 2

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        return self.loc + self.scale * math.sqrt(2) * (2 * value - 1).erfinv()

    def entropy(self) -> Tensor:
        """The entropy, in nats."""
        return self.scale.log() + (0.5 + _LOG_ROOT_OF_TAU)

    def __repr__(self) -> str:
        return f"Normal(loc: {self.loc.shape}, scale: {self.scale.shape})"
