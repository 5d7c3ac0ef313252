"""silu(x) * multiplier: the gate of SwiGLU, with one kernel forward and one backward."""

from __future__ import annotations

from miniflow.base.meta import Meta
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.activations import silu_of
from miniflow.ops.fused.elements import FusedPointwise, same_floats, widened
from miniflow.ops.pointwise import Formula
from miniflow.primitives.formula.expr import Expr, apply

__all__ = ["fused_silu_mul"]


class FusedSiluMul(FusedPointwise):
    """silu(x) * multiplier. Operands: (x, multiplier), of one shape and dtype."""

    def formulas(self, *operands: Meta) -> tuple[Expr, ...]:
        x, multiplier = same_floats(*operands)
        return ((silu_of(x) * multiplier).cast(x.dtype),)

    def decompose(self, x: Tensor, multiplier: Tensor) -> Tensor:
        z = widened(x)
        return (z * z.sigmoid() * multiplier).to(x.dtype)

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[tuple[int, ...], tuple[()]]:
        return (0, 1), ()

    def gradient(self, ctx: Context, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return _BACKWARD(*grads, *ctx.inputs)


def _gradients(dy: Expr, x: Expr, multiplier: Expr) -> tuple[Expr, Expr]:
    """The gradients of fused_silu_mul's x and multiplier.

    They are written by hand because they share more terms than the derived formulas would, which
    makes them quicker in the CPU's interpreter.
    """
    gate = apply("sigmoid", x)
    gated = gate * dy
    d_multiplier = gated * x
    return (gated + d_multiplier * (1 - gate)) * multiplier, d_multiplier


_FORWARD, _BACKWARD = FusedSiluMul(), Formula("fused_silu_mul_grad", _gradients)


def fused_silu_mul(x: Tensor, multiplier: Tensor) -> Tensor:
    """silu(x) * multiplier, for tensors of one shape and dtype."""
    return _FORWARD(x, multiplier)
