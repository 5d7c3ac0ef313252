"""Replaces a hand-written layer norm or RMS norm, with its weight and bias, by the fused norm op.

    before:  x * rsqrt(mean(x * x, -1, keepdim=True) + eps) * weight
    after:   rms_norm(x, weight, eps)

`plain_norm` finds the normalization, and `affine` then moves the weight and the bias into the op.
"""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction, Op
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.arithmetic import ADD, DIV, MUL, RSQRT, SQRT, SQUARE, SUB
from miniflow.ops.composed.statistics import SQUARED_GAP, UNROUNDED_SQUARE
from miniflow.ops.fused.norm import Norm, normalize
from miniflow.ops.reductions import Mean, Sum

GAMMA, BETA = 1, 2  # the positions of the weight and the bias among Norm's operands


def plain_norm(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches z / sqrt(mean(z * z) + epsilon) or z * rsqrt(...), where z may be x - mean(x)."""
    multiplies = instruction.is_a(MUL)
    if not instruction.is_a(MUL, DIV):
        return False
    dtype = instruction.outputs[0].meta.dtype
    for top, root in either_order(rewriter.operands(instruction))[: 2 if multiplies else 1]:
        for radicand in root.made_by(RSQRT if multiplies else SQRT):
            for variance, epsilon in either_order(radicand.uncast().made_by(ADD)):
                # In `weight * z / root`, the numerator is the product of z and the weight.
                for z, weight in [(top, None), *either_order(top.made_by(MUL))]:
                    if (y := _normalized(z, variance, epsilon, dtype)) is not None:
                        return rewriter.replace(instruction, y * weight.tensor() if weight else y)
    return False


def _normalized(z: Use, variance: Use, epsilon: Use, dtype: dtypes.dtype) -> Tensor | None:
    """Compute z / sqrt(variance + epsilon) with the fused op, if `variance` is computed from z."""
    if not z.ref or epsilon.number is None:
        return None
    squared, also_x = _averaged_square(variance)
    x = _centered(z)
    centered = bool(x and also_x and x.uncast().same_as(also_x.uncast()))
    source = (x if x and centered else z).uncast()
    if not (centered or (squared and source.same_as(squared.uncast()))):
        return None
    if not source.meta.dtype.is_floating_point:
        return None
    seen = source.tensor().to(dtype) if dtype is dtypes.float64 else source.tensor()
    return normalize(seen, epsilon=epsilon.number, centered=centered, dtype=dtype)


def _row_mean_of(use: Use) -> Use | None:
    """Returns x if `use` is x.mean(-1, keepdim=True), or the same as a sum and a division."""
    op: Op
    op, reduced = Mean, use.uncast()
    if (quotient := reduced.made_by(DIV)) and quotient[1].number:
        op, reduced = Sum, quotient[0]
    reduction: Any = reduced.producer(op, reshaped=True)
    if not reduction:
        return None
    (x,) = reduced.made_by(op, reshaped=True)
    along_rows = reduction.expr.axes == (x.meta.ndim - 1,)
    divides = op is Mean or x.meta.shape[-1:] == (quotient[1].number,)
    return x if along_rows and divides and use.meta.shape == (*x.meta.shape[:-1], 1) else None


def _averaged_square(use: Use) -> tuple[Use | None, Use | None]:
    """Returns (z, x): z if `use` is mean(z * z), and x if it is the variance of x, or else None."""
    if (squares := _row_mean_of(use)) is None:
        return None, None
    factors = squares.uncast().made_by(SQUARE, UNROUNDED_SQUARE, MUL)
    if factors and factors[0].same_as(factors[-1]):
        return factors[0], _centered(factors[0])
    return None, _centered(squares, SQUARED_GAP)  # as `var` computes it


def _centered(use: Use, difference: Op = SUB) -> Use | None:
    """Returns x if `use` is x - mean(x)."""
    terms = use.uncast().made_by(difference)
    averaged = _row_mean_of(terms[1]) if terms and terms[1].ref else None
    return terms[0] if averaged and terms[0].uncast().same_as(averaged.uncast()) else None


def affine(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches norm(x) * gamma or norm(x) + beta, and makes gamma or beta an operand of the norm."""
    slot = GAMMA if instruction.is_a(MUL) else BETA if instruction.is_a(ADD) else None
    for y, row in either_order(rewriter.operands(instruction)) if slot else []:
        norm: Any = y.uncast().producer(Norm)
        if not (norm and slot and row.ref and y.is_only_use and y.uncast().is_only_use):
            continue
        operands = [use.tensor() for use in rewriter.operands(norm)]
        x, is_free = operands[0], all(given is None for given in operands[slot : BETA + 1])
        allowed = (x.dtype, dtypes.compute_type(x.dtype))
        if is_free and row.meta.shape == x.shape[-norm.expr.axes :] and row.meta.dtype in allowed:
            operands[slot] = row.tensor()
            expr = norm.expr.replace(dtype=instruction.outputs[0].meta.dtype)
            return rewriter.replace(instruction, expr(*operands)[0])
    return False
