"""Activation functions."""

from __future__ import annotations

from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.ops.functors import unary
from miniflow.ops.inplace import write
from miniflow.ops.maths import OfFloats
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, Term, apply, where

__all__ = ["relu", "sigmoid", "tanh"]


def exact_gelu_of(x: Expr) -> Expr:
    """x * Phi(x), where Phi is the standard normal distribution function."""
    return apply("gelu", x)


def _fast_gelu_of(x: Expr) -> Expr:
    """GELU's tanh approximation: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))."""
    return apply("fast_gelu", x)


def silu_of(x: Expr) -> Expr:
    """x * sigmoid(x)."""
    return apply("silu", x)


relu = unary("relu", "max(x, 0) for each element x.", result=Result.NUMERIC)
sigmoid = unary("sigmoid", "1 / (1 + exp(-x)) for each element x.")
tanh = unary("tanh", "The hyperbolic tangent of each element.")
RELU, SIGMOID, TANH = relu.op, sigmoid.op, tanh.op

SILU = Formula("silu", silu_of)
FAST_GELU = Formula("fast_gelu", _fast_gelu_of)
_GELUS = {"none": Formula("gelu", exact_gelu_of), "tanh": FAST_GELU}


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x * Phi(x) for each element x, where Phi is the standard normal distribution function.

    `approximate="tanh"` uses the tanh approximation of Phi, as GPT-2 does.

    >>> F.gelu(flow.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])
    """
    if approximate not in _GELUS:
        raise ArgumentError(f'gelu: approximate must be "none" or "tanh", got {approximate!r}')
    return _GELUS[approximate](input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _run(SILU, input, inplace)


def _run(op: Formula, input: Tensor, inplace: bool, *numbers: float) -> Tensor:
    return write(input, op, input, *numbers) if inplace else op(input, *numbers)


def _elu_of(x: Expr, alpha: Term, divisor: Term = 1) -> Expr:
    return where(x > 0, x, alpha * apply("expm1", x / divisor))


def _softplus_of(x: Expr, beta: Term = 1, threshold: Term = 20) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


def _logsigmoid_of(x: Expr) -> Expr:
    return where(x < 0, x, 0) - apply("log1p", apply("exp", where(x < 0, x, -x)))


def _hardtanh_of(x: Expr, low: Term, high: Term) -> Expr:
    """x, held between two bounds. Unlike with clamp, the gradient at a bound is zero."""
    return where(x <= low, low, where(x >= high, high, x))


def _hardsigmoid_of(x: Expr) -> Expr:
    return _hardtanh_of(x + 3, 0, 6) / 6


_LEAKY_RELU = OfFloats("leaky_relu", lambda x, slope: where(x > 0, x, x * slope))
_ELU = OfFloats("elu", lambda x, alpha: _elu_of(x, alpha))
_CELU = OfFloats("celu", lambda x, alpha: _elu_of(x, alpha, alpha))
_SELU = OfFloats("selu", lambda x: 1.0507009873554805 * _elu_of(x, 1.6732632423543772))
_SOFTPLUS = OfFloats("softplus", _softplus_of)
_MISH = OfFloats("mish", lambda x: x * apply("tanh", _softplus_of(x, 1, 40)))
_LOGSIGMOID = OfFloats("logsigmoid", _logsigmoid_of)
_HARDTANH = Formula("hardtanh", _hardtanh_of, Result.FIRST)
_HARDSIGMOID = OfFloats("hardsigmoid", _hardsigmoid_of)
_HARDSWISH = OfFloats("hardswish", lambda x: x * _hardsigmoid_of(x))
_SOFTSIGN = Formula("softsign", lambda x: x / (1 + apply("abs", x)))
_TANHSHRINK = Formula("tanhshrink", lambda x: x - apply("tanh", x))
_HARDSHRINK = OfFloats("hardshrink", lambda x, gap: where(apply("abs", x) <= gap, 0, x))
_SOFTSHRINK = OfFloats(
    "softshrink", lambda x, gap: x - where(x < -gap, -gap, where(x > gap, gap, x))
)
_THRESHOLD = Formula("threshold", lambda x, edge, value: where(x <= edge, value, x), Result.FIRST)
_GLU = OfFloats("glu", lambda x, gate: x * apply("sigmoid", gate))


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, and negative_slope * x below."""
    return _run(_LEAKY_RELU, input, inplace, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one learned slope, or with one for each channel of dim 1."""
    channels = input.shape[1] if input.ndim > 1 else 1
    fits = weight.shape in ((), (1,), (channels,))
    require(fits, f"prelu: expected 1 or {channels} slopes, got shape {tuple(weight.shape)}")
    shape = (-1, *[1] * (input.ndim - 2)) if input.ndim else ()
    return _LEAKY_RELU(input, weight.view(shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, and alpha * (exp(x) - 1) below."""
    return _run(_ELU, input, inplace, alpha)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, and alpha * (exp(x / alpha) - 1) below."""
    require(alpha != 0, "celu: alpha must not be 0")
    return _run(_CELU, input, inplace, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The multiple of `elu` that keeps a mean of 0 and a variance of 1."""
    return _run(_SELU, input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, or x itself where beta * x is above `threshold`."""
    return _SOFTPLUS(input, beta, threshold)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _run(_MISH, input, inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), which stays finite far below zero."""
    return _LOGSIGMOID(input)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x, held between two bounds."""
    require(min_val <= max_val, f"hardtanh: expected min_val <= max_val, got {min_val}, {max_val}")
    return _run(_HARDTANH, input, inplace, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x, held between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return _run(_HARDSIGMOID, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _run(_HARDSWISH, input, inplace)


def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return _SOFTSIGN(input)


def tanhshrink(input: Tensor) -> Tensor:
    """x - tanh(x)."""
    return _TANHSHRINK(input)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and x beyond."""
    return _HARDSHRINK(input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x, moved towards zero by up to `lambd`."""
    require(lambd >= 0, f"softshrink: lambd must not be negative, got {lambd}")
    return _SOFTSHRINK(input, lambd)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x above the threshold, and `value` elsewhere."""
    return _run(_THRESHOLD, input, inplace, threshold, value)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    require(input.size(dim) % 2 == 0, f"glu: expected an even size, got {input.size(dim)}")
    return _GLU(*input.chunk(2, dim))
