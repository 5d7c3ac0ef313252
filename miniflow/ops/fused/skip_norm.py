"""A transformer's residual addition and the norm that follows it, as one op for eager mode."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.meta import Meta
from miniflow.core.live import as_float
from miniflow.core.modes import autocast_dtype
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.fused.norm import (
    Norm,
    OverRows,
    check_operand,
    elements,
    norm_formulas,
    norm_gradient_formulas,
    result_dtype,
)
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.elementwise import fill
from miniflow.primitives.formula.rows import is_summed, summed
from miniflow.runtime.plan import Plan

__all__ = ["skip_layer_norm", "skip_rms_norm"]


def _total(x: Any, bias: Any, skip: Any, alpha: Any) -> Any:
    total = x if bias is None else x + bias
    return total if skip is None else total + skip * alpha


class SkipNorm(Norm):
    """The layer norm (if `centered`) or RMS norm of x + bias + alpha * skip, over the last axis.

    Operands: (x, gamma, beta, bias, skip, epsilon, alpha). Outputs: (y, mean, inv_std). The sum is
    not stored: the gradient computes it again.
    """

    saved_inputs = (0, 1, 3, 4, 5, 6)  # type: ignore[assignment]
    names = "skip_rms_norm", "skip_layer_norm"

    def infer(self, x: Meta, *operands: Any) -> Any:
        gamma, beta, bias, skip, _, _ = operands
        outer, inner = self.split(x)
        check_operand("skip", skip, x.shape)
        compute = dtypes.compute_type(dtypes.promote_types(x.dtype, (skip or x).dtype))
        for name, meta in (("the weight", gamma), ("beta", beta), ("the bias", bias)):
            check_operand(name, meta, inner, x.dtype, compute)
        statistic = x.new(outer, compute)
        return x.new(dtype=self.dtype), statistic if self.centered else None, statistic

    def loops(self, *metas: Any) -> list[Loop]:
        x, gamma, beta, bias, skip, epsilon, alpha = elements(metas, self.dtype)
        total = _total(x, bias, skip, alpha)
        y, *statistics = norm_formulas(total, gamma, beta, epsilon, self.centered)
        return [self.loop(metas[0], [y.cast(self.dtype), *statistics], per_row=(8, 9))]

    def plan(self, plan: Plan, *buffers: Any) -> None:
        LoopOp.plan(self, plan, *buffers)

    def decompose(self, x: Tensor, *operands: Any) -> Tensor:
        gamma, beta, bias, skip, epsilon, alpha = operands
        compute = dtypes.compute_type(self.dtype)
        total = _total(x.to(compute), bias, None if skip is None else skip.to(compute), alpha)
        return super().decompose(total, gamma, beta, epsilon)

    def gradient(self, ctx: Context, dy: Tensor) -> Any:
        x, gamma, _, bias, skip, _, alpha = ctx.inputs
        wanted = tuple(ctx.gradient_dtype(i) if ctx.needs[i] else None for i in range(5))
        backward = SkipNormGrad(1, self.centered, wanted)
        return backward(dy, x, gamma, bias, skip, alpha, *ctx.outputs[1:])


class SkipNormGrad(OverRows):
    """The gradients of x, gamma, beta, bias and skip, for skip_layer_norm or skip_rms_norm.

    Operands: (dy, x, gamma, bias, skip, alpha, mean, inv_std).
    """

    wanted: tuple[dtypes.dtype | None, ...]  # each gradient's dtype, or None to leave it out
    names = "skip_rms_norm_grad", "skip_layer_norm_grad"

    def infer(self, dy: Meta, x: Meta, *others: Any) -> Any:
        shapes = x.shape, *[x.shape[-1:]] * 3, x.shape
        return tuple(dtype and x.new(shape, dtype) for shape, dtype in zip(shapes, self.wanted))

    def loops(self, *metas: Any) -> list[Loop]:
        dy, x, gamma, bias, skip, alpha, *statistics = elements(metas, metas[-1].dtype)
        total = _total(x, bias, skip, alpha)
        dx, *affine = norm_gradient_formulas(dy, total, gamma, *statistics)
        formulas = [dx, *affine, summed(dx), dx * alpha]
        given = [
            (formula if is_summed(formula) else formula.cast(dtype)) if dtype else None
            for formula, dtype in zip(formulas, self.wanted)
        ]
        return [self.loop(metas[1], given, per_row=(6, 7))]

    def plan(self, plan: Plan, *buffers: Any) -> None:
        if buffers[0].meta.numel:
            super().plan(plan, *buffers)
        else:
            for result in filter(None, buffers[plan.operand_count :]):
                fill(plan, result, 0)


def _skip_norm(name: str, centered: bool, epsilon: float, alpha: float, *tensors: Any) -> Tensor:
    x, _, _, _, skip = tensors
    dtype = result_dtype(name, x)
    if x.ndim < 2:
        raise ArgumentError(f"{name}: expected at least 2 dims, got {x._meta}")
    if isinstance(skip, Tensor) and skip.dtype is not x.dtype:
        if not autocast_dtype(x.device):
            raise ArgumentError(f"{name}: skip must be {x.dtype} like x, got {skip.dtype}")
        dtype = dtypes.promote_types(dtype, skip.dtype)
    return SkipNorm(1, centered, dtype)(*tensors, as_float(epsilon), as_float(alpha))[0]


def skip_layer_norm(
    x: Tensor,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    epsilon: float = 1e-5,
    alpha: float = 1.0,
) -> Tensor:
    """The layer norm of x + bias + alpha * skip over the last axis, times gamma, plus beta."""
    return _skip_norm("skip_layer_norm", True, epsilon, alpha, x, gamma, beta, bias, skip)


def skip_rms_norm(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    epsilon: float = 1e-5,
    alpha: float = 1.0,
) -> Tensor:
    """The RMS norm of x + bias + alpha * skip over the last axis, times weight."""
    return _skip_norm("skip_rms_norm", False, epsilon, alpha, x, weight, None, bias, skip)
