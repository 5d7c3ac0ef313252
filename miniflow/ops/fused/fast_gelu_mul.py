"""fast_gelu(x) * multiplier: the gate of a gated MLP, with one kernel forward and one backward."""

from __future__ import annotations

import math

from miniflow.base.meta import Meta
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.fused.elements import FusedPointwise, same_floats, widened
from miniflow.primitives.formula.expr import Expr, apply

__all__ = ["fused_fast_gelu_mul", "fused_fast_gelu_mul_grad"]

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _tanh_term(x: Tensor) -> Tensor:
    return (_SCALE * (x + _CUBIC * x * x * x)).tanh()


class FusedFastGeluMul(FusedPointwise):
    """fast_gelu(x) * multiplier. Operands: (x, multiplier), of one shape and dtype."""

    def formulas(self, *operands: Meta) -> tuple[Expr, ...]:
        x, multiplier = same_floats(*operands)
        return ((apply("fast_gelu", x) * multiplier).cast(x.dtype),)

    def decompose(self, x: Tensor, multiplier: Tensor) -> Tensor:
        z = widened(x)  # in float16, the cube would overflow once x is above about 40
        return (0.5 * z * (1 + _tanh_term(z)) * multiplier).to(x.dtype)

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[tuple[int, ...], tuple[()]]:
        return (0, 1), ()

    def gradient(self, ctx: Context, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return fused_fast_gelu_mul_grad(*grads, *ctx.inputs)


class FusedFastGeluMulGrad(FusedPointwise):
    """The gradients (dx, d_multiplier) of fused_fast_gelu_mul. Operands: (dy, x, multiplier)."""

    def formulas(self, *operands: Meta) -> tuple[Expr, ...]:
        dy, x, multiplier = same_floats(*operands)
        dx = dy * multiplier * apply("fast_gelu_slope", x)
        d_multiplier = dy * apply("fast_gelu", x)
        return dx.cast(x.dtype), d_multiplier.cast(x.dtype)

    def decompose(self, dy: Tensor, x: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
        z = widened(x)
        t = _tanh_term(z)
        slope = 0.5 * (1 + t) + 0.5 * z * (1 - t * t) * _SCALE * (1 + 3 * _CUBIC * z * z)
        return (slope * dy * multiplier).to(x.dtype), (0.5 * z * (1 + t) * dy).to(x.dtype)


_FORWARD, _BACKWARD = FusedFastGeluMul(), FusedFastGeluMulGrad()


def fused_fast_gelu_mul(x: Tensor, multiplier: Tensor) -> Tensor:
    """gelu(x, approximate="tanh") * multiplier, for tensors of one shape and dtype."""
    return _FORWARD(x, multiplier)


def fused_fast_gelu_mul_grad(dy: Tensor, x: Tensor, multiplier: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `multiplier`, from one kernel."""
    return _BACKWARD(dy, x, multiplier)
