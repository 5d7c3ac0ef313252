"""Hand-written layer norm and RMS norm, with their weights and biases."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction
from miniflow.lazy.rewriter import Rewriter, Use, either_order
from miniflow.ops.fused.norm import normalize

NORMS = ("layer_norm", "rms_norm")
GAMMA, BETA, BIAS, SKIP, EPSILON = range(1, 6)  # among the Norm op's operands


def plain_norm(rewriter: Rewriter, instruction: Instruction) -> bool:
    """z / sqrt(mean(z * z) + epsilon), or z * rsqrt(...), where z may be x - mean(x)."""
    name = instruction.expr.name
    if name not in ("mul", "div"):
        return False
    dtype = instruction.outputs[0].meta.dtype
    for top, root in either_order(rewriter.operands(instruction))[: 2 if name == "mul" else 1]:
        for radicand in root.made_by("rsqrt" if name == "mul" else "sqrt"):
            for variance, epsilon in either_order(radicand.uncast().made_by("add")):
                # `weight * z / root` multiplies first.
                for z, weight in [(top, None), *either_order(top.made_by("mul"))]:
                    if (y := _normalized(z, variance, epsilon, dtype)) is not None:
                        return rewriter.replace(instruction, y * weight.tensor() if weight else y)
    return False


def _normalized(z: Use, variance: Use, epsilon: Use, dtype: dtypes.dtype) -> Tensor | None:
    """z / sqrt(variance + epsilon) by the fused op, if that variance is z's own."""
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
    return normalize(seen, epsilon=epsilon.number, centered=centered, dtype=dtype)[0]


def _row_mean_of(use: Use) -> Use | None:
    """What `use` is the mean of, along the last axis and with that axis kept."""
    name, reduced = "mean", use.uncast()
    if (quotient := reduced.made_by("div")) and quotient[1].number:
        name, reduced = "sum", quotient[0]
    reduction: Any = reduced.producer(name, reshaped=True)
    if not reduction:
        return None
    (x,) = reduced.made_by(name, reshaped=True)
    along_rows = reduction.expr.axes == (x.meta.ndim - 1,)
    divides = name == "mean" or x.meta.shape[-1:] == (quotient[1].number,)
    return x if along_rows and divides and use.meta.shape == (*x.meta.shape[:-1], 1) else None


def _averaged_square(use: Use) -> tuple[Use | None, Use | None]:
    """z, if `use` is mean(z * z); and x, if it is the variance of x."""
    if (squares := _row_mean_of(use)) is None:
        return None, None
    factors = squares.uncast().made_by("square", "mul")
    if factors and factors[0].same_as(factors[-1]):
        return factors[0], _centered(factors[0])
    return None, _centered(squares, "squared_gap")  # as `var` computes it


def _centered(use: Use, difference: str = "sub") -> Use | None:
    """x, if `use` is x - mean(x)."""
    terms = use.uncast().made_by(difference)
    averaged = _row_mean_of(terms[1]) if terms and terms[1].ref else None
    return terms[0] if averaged and terms[0].uncast().same_as(averaged.uncast()) else None


def affine(rewriter: Rewriter, instruction: Instruction) -> bool:
    """norm(x) * gamma, and then + beta."""
    slot = {"mul": GAMMA, "add": BETA}.get(instruction.expr.name)
    for y, row in either_order(rewriter.operands(instruction)) if slot else []:
        norm: Any = y.uncast().producer(*NORMS)
        if not (norm and slot and row.ref and y.is_only_use and y.uncast().is_only_use):
            continue
        operands = [use.tensor() for use in rewriter.operands(norm)]
        x, is_free = operands[0], all(given is None for given in operands[slot : SKIP + 1])
        allowed = (x.dtype, dtypes.compute_type(x.dtype))
        if is_free and row.meta.shape == x.shape[-norm.expr.axes :] and row.meta.dtype in allowed:
            operands[slot] = row.tensor()
            expr = norm.expr.replace(dtype=instruction.outputs[0].meta.dtype)
            return rewriter.replace(instruction, expr(*operands)[0])
    return False
