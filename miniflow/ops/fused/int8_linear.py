"""A linear layer whose weight is stored in 8 bits, for inference."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.fused.elements import widened
from miniflow.ops.matmul import Linear, linear
from miniflow.primitives.gemm.product import Product

__all__ = ["fused_int8_linear"]


class Int8Linear(Linear):
    """x @ (weight * scale[:, None]).T + bias + addend, for an int8 weight with a scale per row.

    Operands: (x, weight, bias, addend, scale), where bias and addend may be None. The kernels
    convert the weight to floats as they read it.
    """

    name = "fused_int8_linear"

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        return [*super().operand_dtypes(autocast, *metas[:4]), None]

    def infer(self, *metas: Any) -> Meta:
        x, weight, bias, addend, scale = metas
        require(x.dtype.is_floating_point, f"x must be floating, got {x.dtype}")
        is_matrix = weight.dtype is dtypes.int8 and weight.ndim == 2
        require(is_matrix, f"the weight must be an int8 matrix, got {weight}")
        fits = scale.dtype.is_floating_point and scale.shape == weight.shape[:1]
        require(fits, f"expected a floating scale for each row of {weight}, got {scale}")
        return super().infer(x, weight.new(dtype=x.dtype), bias, addend)

    def product(self, *buffers: Any) -> Product:
        x, weight, bias, addend, scale, y = buffers
        return Product(y, x, weight.permute((1, 0)), bias, addend, scale)

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return (0, 1, 2, 3, 4), ()

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, _, _, scale = ctx.inputs
        dx = dy @ _dequantized(weight, scale, dy.dtype) if ctx.needs[0] else None
        dscale = linear(widened(x), weight.to(widened(x).dtype)) * dy if ctx.needs[4] else None
        return dx, None, dy, dy, dscale

    def decompose(self, x: Tensor, weight: Tensor, bias: Any, addend: Any, scale: Tensor) -> Tensor:
        y = linear(x, _dequantized(weight, scale, x.dtype), bias)
        return y if addend is None else y + addend


def _dequantized(weight: Tensor, scale: Tensor, dtype: dtypes.dtype) -> Tensor:
    return (weight * widened(scale).unsqueeze(1)).to(dtype)


def fused_int8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Tensor:
    """linear(x, weight * scale[:, None], bias), for an int8 weight with a scale for each row."""
    given = (x, weight, scale) if bias is None else (x, weight, scale, bias)
    if not all(isinstance(t, Tensor) for t in given):
        kinds = [type(t).__name__ for t in given]
        raise TypeError(f"{Int8Linear.name}: expected tensors, got {kinds}")
    require(x.ndim, f"{Int8Linear.name}: x must have at least one dim, got a 0-d tensor")
    if x.ndim == 1:
        return fused_int8_linear(x.unsqueeze(0), weight, scale, bias).squeeze(0)
    return Int8Linear()(x, weight, bias, None, scale)
