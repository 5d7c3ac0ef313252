"""Arithmetic, comparison and selection, element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.core.methods import attach, method
from miniflow.core.op import Policy
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.arguments import is_one
from miniflow.ops.functors import attach_operators, binary, opcode, unary
from miniflow.ops.host import tensor
from miniflow.ops.inplace import with_in_place, write
from miniflow.ops.limits import check_fits
from miniflow.ops.logic import logical_not
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula import expr
from miniflow.primitives.formula.expr import Expr, apply

__all__ = [
    "abs", "add", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cos", "div", "eq",
    "erf", "exp", "floor_divide", "fmod", "ge", "gt", "le", "log", "lt", "masked_fill", "maximum",
    "minimum", "mul", "ne", "neg", "pow", "reciprocal", "remainder", "rsqrt", "sin", "sqrt",
    "square", "sub", "where",
]  # fmt: skip

ADD = Formula("add", opcode("add"), Result.SAME)
SUB = Formula("sub", opcode("sub"), Result.NUMERIC)
ADD_SCALED = Formula("add_scaled", lambda a, b, alpha: a + alpha * b, Result.SAME)


@method
def add(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """input + alpha * other."""
    return ADD(input, other) if is_one(alpha) else ADD_SCALED(input, other, alpha)


@method
def add_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`add` in place: self += alpha * other."""
    if is_one(alpha):
        return write(self, ADD, self, other)
    return write(self, ADD_SCALED, self, other, alpha)


@method
def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Tensor:
    """input - alpha * other."""
    return SUB(input, other) if is_one(alpha) else ADD_SCALED(input, other, -alpha)


@method
def sub_(self: Tensor, other: Operand, *, alpha: float = 1) -> Tensor:
    """`sub` in place: self -= alpha * other."""
    return write(self, SUB, self, other) if is_one(alpha) else add_(self, other, alpha=-alpha)


attach_operators("add", ADD, add_)
attach_operators("sub", SUB, sub_)
mul = binary("mul", "input * other, element by element.", operator="mul")
MUL, DIV = mul.op, Formula("div", opcode("div"))


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_floating_point:
        return apply("trunc", a / b)
    return apply("quotient", a, expr.required(b, b.ne(0), "division by zero", ZeroDivisionError))


def _fmod(a: Expr, b: Expr) -> Expr:
    return apply("fmod", a, b) if a.dtype.is_floating_point else a - _truncated_quotient(a, b) * b


def _rounded_the_wrong_way(a: Expr, b: Expr) -> Expr:
    """1 where rounding a / b towards zero differs from rounding it down."""
    return _fmod(a, b).ne(0) * (_fmod(a, b) < 0).ne(b < 0)


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        return _truncated_quotient(a, b) - _rounded_the_wrong_way(a, b)
    exact = apply("round", (a - _fmod(a, b)) / b) - _rounded_the_wrong_way(a, b)
    return apply("floor", expr.where(b.eq(0), a / b, exact))


def _remainder(a: Expr, b: Expr) -> Expr:
    return expr.where(_rounded_the_wrong_way(a, b), _fmod(a, b) + b, _fmod(a, b))


fmod = binary(
    "fmod", "The remainder of input / other, with the sign of `input`.", _fmod, Result.NUMERIC
)
remainder = binary(
    "remainder",
    "input % other: the remainder of the division, with the sign of `other`.",
    _remainder,
    Result.NUMERIC,
    operator="mod",
)
floor_divide = binary(
    "floor_divide",
    "input // other: the quotient, rounded down.",
    _floored_quotient,
    Result.NUMERIC,
    operator="floordiv",
)

_DIVISIONS = {
    None: DIV,
    "trunc": Formula("trunc_divide", _truncated_quotient, Result.NUMERIC),
    "floor": floor_divide.op,
}


def _division(rounding_mode: str | None) -> Formula:
    if rounding_mode not in _DIVISIONS:
        raise ArgumentError(f"div: rounding_mode must be in {[*_DIVISIONS]}, got {rounding_mode!r}")
    return _DIVISIONS[rounding_mode]


@method
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """input / other. A `rounding_mode` of "trunc" or "floor" rounds the quotient to an integer."""
    if isinstance(input, int | float) and not isinstance(other, Tensor):
        input = tensor(input)
    return _division(rounding_mode)(input, other)


@method
def div_(self: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`div` in place: self /= other."""
    return write(self, _division(rounding_mode), self, other)


attach_operators("truediv", div, div_)

neg = unary("neg", "-x for each element x.", result=Result.NUMERIC)
abs = unary("abs", "The absolute value of each element.", result=Result.NUMERIC)
square = unary("square", "x * x for each element x.", lambda x: x * x, Result.SAME, Policy.FLOAT32)
reciprocal = unary(
    "reciprocal", "1 / x for each element x.", lambda x: 1 / x, policy=Policy.FLOAT32
)
sqrt = unary("sqrt", "The square root of each element.")
rsqrt = unary("rsqrt", "1 / sqrt(x) for each element x.", policy=Policy.FLOAT32)
exp = unary("exp", "e ** x for each element x.", policy=Policy.FLOAT32)
log = unary("log", "The natural logarithm of each element.", policy=Policy.FLOAT32)
sin = unary("sin", "The sine of each element, an angle in radians.")
cos = unary("cos", "The cosine of each element, an angle in radians.")
erf = unary("erf", "The Gauss error function of each element.")
NEG, SQUARE, SQRT, RSQRT = neg.op, square.op, sqrt.op, rsqrt.op
attach("__neg__", neg)
attach("__abs__", abs)

_POW = Formula("pow", opcode("pow"), Result.SAME, Policy.FLOAT32)
CUBE = Formula("cube", lambda x: x * x * x, Result.SAME, Policy.FLOAT32)
# The general `pow` opcode does not vectorise, so common exponents use cheaper ops.
_QUICK_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    2: square,
    3: CUBE,
    0.5: sqrt,
    -0.5: rsqrt,
    -1: reciprocal,
}


@with_in_place
def pow(input: Operand, exponent: Operand) -> Tensor:
    """input ** exponent."""
    if isinstance(input, Tensor) and isinstance(exponent, int | float):
        if input.dtype.is_floating_point and exponent in _QUICK_POWERS:
            return _QUICK_POWERS[exponent](input)
        if input.dtype.is_complex and exponent == 2:
            return square(input)
        if not input.dtype._is_differentiable and isinstance(exponent, int) and exponent < 0:
            raise ArgumentError(f"pow: integers need an exponent of at least 0, got {exponent}")
    return _POW(input, exponent)


attach_operators("pow", pow, lambda self, exponent: self.pow_(exponent))

maximum = binary("maximum", "The larger of each pair of elements, or NaN if either is NaN.")
minimum = binary("minimum", "The smaller of each pair of elements, or NaN if either is NaN.")
eq = binary("eq", "input == other, as a bool tensor.", result=Result.BOOL, operator="eq")
ne = binary("ne", "input != other, as a bool tensor.", result=Result.BOOL, operator="ne")
lt = binary("lt", "input < other, as a bool tensor.", result=Result.BOOL, operator="lt")
le = binary("le", "input <= other, as a bool tensor.", result=Result.BOOL, operator="le")
gt = binary(
    "gt", "input > other, as a bool tensor.", lambda a, b: a > b, Result.BOOL, operator="gt"
)
ge = binary(
    "ge", "input >= other, as a bool tensor.", lambda a, b: a >= b, Result.BOOL, operator="ge"
)

bitwise_and = binary(
    "bitwise_and", "input & other, for integers or bools.", result=Result.INTEGER, operator="and"
)
bitwise_or = binary(
    "bitwise_or", "input | other, for integers or bools.", result=Result.INTEGER, operator="or"
)
bitwise_xor = binary(
    "bitwise_xor", "input ^ other, for integers or bools.", result=Result.INTEGER, operator="xor"
)
_COMPLEMENT = Formula("bitwise_not", lambda x: -1 - x, Result.INTEGER)


@with_in_place
def bitwise_not(input: Tensor) -> Tensor:
    """~input: each integer with its bits inverted, or each bool negated."""
    return logical_not(input) if input.dtype is dtypes.bool_ else _COMPLEMENT(input)


attach("__invert__", bitwise_not)

WHERE = Formula("where", expr.where, Result.SAME)
MASKED_FILL = Formula("masked_fill", lambda x, mask, v: expr.where(mask, v, x), Result.FIRST)


def _check_mask(name: str, mask: Tensor) -> None:
    if not isinstance(mask, Tensor) or mask.dtype is not dtypes.bool_:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        role = "the condition" if name == "where" else "the mask"
        raise ArgumentError(f"{name}: {role} must be a bool tensor, such as x > 0, got {got}")


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the condition is True, and `other` elsewhere. All three broadcast.

    Given only a condition, it returns the coordinates of the True elements, one tensor for each
    dim.

    >>> x = flow.tensor([-1.0, 2.0, -3.0])
    >>> flow.where(x > 0, x, 0.0)
    tensor([0., 2., 0.])
    """
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    _check_mask("where", condition)
    return WHERE(condition, input, other)


def _where_else(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where the condition holds, and `other` elsewhere."""
    return where(condition, self, other)


attach("where", _where_else)


@method
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`value` where the mask is True, and `input` elsewhere. The mask broadcasts.

    >>> future = flow.ones(2, 2, dtype=flow.bool).triu(1)
    >>> flow.zeros(2, 2).masked_fill(future, -flow.inf)
    tensor([[0., -inf],
            [0., 0.]])
    """
    _check_mask("masked_fill", mask)
    check_fits("masked_fill", value, input.dtype)
    return MASKED_FILL(input, mask, value)


@method
def masked_fill_(self: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`masked_fill` in place: write `value` where the mask is True."""
    _check_mask("masked_fill_", mask)
    check_fits("masked_fill_", value, self.dtype)
    return write(self, MASKED_FILL, self, mask, value)
