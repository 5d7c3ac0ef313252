"""Reductions composed from sums and extremes: variances, norms and the like.

16-bit inputs become float32 in the first step and are rounded once, after the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.methods import method
from miniflow.core.modes import autocast_dtype
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.pointwise import Formula, Pointwise
from miniflow.ops.reductions import Dims, reduced_axes
from miniflow.primitives.formula.expr import Expr, apply, load, where

__all__ = [
    "aminmax", "cdist", "count_nonzero", "dist", "logsumexp", "nanmean", "nansum", "norm", "std",
    "std_mean", "var", "var_mean",
]  # fmt: skip


class Unrounded(Pointwise):
    """A formula of floats whose result is not rounded back to 16 bits.

    The result has the first operand's compute type, which is float32 for a 16-bit dtype.
    """

    name: str
    function: Callable[..., Expr]

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        dtype = dtypes.compute_type(metas[0].dtype)
        return (self.function(*(load(i, meta.dtype).cast(dtype) for i, meta in enumerate(metas))),)


def _check_floats(name: str, x: Tensor) -> None:
    require(
        x.is_floating_point(), f"{name}: expected a floating dtype, got {x.dtype}: use .float()"
    )


# A root has no derivative at 0. As in PyTorch, the gradient there is 0 and not NaN.
_SQRT = Formula("root", lambda x: where(x.eq(0), 0, apply("sqrt", x)))
_ROOT = Formula("root", lambda x, p: where(x.eq(0), 0, apply("pow", x, 1 / p)))
SQUARED_GAP = Unrounded("squared_gap", lambda x, mean: (x - mean) * (x - mean))


def _moments(
    name: str, x: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, unrounded. Two passes keep a large mean from costing accuracy."""
    _check_floats(name, x)
    if isinstance(dim, bool):  # var(x, unbiased)
        dim, unbiased = None, dim
    require(None in (unbiased, correction), f"{name}: expected unbiased or correction, got both")
    if correction is None:
        correction = unbiased is None or bool(unbiased)
    axes = reduced_axes(name, dim, x)
    mean = x.mean(axes, keepdim=True, dtype=dtypes.compute_type(x.dtype))
    freedom = max(math.prod(x.shape[axis] for axis in axes) - correction, 0)
    variance = SQUARED_GAP(x, mean).sum(axes, keepdim) / freedom
    return variance, mean if keepdim else mean.view(variance.shape)


@method
@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`. The divisor is the count minus `correction`, by default 1."""
    return _moments("var", input, dim, unbiased, keepdim, correction)[0].to(input.dtype)


@method
@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _SQRT(_moments("std", input, dim, unbiased, keepdim, correction)[0]).to(input.dtype)


@numpy_keywords
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` together."""
    variance, mean = _moments("var_mean", input, dim, unbiased, keepdim, correction)
    return variance.to(input.dtype), mean.to(input.dtype)


@numpy_keywords
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` together."""
    variance, mean = _moments("std_mean", input, dim, unbiased, keepdim, correction)
    return _SQRT(variance).to(input.dtype), mean.to(input.dtype)


UNROUNDED_SQUARE = Unrounded("square", lambda x: x * x)
_POWER = Unrounded(
    "abs_pow", lambda x, p: where(x.eq(0) * (p > 0), 0, apply("pow", apply("abs", x), p))
)


@numpy_keywords
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """sum(|x| ** ord) ** (1 / ord) over `dim`, or its limit for an `ord` of 0 or an infinity."""
    x = x if dtype is None else x.to(dtype)
    _check_floats("norm", x)
    if ord == 2:
        return _SQRT(UNROUNDED_SQUARE(x).sum(dim, keepdim)).to(x.dtype)
    if ord in (math.inf, -math.inf):
        return x.abs().amax(dim, keepdim) if ord > 0 else x.abs().amin(dim, keepdim)
    if ord in (0, 1):
        return (x.abs() if ord else x != 0).sum(dim, keepdim, dtype=x.dtype)
    return _ROOT(_POWER(x, ord).sum(dim, keepdim), ord).to(x.dtype)


@method
@numpy_keywords
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The p-norm of the elements over `dim`, taken as one vector."""
    order: Any = 2 if p in (None, "fro") else p
    if isinstance(order, str):
        raise ArgumentError(f'norm: p must be a number or "fro", got {p!r}')
    widens = dtype is None and input.is_cuda and autocast_dtype(input.device)
    dtype = dtypes.compute_type(input.dtype) if widens and input.is_floating_point() else dtype
    return vector_norm(input, order, dim, keepdim, dtype=dtype)


@method
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The p-norm of `input - other`."""
    return norm(input - other, p)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm of the difference between each row of `x1` and each row of `x2`."""
    fits = min(x1.ndim, x2.ndim) >= 2 and x1.shape[-1] == x2.shape[-1]
    require(fits, f"cdist: expected rows of one length, got {x1._meta} and {x2._meta}")
    require(p >= 0, f"cdist: p must not be negative, got {p}")
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


_SHIFT = Unrounded("shift", lambda peak: where(apply("abs", peak) < math.inf, peak, 0))
_SHIFTED_EXP = Unrounded("shifted_exp", lambda x, shift: apply("exp", x - shift))
_SHIFTED_LOG = Unrounded("shifted_log", lambda x, shift: apply("log", x) + shift)


@method
@numpy_keywords
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))) over `dim`, without overflow."""
    x = input if input.is_floating_point() else input * 1.0
    if not x.numel():
        return x.sum(dim, keepdim).log()
    shift = _SHIFT(x.detach().amax(dim, keepdim=True))
    total = _SHIFTED_EXP(x, shift).sum(dim, keepdim)
    return _SHIFTED_LOG(total, shift.view(total.shape)).to(x.dtype)


@method
@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim` are not zero."""
    return input.bool().sum(dim)


@method
@numpy_keywords
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    return input.masked_fill(input != input, 0).sum(dim, keepdim, dtype=dtype)


@method
@numpy_keywords
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The mean of the elements that are not NaN."""
    _check_floats("nanmean", input)
    dtype = dtype or input.dtype
    total = nansum(input, dim, keepdim, dtype=dtypes.compute_type(dtype))
    return (total / (input == input).sum(dim, keepdim)).to(dtype)


class Extremes(NamedTuple):
    """The result of `aminmax`: the smallest and the largest values."""

    min: Tensor
    max: Tensor


@method
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """`amin` and `amax` together."""
    return Extremes(input.amin(dim, keepdim), input.amax(dim, keepdim))
