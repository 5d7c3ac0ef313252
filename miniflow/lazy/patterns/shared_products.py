"""Merges the products of one tensor with several weights, such as q, k and v, into one product.

    before:  q = linear(x, wq); k = linear(x, wk); v = linear(x, wv)
    after:   q, k, v = linear(x, cat([wq, wk, wv])).split(sizes, -1)

The products in backward merge too, and the gradient of x then needs no additions.
"""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.core.modes import switched
from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter, Use
from miniflow.ops.concatenation import cat
from miniflow.ops.convert import Copy
from miniflow.ops.matmul import Linear, Matmul

_SMALL_WEIGHTS = 1 << 16  # elements


def shared_operand(rewriter: Rewriter, instruction: Instruction) -> bool:
    if (kind := _kind(rewriter, instruction)) is None:
        return False
    x = rewriter.operands(instruction)[0]
    readers = rewriter.users.get(x.uncast().ref.value, [])
    casts = [cast.outputs[0].value for cast in readers if cast.is_a(Copy)]
    readers = readers + [reader for value in casts for reader in rewriter.users.get(value, [])]
    products = [
        each
        for each in dict.fromkeys(readers)
        if _kind(rewriter, each) == kind and rewriter.operands(each)[0].uncast().same_as(x.uncast())
    ]
    if len(products) < 2 or instruction is not products[0]:
        return False
    _, weights, biases, _ = zip(*([use.uncast() for use in rewriter.operands(p)] for p in products))
    is_linear, is_cast = instruction.is_a(Linear), weights[0].meta.dtype is not x.meta.dtype
    sizes = [each.outputs[0].meta.shape[-1] for each in products]
    if not _pays(x, weights, sizes, has_shadow=is_linear and is_cast):
        return False
    weight = cat([use.tensor() for use in weights], 0 if is_linear else 1)
    bias = cat([use.tensor() for use in biases]) if biases[0].ref else None
    with switched(autocast=((x.meta.device.type, x.meta.dtype),) if is_cast else ()):
        y = instruction.expr(x.tensor(), weight, bias, None)
    return all(map(rewriter.replace, products, y.split(sizes, -1)))


def _kind(rewriter: Rewriter, product: Instruction) -> object:
    """A key that is equal for products that can merge, or None if this product cannot merge."""
    if not product.is_a(Linear(), Matmul()) or product.outputs[0].value.successor:
        return None
    # A product that the loss does not depend on stays apart, since its weight must get no gradient.
    node = product.node
    if rewriter.is_observed(node) or not rewriter.is_reached(node) or product.in_backward:
        return None
    x, weight, bias, addend = rewriter.operands(product)
    held = [use.uncast() for use in (weight, bias) if use.ref]
    if addend.ref or weight.meta.ndim != 2 or any(use.ref.value.producer for use in held):
        return None
    stored = {use.meta.dtype for use in held}
    is_autocast = stored == {dtypes.float32} and x.meta.dtype in dtypes.HALF_FLOATS
    if not (stored == {x.meta.dtype} or is_autocast) or not product.outputs[0].meta.numel:
        return None
    return product.expr, product.region, x.meta, stored, [use.edge is None for use in held]


def _pays(x: Use, weights: tuple[Use, ...], sizes: list[int], has_shadow: bool) -> bool:
    """Whether merging gains more than it costs to concatenate the weights at every step.

    The concatenation is free if `weight_shadows` keeps the weights' 16-bit copies side by side.
    """
    rows, on_gpu = math.prod(x.meta.shape[:-1]), x.meta.device.type == "cuda"
    if on_gpu:
        if any(size * x.meta.dtype.itemsize % ALIGNMENT for size in sizes):
            return False  # unmerged, `padded_rows` can align each result for the tensor cores
        return has_shadow or rows >= (8192 if x.meta.dtype in dtypes.HALF_FLOATS else 1024)
    is_small = sum(use.meta.numel for use in weights) <= _SMALL_WEIGHTS
    return rows >= (8 if is_small else 1024)
