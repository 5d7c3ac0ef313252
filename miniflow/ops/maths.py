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
    """A formula that refuses integers, as PyTorch's does, instead of converting them."""

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        dtype = result_dtype([meta for meta in metas if not meta.is_number] or metas)
        require(dtype.is_floating_point, f"expected a floating dtype, got {dtype}")
        return super().formulas(*metas)


expm1, log1p = unary("expm1", policy=Policy.FLOAT32), unary("log1p", policy=Policy.FLOAT32)
log2, log10 = unary("log2", policy=Policy.FLOAT32), unary("log10", policy=Policy.FLOAT32)
exp2 = unary("exp2", lambda x: apply("pow", 2, x))
tan, erfinv = unary("tan", policy=Policy.FLOAT32), unary("erfinv", policy=Policy.FLOAT32)
asin, acos = unary("asin", policy=Policy.FLOAT32), unary("acos", policy=Policy.FLOAT32)
sinh, cosh = unary("sinh", policy=Policy.FLOAT32), unary("cosh", policy=Policy.FLOAT32)
asinh, acosh, erfc = unary("asinh"), unary("acosh"), unary("erfc")
atan = unary("atan", lambda x: apply("atan2", x, 1))
atanh = unary("atanh", lambda x: 0.5 * (apply("log1p", x) - apply("log1p", -x)))
deg2rad = unary("deg2rad", lambda x: x * (math.pi / 180))
rad2deg = unary("rad2deg", lambda x: x * (180 / math.pi))


def _with_zero_slope(value: Expr, x: Expr) -> Expr:
    """`value`, whose gradient by x is then zeros, as in PyTorch, rather than None."""
    return where(x.ne(x), x, value)


def _rounding(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: _with_zero_slope(function(x), x) if x.dtype.is_floating_point else x


floor = unary("floor", _rounding(lambda x: apply("floor", x)), Result.NUMERIC)
ceil = unary("ceil", _rounding(lambda x: -apply("floor", -x)), Result.NUMERIC)
trunc = unary("trunc", _rounding(lambda x: apply("trunc", x)), Result.NUMERIC)
frac = unary("frac", lambda x: x - apply("trunc", x))
sign = unary("sign", lambda x: _with_zero_slope((x > 0) - (x < 0), x), Result.SAME)

_nearest = _rounding(lambda x: apply("round", x))
_ROUND = Formula("round", _nearest, Result.NUMERIC)
_ROUND_SCALED = Formula("round_scaled", lambda x, scale: _nearest(x * scale) / scale)


@with_in_place
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """To the nearest number with that many decimals, and from halfway to the even one."""
    return _ROUND_SCALED(input, 10.0**decimals) if decimals else _ROUND(input)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    large, small = where(a < b, b, a), where(a < b, a, b)
    total = large + apply("log1p", apply("exp", small - large))
    return where(a.eq(b) * apply("abs", a).eq(math.inf), a, total)


atan2 = binary("atan2", result=Result.FLOAT)
hypot = binary("hypot", result=Result.FLOAT)
logaddexp = binary("logaddexp", _logaddexp, Result.FLOAT)
copysign = binary("copysign", lambda a, b: apply("abs", a) * apply("unit_sign", b), Result.FLOAT)
xlogy = binary("xlogy", lambda a, b: where(a.eq(0) * b.eq(b), 0, a * apply("log", b)), Result.FLOAT)
fmax = binary("fmax", lambda a, b: where((a >= b) + b.ne(b), a, b))
fmin = binary("fmin", lambda a, b: where((a <= b) + b.ne(b), a, b))


def _at_least(x: Expr, low: Expr) -> Expr:
    return where((x < low) + low.ne(low), low, x)


def _at_most(x: Expr, high: Expr) -> Expr:
    return where((x > high) + high.ne(high), high, x)


_CLAMP = Formula("clamp", lambda x, low, high: _at_most(_at_least(x, low), high), Result.SAME)
_CLAMP_MIN = Formula("clamp_min", _at_least, Result.SAME)
_CLAMP_MAX = Formula("clamp_max", _at_most, Result.SAME)


def _clamping(x: Tensor, low: Operand | None, high: Operand | None) -> tuple[Any, ...]:
    """The op, then its operands."""
    if low is None and high is None:
        raise ArgumentError("clamp: expected min or max, got neither")
    if high is None:
        return _CLAMP_MIN, x, low
    return (_CLAMP_MAX, x, high) if low is None else (_CLAMP, x, low, high)


@method
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """The nearest values that are at least `min` and at most `max`."""
    op, *operands = _clamping(input, min, max)
    return op(*operands)


@method
def clamp_(self: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    return write(self, *_clamping(self, min, max))


@with_in_place
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """The nearest values that are at least `min`."""
    return _CLAMP_MIN(input, min)


@with_in_place
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """The nearest values that are at most `max`."""
    return _CLAMP_MAX(input, max)


_LOGIT = Formula("logit", lambda p: apply("log", p / (1 - p)))


@with_in_place
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of the sigmoid, of values first kept `eps` away from 0 and 1."""
    return _LOGIT(input if eps is None else clamp(input, eps, 1 - eps))


def _finite(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
    return where(x.ne(x), nan, where(x.eq(math.inf), high, where(x.eq(-math.inf), low, x)))


_NAN_TO_NUM = Formula("nan_to_num", _finite, Result.FIRST)


@with_in_place
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Numbers in place of NaNs and infinities: by default 0, and the dtype's extremes."""
    if not input.is_floating_point():
        return input.clone()
    most = finfo(input.dtype).max
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    return _NAN_TO_NUM(input, 0.0 if nan is None else nan, high, low)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """From the nearer end, so that both ends are exact."""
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
    return write(self, _LERP, self, end, weight)


@method
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 * tensor2."""
    return _ADDCMUL(input, tensor1, tensor2, value)


@method
def addcmul_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    return write(self, _ADDCMUL, self, tensor1, tensor2, value)


@method
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """input + value * tensor1 / tensor2."""
    return _ADDCDIV(input, tensor1, tensor2, value)


@method
def addcdiv_(self: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    return write(self, _ADDCDIV, self, tensor1, tensor2, value)
