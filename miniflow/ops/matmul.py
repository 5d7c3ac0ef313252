"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, broadcast_shapes
from miniflow.core.methods import attach, method
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor
from miniflow.primitives.elementwise import reshaped
from miniflow.primitives.gemm import gemm
from miniflow.primitives.gemm.product import Product
from miniflow.runtime.plan import Plan

__all__ = ["matmul"]


class Matmul(OpExpr):
    """a @ b + bias + addend, where a and b have at least two dims, and bias is a row."""

    dtype: dtypes.dtype | None = None  # float32 keeps a product of 16-bit operands unrounded
    policy = Policy.HALF
    bias_operand, addend_operand, in_place_operands = 2, 3, (3,)
    any_row_pitch = wants_aligned_rows = True
    is_anchor = True  # `product` describes it

    def infer(self, a: Meta, b: Meta, bias: Meta | None, addend: Meta | None) -> Meta:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        require(a.shape[-1] == b.shape[-2], f"the inner sizes must be equal, got {shapes}")
        for other in filter(None, (b, bias)):
            require(a.dtype is other.dtype, f"dtypes must be equal, got {a.dtype}, {other.dtype}")
        on_cpu = a.device.type != "cuda" and a.dtype is not dtypes.bool_
        require(a.dtype.is_floating_point or on_cpu, f"{a.dtype} is not supported on {a.device}")
        row = b.shape[-1:]
        require(not bias or bias.shape == row, f"the bias must have shape {row}, got {bias}")
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return a.new((*batch, a.shape[-2], *row), self.dtype)

    def product(self, *buffers: Any) -> Product:
        """From the operands and the output. With it a graph can attach formulas to this op."""
        a, b, bias, addend, c = buffers
        return Product(c, a, b, bias, addend)

    def plan(self, plan: Plan, *buffers: Any) -> None:
        gemm(plan, self.product(*buffers))

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(i for i in (0, 1) if needs[1 - i]), ()

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.inputs[:2]
        da = db = None
        narrow = dy.to(ctx.metas[0].dtype)
        if ctx.needs[0]:
            da = _gradient_product(ctx, 0, narrow, b.mT)
        if ctx.needs[1]:
            if ctx.metas[1].ndim == 2 and a.ndim > 2:  # the product then also sums over the batch
                a, narrow = a.flatten(0, -2), narrow.flatten(0, -2)
            db = _gradient_product(ctx, 1, a.mT, narrow)
        return da, db, dy, dy


class Linear(Matmul):
    """x @ weight.T + bias + addend. Matmul on views would do, but each view costs an eager op."""

    def infer(self, a: Meta, b: Meta, bias: Meta | None, addend: Meta | None) -> Meta:
        shapes = f"{tuple(a.shape)} and {tuple(b.shape)}"
        require(a.shape[-1] == b.shape[1], f"the last sizes must be equal, got {shapes}")
        return super().infer(a, b.new(b.shape[::-1]), bias, addend)

    def product(self, *buffers: Any) -> Product:
        x, weight, bias, addend, y = buffers
        return Product(y, x, weight.permute((1, 0)), bias, addend)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), narrow = ctx.inputs[:2], dy.to(ctx.metas[0].dtype)
        dx = _product(Matmul, ctx, 0)(narrow, weight, None, None) if ctx.needs[0] else None
        dw = _product(LinearWeightGrad, ctx, 1)(narrow, x, None, None) if ctx.needs[1] else None
        return dx, dw, dy, dy


class LinearWeightGrad(Matmul):
    """dy.T @ x + bias + addend, where all dims but the last count as rows."""

    is_anchor = False

    def infer(self, a: Meta, b: Meta, bias: Meta | None, addend: Meta | None) -> Meta:
        return super().infer(a.new((a.shape[-1], 1)), b.new((1, b.shape[-1])), bias, addend)

    def plan(self, plan: Plan, *buffers: Any) -> None:
        *factors, bias, addend, dw = buffers
        dy, x = (reshaped(plan, t, (math.prod(t.shape[:-1]), t.shape[-1])) for t in factors)
        gemm(plan, Product(dw, dy.permute((1, 0)), x, bias, addend))

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), narrow = ctx.inputs[:2], dy.to(ctx.metas[0].dtype)
        da = _product(Linear, ctx, 0)(b, narrow, None, None) if ctx.needs[0] else None
        db = _product(Matmul, ctx, 1)(a, narrow, None, None) if ctx.needs[1] else None
        return da, db, dy, dy


def _product(op: type[Matmul], ctx: Context, index: int) -> Matmul:
    """The op for an operand's gradient: unrounded, if the operand was float32 before a cast."""
    was_cast = ctx.metas[index].dtype in dtypes.HALF_FLOATS
    return op(dtypes.float32 if was_cast and ctx.gradient_dtype(index) is dtypes.float32 else None)


def _gradient_product(ctx: Context, index: int, left: Tensor, right: Tensor) -> Tensor:
    """left @ right, laid out as the operand is: a transposed weight gets a transposed gradient."""
    product = _product(Matmul, ctx, index)
    strides = ctx.metas[index].strides
    if strides[-2] == 1 and strides[-1] != 1:
        return product(right.mT, left.mT, None, None).mT
    return product(left, right, None, None)


_MATMUL, _LINEAR = Matmul(), Linear()


def _check_tensors(name: str, *operands: Tensor) -> None:
    for x in operands:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name}: expected tensors, got {type_name(x)}")
        if not x.ndim:
            raise ArgumentError(f"{name}: expected at least one dim, got a 0-d tensor")


@method
def matmul(
    input: Tensor,
    other: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    """The matrix product, with leading dims broadcast. A vector acts as a row or a column.

    As in OneFlow, either operand's last two dims can be swapped, and the result scaled by `alpha`.
    """
    _check_tensors("matmul", input, other)
    if transpose_a or transpose_b or alpha != 1:
        product = matmul(input.mT if transpose_a else input, other.mT if transpose_b else other)
        return product if alpha == 1 else product * alpha
    if other.ndim == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    if input.ndim == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2)
    return _MATMUL(input, other, None, None)


attach("__matmul__", matmul)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias."""
    _check_tensors("linear", input, weight)
    if input.ndim > 1 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return _LINEAR(input, weight, bias, None)
    product = matmul(input, weight.t())
    return product if bias is None else product + bias.to(product.dtype)
