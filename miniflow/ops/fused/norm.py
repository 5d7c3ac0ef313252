"""Layer norm and RMS norm, with a transformer's residual connection in front of them if wanted."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import integers, wrap_axis
from miniflow.core.live import as_float
from miniflow.core.modes import autocast_dtype, is_grad_enabled
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.random import Dropout
from miniflow.primitives import norm as planner
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.primitives.rowwise import as_rows
from miniflow.runtime.plan import Plan

__all__ = [
    "fuse_layer_norm_grad",
    "layer_norm",
    "layer_norm_affine",
    "rms_norm",
    "skip_layer_norm",
    "skip_rms_norm",
]

_NO_DROPOUT = (None, None, None)


def _check(name: str, meta: Meta | None, shape: Sequence[int], *allowed: dtypes.dtype) -> None:
    """An optional operand's shape, and its dtype: one of `allowed`, or else any floating one."""
    if meta is None:
        return
    fits = meta.shape == shape and not meta.is_number
    require(fits, f"{name} must have shape {tuple(shape)}, got {meta}")
    listed = " or ".join(dict.fromkeys(dtype._name for dtype in allowed)) or "floating"
    fits = meta.dtype in allowed if allowed else meta.dtype.is_floating_point
    require(fits, f"{name} must be {listed}, got {meta}")


class OverRows(OpExpr):
    axes: int  # how many, from the end, make up a row
    centered: bool  # layer norm subtracts the mean; RMS norm does not
    names: ClassVar[tuple[str, str]]  # without and with that

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.names[self.centered]

    def split(self, x: Meta) -> tuple[Sequence[int], Sequence[int]]:
        """The shape that counts the rows, and the shape of one."""
        require(0 < self.axes <= x.ndim, f"cannot normalise the last {self.axes} dims of {x}")
        require(x.dtype.is_floating_point, f"expected floats, got {x}")
        return x.shape[: -self.axes], x.shape[-self.axes :]


class Norm(OverRows):
    """(x, gamma, beta, bias, skip, epsilon, alpha, key, p, scale) -> (y, total, mean, inv_std).

    `total` is alpha * skip + dropout(x + bias), and `y` is the norm of that as it is stored.
    """

    dtype: dtypes.dtype
    total_dtype: dtypes.dtype | None  # None: it is not written

    differentiable_outputs = 2
    saved_inputs = (0, 1, 3, 4, 5, 6, 7, 8, 9)  # with a prologue, x and skip only for `decompose`
    saved_outputs = (1, 2, 3)
    names = "rms_norm", "layer_norm"

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        """Under autocast, 16-bit parameters may meet an x of another dtype."""
        wanted: list[Any] = [None] * len(metas)
        for index, meta in enumerate(metas[1:4], 1):
            if autocast and meta and meta.dtype in dtypes.HALF_FLOATS:
                wanted[index] = None if meta.dtype is metas[0].dtype else dtypes.float32
        return wanted

    def infer(self, x: Meta, *operands: Meta | None) -> tuple[Meta | None, ...]:
        gamma, beta, bias, skip = operands[:4]
        outer, inner = self.split(x)
        _check("skip", skip, x.shape)
        compute = dtypes.compute_type(dtypes.promote_types(x.dtype, (skip or x).dtype))
        for name, meta in (("the weight", gamma), ("beta", beta), ("the bias", bias)):
            _check(name, meta, inner, x.dtype, compute)
        require(self.dtype.is_floating_point, f"the result must be floating, got {self.dtype}")
        total = x.new(dtype=self.total_dtype) if self.total_dtype else None
        statistic = x.new(outer, compute)
        return x.new(dtype=self.dtype), total, statistic if self.centered else None, statistic

    def plan(self, plan: Plan, *buffers: Any) -> None:
        *inputs, epsilon, alpha, key, p, scale, y, total, mean, inv_std = buffers
        if not (width := math.prod(y.shape[-self.axes :])):
            for statistic in filter(None, (mean, inv_std)):
                fill(plan, statistic, math.nan)
            return
        matrices = planner.Forward(*(x and as_rows(plan, x, width) for x in (*inputs, y, total)))
        planner.norm(plan, matrices, planner.Shared(mean, inv_std, alpha, key, p, scale), epsilon)

    def decompose(self, x: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
        gamma, beta, bias, skip, epsilon, alpha, *dropout = operands
        compute = dtypes.compute_type(self.total_dtype or x.dtype)
        total = x.to(compute) if bias is None else x.to(compute) + bias
        if dropout[0] is not None:
            total = Dropout()(total, *dropout)
        if skip is not None:
            total = total + alpha * skip.to(compute)
        total = total.to(self.total_dtype)
        row, y = tuple(range(-self.axes, 0)), total.to(compute)
        if self.centered:
            y = y - y.mean(row, keepdim=True)
        y = y * ((y * y).mean(row, keepdim=True) + epsilon).rsqrt()
        y = y if gamma is None else y * gamma
        return (y if beta is None else y + beta).to(self.dtype), total

    def gradient(self, ctx: Context, dy: Tensor | None, d_total: Any) -> Any:
        x, gamma, _, _, _, _, alpha, *dropout = ctx.inputs
        if dy is None:  # only the prologue was used
            dx = d_total if dropout[0] is None else Dropout()(d_total, *dropout)
            return dx, None, None, dx, alpha * d_total if ctx.needs[4] else None
        _, total, mean, inv_std = ctx.outputs
        wanted = tuple([ctx.gradient_dtype(i) if ctx.needs[i] else None for i in range(5)])
        operands = dy, d_total, x if total is None else total, gamma, mean, inv_std
        return NormGrad(self.axes, self.centered, wanted)(*operands, alpha, *dropout)


class NormGrad(OverRows):
    """(dy, d_total, total, gamma, mean, inv_std, alpha, key, p, scale) -> the gradients of
    (x, gamma, beta, bias, skip). Without a prologue, `total` is x."""

    wanted: tuple[dtypes.dtype | None, ...]  # each gradient's dtype, or None to leave it out
    names = "rms_norm_grad", "fuse_layer_norm_grad"

    def infer(self, dy: Meta, d_total: Meta | None, total: Meta, *rest: Any) -> Any:
        gamma, mean, inv_std = rest[:3]
        outer, inner = self.split(total)
        _check("dy", dy, total.shape)
        _check("the gradient of the sum", d_total, total.shape)
        _check("gamma", gamma, inner)
        _check("mean", mean, outer, dtypes.compute_type(total.dtype))
        _check("inv_variance", inv_std, outer, dtypes.compute_type(total.dtype))
        shapes = total.shape, inner, inner, inner, total.shape
        return tuple(dtype and total.new(shape, dtype) for shape, dtype in zip(shapes, self.wanted))

    def plan(self, plan: Plan, *buffers: Any) -> None:
        *inputs, mean, inv_std, alpha, key, p, scale = buffers[: plan.operand_count]
        dx, *sums, d_skip = buffers[plan.operand_count :]
        if not inputs[0].meta.numel:
            for result in filter(None, sums):
                fill(plan, result, 0)
            return
        width = math.prod(inputs[0].shape[-self.axes :])
        matrices = planner.Backward(*(x and as_rows(plan, x, width) for x in (*inputs, dx, d_skip)))
        mean, inv_std = (x and contiguous(plan, x) for x in (mean, inv_std))
        planner.norm_grad(plan, matrices, planner.Shared(mean, inv_std, alpha, key, p, scale), sums)


def normalize(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    axes: int = 1,
    epsilon: float,
    centered: bool = True,
    dtype: dtypes.dtype | None = None,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    alpha: float = 1.0,
    dropout: Sequence[Any] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """y = norm(total) * gamma + beta over the last `axes`, and total, or None if that is just x.

    total = alpha * skip + dropout(x + bias) has the promoted dtype of x and skip, and so has y
    unless `dtype` is given. `dropout` is the result of `dropout_operands`.
    """
    promoted = x.dtype if skip is None else dtypes.promote_types(x.dtype, skip.dtype)
    has_prologue = bias is not None or skip is not None or dropout is not None
    expr = Norm(axes, centered, dtype or promoted, promoted if has_prologue else None)
    numbers = as_float(epsilon), None if skip is None else as_float(alpha)
    return expr(x, gamma, beta, bias, skip, *numbers, *(dropout or _NO_DROPOUT))[:2]


def result_dtype(name: str, x: Tensor) -> dtypes.dtype:
    """The dtype of a public norm of `x`: its own, but at least float32 under autocast."""
    require_tensor(name, x)
    widens = x.dtype in dtypes.HALF_FLOATS and autocast_dtype(x.device)
    return dtypes.float32 if widens else x.dtype


def _trailing_axes(name: str, x: Tensor, begin_norm_axis: int, begin_params_axis: int) -> int:
    first = wrap_axis(name, begin_norm_axis, x.ndim)
    if first != wrap_axis(name, begin_params_axis, x.ndim):
        given = f"{begin_norm_axis} and {begin_params_axis}"
        raise ArgumentError(f"{name}: the two begin axes must be the same axis, got {given}")
    return x.ndim - first


def layer_norm(x: Tensor, begin_norm_axis: int, begin_params_axis: int, epsilon: float) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon), over the axes from `begin_norm_axis` on."""
    return layer_norm_affine(x, None, None, begin_norm_axis, begin_params_axis, epsilon)


def layer_norm_affine(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> Tensor:
    """`layer_norm(x, ...) * gamma + beta`. Either of the two may be None."""
    dtype = result_dtype("layer_norm", x)
    axes = _trailing_axes("layer_norm", x, begin_norm_axis, begin_params_axis)
    return normalize(x, gamma, beta, axes=axes, epsilon=epsilon, dtype=dtype)[0]


def fuse_layer_norm_grad(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    inv_variance: Tensor,
    gamma: Tensor | None,
    begin_norm_axis: int,
    begin_params_axis: int,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, gamma and beta, from one pass over `dy` and `x`.

    `inv_variance` is 1 / sqrt(variance + epsilon), so `epsilon` is not needed again.
    """
    name = "fuse_layer_norm_grad"
    for given in (dy, x, mean, inv_variance, x if gamma is None else gamma):
        require_tensor(name, given)
    axes = _trailing_axes(name, x, begin_norm_axis, begin_params_axis)
    dtype = (x if gamma is None else gamma).dtype
    expr = NormGrad(axes, True, (x.dtype, dtype, dtype, None, None))
    return expr(dy, None, x, gamma, mean, inv_variance, None, *_NO_DROPOUT)[:3]


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    normalized_shape: int | Sequence[int] | None = None,
    epsilon: float = 1e-6,
) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * weight, over the trailing `normalized_shape`."""
    dtype = result_dtype("rms_norm", x)
    if normalized_shape is None:
        raise ArgumentError("rms_norm: normalized_shape is required")
    shape = integers("rms_norm", [normalized_shape])
    if not shape or x.shape[-len(shape) :] != shape:
        raise ArgumentError(f"rms_norm: the shape must end in {shape}, got {tuple(x.shape)}")
    if isinstance(weight, Tensor) and weight.dtype is not dtypes.compute_type(x.dtype):
        weight = weight.to(x.dtype)
    return normalize(x, weight, axes=len(shape), epsilon=epsilon, centered=False, dtype=dtype)[0]


def _skip_norm(name: str, centered: bool, epsilon: float, alpha: float, *tensors: Any) -> Tensor:
    x, _, _, bias, skip = tensors
    dtype = result_dtype(name, x)
    if x.ndim < 2:
        raise ArgumentError(f"{name}: expected at least 2 dims, got {x._meta}")
    if isinstance(skip, Tensor) and skip.dtype is not x.dtype:
        if not autocast_dtype(x.device):
            raise ArgumentError(f"{name}: skip must be {x.dtype} like x, got {skip.dtype}")
        dtype = dtypes.promote_types(dtype, skip.dtype)
    # Only backward reads the sum. It is kept unrounded, so that 16-bit results round once.
    trains = is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in tensors)
    keeps = trains and (bias is not None or skip is not None)
    expr = Norm(1, centered, dtype, dtypes.compute_type(dtype) if keeps else None)
    return expr(*tensors, as_float(epsilon), as_float(alpha), *_NO_DROPOUT)[0]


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
