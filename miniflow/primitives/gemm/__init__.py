"""The gemm primitive: matrix products, on any strides."""

from __future__ import annotations

import math

from miniflow.primitives.elementwise import elementwise, reshaped
from miniflow.primitives.formula.expr import constant, load
from miniflow.primitives.gemm import cpu, cuda
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def gemm(
    plan: Plan,
    c: Buffer,
    a: Buffer,
    b: Buffer,
    bias: Buffer | None = None,
    addend: Buffer | None = None,
) -> None:
    """c = a @ b + bias + addend, where a and b broadcast to the batch axes of c.

    c is contiguous, but for any gaps between its rows. `bias` is a row. `addend` has the shape
    and dtype of c, and may be c itself.
    """
    *batch, m, n = c.shape
    k = a.shape[-1]
    if not k:
        terms = [load(i, x.dtype) for i, x in enumerate((bias, addend)) if x]
        elementwise(plan, [sum(terms, constant(0, c.dtype))], [bias, addend], [c])
        return
    count = math.prod(batch)
    if math.prod(b.shape[:-2]) == 1:  # one right-hand matrix serves all rows: a single product
        a, b = reshaped(plan, a, (1, count * m, k)), reshaped(plan, b, (1, k, n))
    else:
        a = reshaped(plan, a.expand((*batch, m, k)), (count, m, k))
        b = reshaped(plan, b.expand((*batch, k, n)), (count, k, n))
    c = reshaped(plan, c, (*a.shape[:2], n))
    addend = addend and reshaped(plan, addend, c.shape)
    (cuda if plan.is_cuda else cpu).launch(plan, c, a, b, bias, addend)
