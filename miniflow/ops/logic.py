"""Tests such as `isnan` and `isclose`, logical operators, and bit shifts."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.live import as_float
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor
from miniflow.ops.functors import binary, opcode, unary
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, apply

__all__ = [
    "allclose", "bitwise_left_shift", "bitwise_right_shift", "equal", "isclose", "isfinite",
    "isinf", "isnan", "isneginf", "isposinf", "logical_and", "logical_not", "logical_or",
    "logical_xor", "signbit",
]  # fmt: skip


def _real(x: Expr) -> Expr:
    return x if x.dtype.is_floating_point else x.cast(dtypes.float64)


def _is_finite(x: Expr) -> Expr:
    return apply("abs", _real(x)) < math.inf


isfinite = unary(
    "isfinite", "Whether each element is neither infinite nor NaN.", _is_finite, Result.BOOL
)
isnan = unary("isnan", "Whether each element is NaN.", lambda x: x.ne(x), Result.BOOL)
isinf = unary(
    "isinf",
    "Whether each element is inf or -inf.",
    lambda x: apply("abs", _real(x)).eq(math.inf),
    Result.BOOL,
)
isposinf = unary(
    "isposinf", "Whether each element is +inf.", lambda x: _real(x).eq(math.inf), Result.BOOL
)
isneginf = unary(
    "isneginf", "Whether each element is -inf.", lambda x: _real(x).eq(-math.inf), Result.BOOL
)
signbit = unary(
    "signbit",
    "Whether each element's sign bit is set, as it is for -0.0.",
    lambda x: apply("unit_sign", _real(x)) < 0,
    Result.BOOL,
)

logical_not = unary(
    "logical_not", "Whether each element is zero or False.", lambda x: x.eq(0), Result.BOOL
)
logical_and = binary(
    "logical_and",
    "Whether both operands are nonzero, element by element.",
    lambda a, b: a.ne(0) * b.ne(0),
    Result.BOOL,
)
logical_or = binary(
    "logical_or",
    "Whether either operand is nonzero, element by element.",
    lambda a, b: a.ne(0) + b.ne(0),
    Result.BOOL,
)
logical_xor = binary(
    "logical_xor",
    "Whether exactly one operand is nonzero, element by element.",
    lambda a, b: a.ne(0).ne(b.ne(0)),
    Result.BOOL,
)

bitwise_left_shift = binary(
    "bitwise_left_shift",
    "input << other, for integers.",
    opcode("shift_left"),
    Result.INTEGER,
    "lshift",
)
bitwise_right_shift = binary(
    "bitwise_right_shift",
    "input >> other, for integers. A negative number keeps its sign.",
    opcode("shift_right"),
    Result.INTEGER,
    "rshift",
)


def _is_close(a: Expr, b: Expr, rtol: Expr, atol: Expr, equal_nan: Expr) -> Expr:
    gap = apply("abs", a - b)
    near = (gap <= atol + rtol * apply("abs", b)) * _is_finite(gap)
    return a.eq(b) + near + equal_nan * a.ne(a) * b.ne(b)


_IS_CLOSE = Formula("isclose", _is_close, Result.BOOL)


@method
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |input - other| <= atol + rtol * |other|, element by element."""
    dtypes_agree = input.dtype is other.dtype
    require(dtypes_agree, f"isclose: dtypes must be equal, got {input.dtype} and {other.dtype}")
    require(min(rtol, atol) >= 0, f"isclose: tolerances must not be negative, got {rtol}, {atol}")
    if input.dtype in dtypes.HALF_FLOATS:  # otherwise the tolerances would be rounded to 16 bits
        input, other = input.float(), other.float()
    return _IS_CLOSE(input, other, as_float(rtol), as_float(atol), bool(equal_nan))


@method
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@method
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    return input.shape == other.shape and bool((input == other).all())
