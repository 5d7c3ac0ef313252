"""The rarer functions of one or two numbers, rounding, clamping and interpolation."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta, result_dtype
from miniflow.core.methods import method
from miniflow.core.op import Policy
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.functors import binary, unary
from miniflow.ops.inplace import with_in_place, write
from miniflow.ops.limits import finfo
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, apply, where

__all__ = [
    "acos", "acosh", "addcdiv", "addcmul", "asin", "asinh", "atan", "atan2", "atanh", "ceil",
    "clamp", "clamp_max", "clamp_min", "copysign", "cosh", "deg2rad", "erfc", "erfinv", "exp2",
    "expm1", "floor", "fmax", "fmin", "frac", "hypot", "lerp", "log1p", "log2", "log10",
    "logaddexp", "logit", "nan_to_num", "rad2deg", "round", "sign", "sinh", "tan", "trunc", "xlogy",
]  # fmt: skip


class OfFloats(Formula):
    """A Formula that refuses integer tensors, as PyTorch's op does, instead of converting them."""

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        dtype = result_dtype([meta for meta in metas if not meta.is_number] or metas)
        require(dtype.is_floating_point, f"expected a floating dtype, got {dtype}")
        return super().formulas(*metas)


expm1 = unary("expm1", "exp(x) - 1 for each element x, accurate near 0.", policy=Policy.FLOAT32)
log1p = unary("log1p", "log(1 + x) for each element x, accurate near 0.", policy=Policy.FLOAT32)
log2 = unary("log2", "The base-2 logarithm of each element.", policy=Policy.FLOAT32)
log10 = unary("log10", "The base-10 logarithm of each element.", policy=Policy.FLOAT32)
exp2 = unary("exp2", "2 ** x for each element x.", lambda x: apply("pow", 2, x))
tan = unary("tan", "The tangent of each element, an angle in radians.", policy=Policy.FLOAT32)
erfinv = unary("erfinv", "The inverse error function of each element.", policy=Policy.FLOAT32)
asin = unary("asin", "The inverse sine of each element, in radians.", policy=Policy.FLOAT32)
acos = unary("acos", "The inverse cosine of each element, in radians.", policy=Policy.FLOAT32)
sinh = unary("sinh", "The hyperbolic sine of each element.", policy=Policy.FLOAT32)
cosh = unary("cosh", "The hyperbolic cosine of each element.", policy=Policy.FLOAT32)
asinh = unary("asinh", "The inverse hyperbolic sine of each element.")
acosh = unary("acosh", "The inverse hyperbolic cosine of each element.")
erfc = unary("erfc", "1 - erf(x) for each element x, accurate for large x.")
atan = unary(
    "atan", "The inverse tangent of each element, in radians.", lambda x: apply("atan2", x, 1)
)
atanh = unary(
    "atanh",
    "The inverse hyperbolic tangent of each element.",
    lambda x: 0.5 * (apply("log1p", x) - apply("log1p", -x)),
)
deg2rad = unary(
    "deg2rad", "Angles in degrees, converted to radians.", lambda x: x * (math.pi / 180)
)
rad2deg = unary(
    "rad2deg", "Angles in radians, converted to degrees.", lambda x: x * (180 / math.pi)
)


def _with_zero_slope(value: Expr, x: Expr) -> Expr:
    """`value`, made to depend on x so that x gets a gradient of zeros, as in PyTorch, not None."""
    return where(x.ne(x), x, value)


def _rounding(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: _with_zero_slope(function(x), x) if x.dtype.is_floating_point else x


floor = unary(
    "floor", "Each element, rounded down.", _rounding(lambda x: apply("floor", x)), Result.NUMERIC
)
ceil = unary(
    "ceil", "Each element, rounded up.", _rounding(lambda x: -apply("floor", -x)), Result.NUMERIC
)
trunc = unary(
    "trunc",
    "Each element, rounded towards zero.",
    _rounding(lambda x: apply("trunc", x)),
    Result.NUMERIC,
)
frac = unary(
    "frac", "x - trunc(x): the fractional part of each element x.", lambda x: x - apply("trunc", x)
)
sign = unary(
    "sign",
    "-1, 0 or 1 by the sign of each element. NaN stays NaN.",
    lambda x: _with_zero_slope((x > 0) - (x < 0), x),
    Result.SAME,
)

_nearest = _rounding(lambda x: apply("round", x))
_ROUND = Formula("round", _nearest, Result.NUMERIC)
_ROUND_SCALED = Formula("round_scaled", lambda x, scale: _nearest(x * scale) / scale)


@with_in_place
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round each element to `decimals` decimal places. A tie goes to the even digit."""
    return _ROUND_SCALED(input, 10.0**decimals) if decimals else _ROUND(input)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    large, small = where(a < b, b, a), where(a < b, a, b)
    total = large + apply("log1p", apply("exp", small - large))
    return where(a.eq(b) * apply("abs", a).eq(math.inf), a, total)


atan2 = binary("atan2", "The angle in radians of the point (other, input).", result=Result.FLOAT)
hypot = binary(
    "hypot", "sqrt(input ** 2 + other ** 2), without overflow in the squares.", result=Result.FLOAT
)
logaddexp = binary(
    "logaddexp", "log(exp(input) + exp(other)), without overflow.", _logaddexp, Result.FLOAT
)
copysign = binary(
    "copysign",
    "The magnitude of `input`, with the sign of `other`.",
    lambda a, b: apply("abs", a) * apply("unit_sign", b),
    Result.FLOAT,
)
xlogy = binary(
    "xlogy",
    "input * log(other), but 0 where `input` is 0 and `other` is not NaN.",
    lambda a, b: where(a.eq(0) * b.eq(b), 0, a * apply("log", b)),
    Result.FLOAT,
)
fmax = binary(
    "fmax",
    "`maximum`, except that a number wins over NaN.",
    lambda a, b: where((a >= b) + b.ne(b), a, b),
)
fmin = binary(
    "fmin",
    "`minimum`, except that a number wins over NaN.",
    lambda a, b: where((a <= b) + b.ne(b), a, b),
)


def _at_least(x: Expr, low: Expr) -> Expr:
    return where((x < low) + low.ne(low), low, x)


def _at_most(x: Expr, high: Expr) -> Expr:
    return where((x > high) + high.ne(high), high, x)


_CLAMP = Formula("clamp", lambda x, low, high: _at_most(_at_least(x, low), high), Result.SAME)
_CLAMP_MIN = Formula("clamp_min", _at_least, Result.SAME)
_CLAMP_MAX = Formula("clamp_max", _at_most, Result.SAME)


def _clamping(x: Tensor, low: Operand | None, high: Operand | None) -> tuple[Any, ...]:
    """The op for the bounds that are given, followed by its operands."""
    if low is None and high is None:
        raise ArgumentError("clamp: expected min or max, got neither")
    if high is None:
        return _CLAMP_MIN, x, low
    return (_CLAMP_MAX, x, high) if low is None else (_CLAMP, x, low, high)


@method
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limit each element to the range [min, max]. Either bound may be left out."""
    op, *operands = _clamping(input, min, max)
    return op(*operands)


@method
def clamp_(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`clamp` in place: limit each element to the range [min, max]."""
    return write(self, *_clamping(self, min, max))


@with_in_place
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raise the elements that are below `min` to `min`."""
    return _CLAMP_MIN(input, min)


@with_in_place
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lower the elements that are above `max` to `max`."""
    return _CLAMP_MAX(input, max)


_LOGIT = Formula("logit", lambda p: apply("log", p / (1 - p)))


@with_in_place
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """log(p / (1 - p)), the inverse of the sigmoid. `eps` first clamps p to [eps, 1 - eps]."""
    return _LOGIT(input if eps is None else clamp(input, eps, 1 - eps))


def _finite(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
    return where(x.ne(x), nan, where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x)))


_NAN_TO_NUM = Formula("nan_to_num", _finite, Result.FIRST)


@with_in_place
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, inf and -inf: by default with 0 and the dtype's largest and smallest numbers."""
    if not input.is_floating_point():
        return input.clone()
    most = finfo(input.dtype).max
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    return _NAN_TO_NUM(input, 0.0 if nan is None else nan, high, low)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Linear interpolation, computed from the nearer end so that weights of 0 and 1 are exact."""
    return where(weight < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start))


_LERP = OfFloats("lerp", _lerp)
_ADDCMUL = Formula("addcmul", lambda x, a, b, value: x + value * a * b, Result.NUMERIC)
_ADDCDIV = OfFloats("addcdiv", lambda x, a, b, value: x + value * a / b)


@method
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """input + weight * (end - input)."""
    return _LERP(input, end, weight)


@method
def lerp_(self: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`lerp` in place: self += weight * (end - self)."""
    return write(self, _LERP, self, end, weight)


@method
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    return _ADDCMUL(input, tensor1, tensor2, value)


@method
def addcmul_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`addcmul` in place: self += value * tensor1 * tensor2."""
    return write(self, _ADDCMUL, self, tensor1, tensor2, value)


@method
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    return _ADDCDIV(input, tensor1, tensor2, value)


@method
def addcdiv_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`addcdiv` in place: self += value * tensor1 / tensor2."""
    return write(self, _ADDCDIV, self, tensor1, tensor2, value)
