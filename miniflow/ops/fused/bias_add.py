"""Adding a bias along one axis. The ops are formulas, so they need no kernel of their own."""

from __future__ import annotations

import math
import operator

from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.meta import Meta
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.activations import exact_gelu_of
from miniflow.ops.fused.elements import FusedPointwise, widened
from miniflow.ops.generator import Generator
from miniflow.ops.random import Dropout, dropout_operands
from miniflow.primitives.formula.expr import Expr, load

__all__ = ["bias_add", "fused_bias_add_dropout", "fused_bias_add_gelu"]


def _biased(x: Meta, bias: Meta) -> Expr:
    require(x.dtype is bias.dtype, f"the bias must be {x.dtype} too, got {bias.dtype}")
    return load(0, x.dtype) + load(1, bias.dtype)


class BiasAdd(FusedPointwise):
    """x + bias. Operands: (x, bias), where the bias has the dtype of x and broadcasts to it."""

    def formulas(self, x: Meta, bias: Meta) -> tuple[Expr, ...]:
        return (_biased(x, bias).cast(x.dtype),)

    def decompose(self, x: Tensor, bias: Tensor) -> Tensor:
        return x + bias


class FusedBiasAddGelu(FusedPointwise):
    """gelu(x + bias), with the exact GELU. Operands: (x, bias), where the bias broadcasts to x."""

    def formulas(self, x: Meta, bias: Meta) -> tuple[Expr, ...]:
        require(x.dtype.is_floating_point, f"expected floats, got {x.dtype}")
        return (exact_gelu_of(_biased(x, bias)).cast(x.dtype),)

    def decompose(self, x: Tensor, bias: Tensor) -> Tensor:
        z = widened(x) + bias
        return (0.5 * z * (1 + (z * math.sqrt(0.5)).erf())).to(x.dtype)

    def gradient(self, ctx: Context, *grads: Tensor) -> tuple[Tensor, Tensor]:
        """Both operands get dx, and autograd sums it over the axes where the bias was broadcast."""
        dx, _ = super().gradient(ctx._replace(needs=(True, False)), *grads)
        return dx, dx


_BIAS_ADD, _BIAS_ADD_GELU = BiasAdd(), FusedBiasAddGelu()


def _along(name: str, x: Tensor, bias: Tensor, axis: int) -> Tensor:
    """A view of the bias that broadcasts along `axis` of x."""
    if not (isinstance(x, Tensor) and isinstance(bias, Tensor)):
        raise TypeError(f"{name}: expected tensors, got {type_name(x)}, {type_name(bias)}")
    axis, shape = operator.index(axis), x.shape
    if not -len(shape) <= axis < len(shape):
        raise IndexError(f"{name}: axis {axis} is out of range for shape {tuple(shape)}")
    if bias.shape != (shape[axis],):
        raise ArgumentError(f"{name}: the bias must be [{shape[axis]}], got {list(bias.shape)}")
    later_axes = (-1 - axis) % len(shape)
    return bias.view(shape[axis], *[1] * later_axes) if later_axes else bias


def bias_add(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    """x + bias, with the 1-D `bias` laid along `axis`."""
    return _BIAS_ADD(x, _along("bias_add", x, bias, axis))


def fused_bias_add_gelu(a: Tensor, b: Tensor, *, axis: int) -> Tensor:
    """gelu(bias_add(a, b, axis)), with the exact GELU, in one pass over memory."""
    return _BIAS_ADD_GELU(a, _along("fused_bias_add_gelu", a, b, axis))


def fused_bias_add_dropout(
    a: Tensor, b: Tensor, *, p: float = 0.5, axis: int, generator: Generator | None = None
) -> Tensor:
    """dropout(bias_add(a, b, axis), p). It always drops: pass p=0 to evaluate."""
    name = "fused_bias_add_dropout"
    bias = _along(name, a, b, axis)
    if p == 0:
        return _BIAS_ADD(a, bias)
    dropout = dropout_operands(name, p, generator)
    return Dropout()(_BIAS_ADD(a, bias), *dropout)
