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
    """The matrix product a @ b + bias + addend. Dims before the last two broadcast as a batch.

    Operands: (a, b, bias, addend). a and b have at least two dims. `bias` is one row and `addend`
    has the result's shape, and either may be None.
    """

    dtype: dtypes.dtype | None = None  # of the result: float32 avoids rounding it to 16 bits
    policy = Policy.HALF
    bias_operand, addend_operand, in_place_operands = 2, 3, (3,)
    any_row_pitch = wants_aligned_rows = True
    is_anchor = True  # a graph may fuse neighbouring formulas into the Product from `product`
    roles = "the left operand", "the right operand", "the bias"  # for error messages

    def infer(self, a: Meta, b: Meta, bias: Meta | None, addend: Meta | None) -> Meta:
        if a.shape[-1] != b.shape[-2]:
            raise ArgumentError(_unequal_inner_sizes(a.shape, b.shape))
        for role, other in zip(self.roles[1:], (b, bias)):
            if other and other.dtype is not a.dtype:
                got = f"{a.dtype} for {self.roles[0]} and {other.dtype} for {role}"
                raise ArgumentError(f"dtypes must be equal, got {got}: convert one with .to(dtype)")
        on_cpu = a.device.type != "cuda" and a.dtype is not dtypes.bool_
        require(a.dtype.is_floating_point or on_cpu, f"{a.dtype} is not supported on {a.device}")
        row = b.shape[-1:]
        require(not bias or bias.shape == row, f"the bias must have shape {row}, got {bias}")
        try:
            batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ArgumentError:
            got = f"got shapes {tuple(a.shape)} and {tuple(b.shape)}"
            raise ArgumentError(f"the dims before the last two must broadcast, {got}") from None
        return a.new((*batch, a.shape[-2], *row), self.dtype)

    def product(self, *buffers: Any) -> Product:
        """Describe the work as a Product, given the buffers of the operands and the output."""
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
    """A linear layer: x @ weight.T + bias + addend.

    Operands: (x, weight, bias, addend), of which the last two may be None. Matmul on a transposed
    view would compute the same, but in eager mode that view would cost one more op.
    """

    roles = "the input", "the weight", "the bias"

    def infer(self, a: Meta, b: Meta, bias: Meta | None, addend: Meta | None) -> Meta:
        if a.shape[-1] != b.shape[1]:
            raise ArgumentError(_unequal_features(a.shape, b.shape))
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
    """The gradient of a linear layer's weight: dy.T @ x + bias + addend.

    Operands: (dy, x, bias, addend), of which the last two may be None. All the dims of dy and x but
    the last count as rows.
    """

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


def _unequal_inner_sizes(left: Shape, right: Shape) -> str:
    rows = f"{right[-2]} rows" if len(right) > 1 else f"{right[0]} elements"
    return (
        f"the inner sizes must be equal, but the left operand, of shape {tuple(left)}, has a last "
        f"size of {left[-1]} and the right operand, of shape {tuple(right)}, has {rows}"
    )


def _unequal_features(x: Shape, weight: Shape) -> str:
    return (
        f"the last sizes must be equal, but the input, of shape {tuple(x)}, has {x[-1]} features "
        f"and the weight, of shape {tuple(weight)}, takes in_features={weight[1]}"
    )


def _product(op: type[Matmul], ctx: Context, index: int) -> Matmul:
    """The op for an operand's gradient. Its result is float32 if the operand was cast from that."""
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
            raise ArgumentError(
                f"{name}: expected at least one dim, got a 0-d tensor: to scale, use *"
            )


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

    >>> a = flow.tensor([[1.0, 2.0], [3.0, 4.0]])
    >>> flow.matmul(a, flow.ones(2))
    tensor([3., 7.])
    >>> (flow.ones(5, 3, 2) @ a).shape == (5, 3, 2)
    True
    """
    _check_tensors("matmul", input, other)
    if transpose_a or transpose_b or alpha != 1:
        product = matmul(input.mT if transpose_a else input, other.mT if transpose_b else other)
        return product if alpha == 1 else product * alpha
    if other.ndim > 1 and input.ndim > 1:
        return _MATMUL(input, other, None, None)
    if input.shape[-1] != other.shape[-2:][0]:  # checked here, to report a vector's own shape
        raise ArgumentError(f"matmul: {_unequal_inner_sizes(input.shape, other.shape)}")
    if other.ndim == 1:
        return matmul(input, other.unsqueeze(1)).squeeze(-1)
    return matmul(input.unsqueeze(0), other).squeeze(-2)


attach("__matmul__", matmul)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, where `weight` has the shape (out_features, in_features).

    >>> weight = flow.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    >>> F.linear(flow.tensor([[2.0, 3.0]]), weight, flow.ones(3))
    tensor([[3., 4., 6.]])
    """
    _check_tensors("linear", input, weight)
    if input.ndim > 1 and weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return _LINEAR(input, weight, bias, None)
    if weight.ndim == 2 and input.shape[-1] != weight.shape[1]:
        raise ArgumentError(f"linear: {_unequal_features(input.shape, weight.shape)}")
    product = matmul(input, weight.t())
    return product if bias is None else product + bias.to(product.dtype)
