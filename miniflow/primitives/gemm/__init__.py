"""The gemm primitive: matrix products, on any strides, alone or with formulas around them.

The CPU has one kernel of our own (`cpu`). A GPU uses `matvec` for a few rows, `hopper` for a 16-bit
product with an epilogue, and cuBLASLt (`cuda`) for the rest. `product` matches formulas to a
product's rows and columns.
"""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.primitives.elementwise import elementwise, reshaped
from miniflow.primitives.formula.expr import constant, load
from miniflow.primitives.gemm import cpu, cuda, hopper, matvec
from miniflow.primitives.gemm.product import Formulas, Product
from miniflow.runtime.plan import Plan


def gemm(plan: Plan, product: Product) -> None:
    """Plan a product without formulas.

    a and b broadcast to the batch axes of c. c is contiguous, except that there may be gaps between
    its rows. `addend` has the shape and dtype of c, and may be c itself.
    """
    c, a, b, bias, addend, scale = product
    *batch, m, n = c.shape
    k = a.shape[-1]
    if not k:
        terms = [load(i, x.dtype) for i, x in enumerate((bias, addend)) if x]
        elementwise(plan, [sum(terms, constant(0, c.dtype))], [bias, addend], [c])
        return
    if plan.is_cuda and (flat := product.flat()) and matvec.launch(plan, flat, Formulas()):
        return
    if scale and (plan.is_cuda or a.dtype is dtypes.float64):  # these paths cannot read int8
        stored, b = b, plan.scratch(b.shape, a.dtype, b.meta.dense().strides)
        weight = load(0, stored.dtype).cast(dtypes.compute_type(a.dtype)) * load(1, scale.dtype)
        elementwise(plan, [weight], [stored, scale], [b])
        scale = None
    count = math.prod(batch)
    if math.prod(b.shape[:-2]) == 1:  # one right-hand matrix serves all rows: a single product
        a, b = reshaped(plan, a, (1, count * m, k)), reshaped(plan, b, (1, k, n))
    else:
        a = reshaped(plan, a.expand((*batch, m, k)), (count, m, k))
        b = reshaped(plan, b.expand((*batch, k, n)), (count, k, n))
    c = reshaped(plan, c, (*a.shape[:2], n))
    addend = addend and reshaped(plan, addend, c.shape)
    if plan.is_cuda:
        cuda.launch(plan, c, a, b, bias, addend)
    else:
        cpu.launch(plan, Product(c, a, b, bias, addend, scale))


def gemm_with_formulas(plan: Plan, product: Product, formulas: Formulas) -> bool:
    """Plan a product and its formulas as one kernel, or else add no step and return False."""
    flat = product.flat()
    kernels = (matvec.launch, hopper.launch) if plan.is_cuda else (cpu.launch_with_formulas,)
    return flat is not None and any(launch(plan, flat, formulas) for launch in kernels)
