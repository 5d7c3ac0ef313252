"""Embedding lookup."""

from __future__ import annotations

import operator

from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.indexing import Indexing
from miniflow.primitives import indexing as planner
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

_ROWS = Indexing("embedding", axes=(0,), position=0)


class Embedding(OpExpr):
    """Looks up one row of `weight` for each id. Operands: (ids, weight).

    Row `padding_idx` gets no gradient.
    """

    padding_idx: int | None
    saved_inputs = (0,)

    def infer(self, ids: Meta, weight: Meta) -> Meta:
        require(weight and weight.ndim == 2, f"the weight must be a matrix, got {weight}")
        return weight.new(_ROWS.shape(weight, [ids]))

    def plan(self, plan: Plan, ids: Buffer, weight: Buffer, y: Buffer) -> None:
        planner.take(plan, y, _ROWS.places(weight, [ids]))

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[None, Tensor]:
        return None, EmbeddingGrad(ctx.metas[1].shape[0], self.padding_idx)(dy, ctx.inputs[0], None)


class EmbeddingGrad(OpExpr):
    """The gradient of an embedding's weight: adds each row of dy to the row that its id names.

    Operands: (dy, ids, addend). The sums start from `addend`, or from zeros if that is None.

    A graph may place the result in the memory of a contiguous addend, and then only the rows in use
    are touched. That is how the gradient of an output layer with a tied weight is added to the
    embedding's.
    """

    rows: int
    padding_idx: int | None
    saved_inputs = (1,)
    addend_operand = 2
    in_place_operands = (2,)

    def infer(self, dy: Meta, ids: Meta, addend: Meta | None) -> Meta:
        y = dy.new((self.rows, dy.shape[-1]), addend.dtype if addend else None)
        require(not addend or addend.shape == y.shape, f"the addend must match {y}, got {addend}")
        return y

    def plan(self, plan: Plan, dy: Buffer, ids: Buffer, addend: Buffer | None, y: Buffer) -> None:
        if addend is None:
            fill(plan, y, 0)
        else:
            planner.take(plan, y, planner.Places(addend))
        skipped = -1 if self.padding_idx is None else self.padding_idx
        dy = dy if dy.dtype is y.dtype else contiguous(plan, dy, y.dtype)
        planner.combine(plan, "sum", _ROWS.places(y, [ids])._replace(skipped=skipped), dy)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor, None, Tensor]:
        ids = ctx.inputs[1]
        rows = Embedding(self.padding_idx)(ids, dy)
        if self.padding_idx is not None:
            rows = rows.masked_fill((ids == self.padding_idx).unsqueeze(-1), 0)
        return rows, None, dy


_UNPADDED = Embedding(None)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the ids in `input` name. Row `padding_idx` gets no gradient."""
    if padding_idx is None:
        return _UNPADDED(input, weight)
    padding_idx, rows = operator.index(padding_idx), len(weight)
    if not -rows <= padding_idx < rows:
        raise ArgumentError(f"embedding: padding_idx must be one of {rows} rows, got {padding_idx}")
    return Embedding(padding_idx % rows)(input, weight)
