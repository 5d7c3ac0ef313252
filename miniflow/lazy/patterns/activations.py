"""Replaces hand-written tanh-GELU and SiLU, and their products with another tensor, by fused ops.

    before:  x * sigmoid(x) * y
    after:   fused_silu_mul(x, y)

The rules run in turn: the first two find the activation, and `gated` then finds the product.
"""

from __future__ import annotations

import itertools
import math

from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.activations import FAST_GELU, SIGMOID, SILU, TANH, gelu, silu
from miniflow.ops.arithmetic import ADD, CUBE, MUL, SQUARE
from miniflow.ops.fused.fast_gelu_mul import fused_fast_gelu_mul
from miniflow.ops.fused.silu_mul import fused_silu_mul

_SCALE = math.sqrt(2 / math.pi)
_GELU_POLYNOMIAL = [0, _SCALE, 0, 0.044715 * _SCALE]


def tanh_gelu(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches 0.5 * x * (1 + tanh(a * (x + c * x**3))), with factors and terms in any order."""
    if not instruction.is_a(MUL):
        return False
    factors = [f for x in rewriter.operands(instruction) for f in x.made_by(MUL) or [x]]
    tensors = [factor for factor in factors if factor.number is None]
    if math.prod(f.number for f in factors if f.number is not None) != 0.5:
        return False
    for x, gate in either_order(tensors):
        for one, tanh in either_order(gate.made_by(ADD)):
            inner = tanh.made_by(TANH)
            found = _polynomial(inner[0], x) if inner and one.number == 1 else None
            pairs = itertools.zip_longest(found or [], _GELU_POLYNOMIAL, fillvalue=0)
            if all(math.isclose(a, b, rel_tol=1e-7) for a, b in pairs):
                return rewriter.replace(instruction, gelu(x.tensor(), approximate="tanh"))
    return False


def _polynomial(use: Use, x: Use, depth: int = 8) -> list[float] | None:
    """The coefficients of `use` as a polynomial in x, lowest first, or None if it is not one."""
    if use.number is not None:
        return [use.number]
    if use.uncast().same_as(x.uncast()):
        return [0, 1]
    source = use.producer(ADD, MUL, SQUARE, CUBE) if depth else None
    parts = [_polynomial(y, x, depth - 1) for y in use.made_by(source.expr)] if source else []
    known = [part for part in parts if part is not None]
    if not source or len(known) < len(parts):
        return None
    if source.is_a(ADD):
        return [a + b for a, b in itertools.zip_longest(*known, fillvalue=0)]
    product = [1.0]
    for factor in known * (2 if source.is_a(SQUARE) else 3 if source.is_a(CUBE) else 1):
        grown = [0.0] * (len(product) + len(factor) - 1)
        for (i, a), (j, b) in itertools.product(enumerate(product), enumerate(factor)):
            grown[i + j] += a * b
        product = grown
    return product


def sigmoid_times_itself(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches x * sigmoid(x), which is SiLU."""
    if instruction.is_a(MUL):
        for x, gate in either_order(rewriter.operands(instruction)):
            if any(x.same_as(inner) for inner in gate.made_by(SIGMOID)):
                return rewriter.replace(instruction, silu(x.tensor()))
    return False


def gated(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches gelu(x, approximate="tanh") * y and silu(x) * y."""
    if not instruction.is_a(MUL):
        return False
    for gate, y in either_order(rewriter.operands(instruction)):
        for activation, fused in ((FAST_GELU, fused_fast_gelu_mul), (SILU, fused_silu_mul)):
            for x in gate.made_by(activation):
                alike = y.ref and (x.meta.shape, x.meta.dtype) == (y.meta.shape, y.meta.dtype)
                if alike and x.meta.dtype.is_floating_point:
                    return rewriter.replace(instruction, fused(x.tensor(), y.tensor()))
    return False
