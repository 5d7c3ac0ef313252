"""A linear layer with an epilogue, as one op for eager mode. A graph fuses such pairs itself.

An epilogue is an elementwise formula that the product's kernel applies to its result.
"""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.call import prepare
from miniflow.core.modes import thread
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import cat
from miniflow.ops.matmul import Linear
from miniflow.ops.pointwise import Pointwise
from miniflow.primitives.gemm import gemm, gemm_with_formulas, hopper
from miniflow.primitives.gemm.product import Formulas
from miniflow.runtime.plan import Plan


class LinearWithEpilogue(OpExpr):
    """A linear layer followed by the elementwise op `epilogue`, in one kernel where possible.

    Operands: (x, weight, bias, *others). The layer's result z is cut along its last dim into
    `chunks` parts. Outputs: (epilogue(*others, *parts), z), where z is kept for the gradient.
    """

    layer: Linear
    epilogue: Pointwise
    chunks: int
    policy = Policy.HALF
    differentiable_outputs = 1

    def infer(self, x: Meta, weight: Meta, bias: Meta | None, *others: Meta) -> tuple[Meta, Meta]:
        z = self.layer.infer(x, weight, bias, None)
        chunk = z.new((*z.shape[:-1], z.shape[-1] // self.chunks))
        (formula,) = self.epilogue.formulas(*others, *[chunk] * self.chunks)
        return chunk.new(dtype=formula.dtype), z

    def plan(self, plan: Plan, *buffers: Any) -> None:
        x, weight, bias, *operands, y, z = buffers
        product, width = self.layer.product(x, weight, bias, None, z), y.shape[-1]
        operands += [z.narrow(z.meta.ndim - 1, i * width, width) for i in range(self.chunks)]
        (loop,) = self.epilogue.loops(*(each.meta for each in operands))
        formulas = Formulas(epilogues=[loop.bound(operands, [y])])
        is_worth_trying = not plan.is_cuda or hopper.is_likely_quicker(plan.gpu, product)
        if not (is_worth_trying and gemm_with_formulas(plan, product, formulas)):
            gemm(plan, product)
            loop.run(plan, operands, [y])

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(len(metas))), (0, 1)

    def gradient(self, ctx: Context, dy: Tensor, _: None = None) -> tuple[Tensor | None, ...]:
        others, (y, z) = ctx.inputs[3:], ctx.outputs
        operands = [*others, *z.chunk(self.chunks, -1)]
        metas = (*ctx.metas[3:], *(chunk._meta for chunk in operands[len(others) :]))
        needs = (*ctx.needs[3:], *[True] * self.chunks)
        inner = Context(operands, [y], needs, prepare(self.epilogue, (), *metas)[0], ())
        grads = list(self.epilogue.gradient(inner, dy))
        dz = cat(grads[len(others) :], -1) if self.chunks > 1 else grads[-1]
        return *self.layer.gradient(ctx, dz)[:3], *grads[: len(others)]

    def decompose(self, x: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
        z = self.layer(x, weight, bias, None)
        return self.epilogue(*others, *(z.chunk(self.chunks, -1) if self.chunks > 1 else [z]))

    def __repr__(self) -> str:
        return f"linear+{self.epilogue.name}"


def linear_with_epilogue(
    epilogue: Pointwise,
    layer: tuple[Tensor, Tensor, Tensor | None],
    *others: Any,
    chunks: int = 1,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """`layer` holds the arguments of `linear`, and `dtype` is that of its result."""
    op = LinearWithEpilogue(Linear(dtype), epilogue, chunks)
    # A graph gets the separate ops, because it can then fuse the gradient's formulas as well.
    if thread.modes.tracer or not len(layer[1]):
        return op.decompose(*layer, *others)
    return op(*layer, *others)[0]
