"""Layer norm and RMS norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import integers, wrap_axis
from miniflow.core.live import as_float
from miniflow.core.modes import autocast_dtype
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives import norm as planner
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.primitives.formula.expr import Expr, apply, load
from miniflow.primitives.formula.rows import row_mean, summed
from miniflow.primitives.rowwise import as_rows
from miniflow.runtime.plan import Plan

__all__ = [
    "fuse_layer_norm_grad",
    "layer_norm",
    "layer_norm_affine",
    "rms_norm",
]


def check_operand(
    name: str, meta: Meta | None, shape: Sequence[int], *allowed: dtypes.dtype
) -> None:
    """Check an optional operand's shape, and that its dtype is `allowed` (by default, floating)."""
    if meta is None:
        return
    fits = meta.shape == shape and not meta.is_number
    require(fits, f"{name} must have shape {tuple(shape)}, got {meta}")
    listed = " or ".join(dict.fromkeys(dtype._name for dtype in allowed)) or "floating"
    fits = meta.dtype in allowed if allowed else meta.dtype.is_floating_point
    require(fits, f"{name} must be {listed}, got {meta}")


class OverRows(LoopOp):
    axes: int  # how many of the last axes make up a row
    centered: bool  # layer norm subtracts the mean; RMS norm does not
    names: ClassVar[tuple[str, str]]  # the op's name when not centered, and when centered

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.names[self.centered]

    def split(self, x: Meta) -> tuple[Sequence[int], Sequence[int]]:
        """Split x's shape into the leading dims, which count the rows, and the row's dims."""
        require(0 < self.axes <= x.ndim, f"cannot normalise the last {self.axes} dims of {x}")
        require(x.dtype.is_floating_point, f"expected floats, got {x}")
        return x.shape[: -self.axes], x.shape[-self.axes :]

    def loop(self, x: Meta, formulas: Sequence[Expr | None], per_row: Sequence[int]) -> Loop:
        """`per_row` lists the positions in (*operands, *outputs) that have one value per row."""
        outer = range(x.ndim - self.axes)
        row = tuple(range(x.ndim - self.axes, x.ndim))
        return Loop(x.shape, formulas, row, dict.fromkeys(per_row, outer))


def elements(metas: Sequence[Meta | None], dtype: dtypes.dtype) -> list[Any]:
    """Each operand's element in the compute type, or None."""
    compute = dtypes.compute_type(dtype)
    return [meta and load(i, meta.dtype).cast(compute) for i, meta in enumerate(metas)]


def norm_formulas(
    x: Expr, gamma: Expr | None, beta: Expr | None, epsilon: Expr, centered: bool
) -> tuple[Expr, Expr | None, Expr]:
    """The formulas for (y, mean, inv_std). The mean is None unless `centered`."""
    mean = None
    if centered:
        # The distances to a rough mean give the variance and a correction to the mean, so that a
        # large mean costs no accuracy.
        rough = row_mean(x)
        gap = x - rough
        drift = row_mean(gap)
        variance = apply("maximum", row_mean(gap * gap) - drift * drift, 0)
        x, mean = gap - drift, rough + drift
    else:
        variance = row_mean(x * x)
    inv_std = apply("rsqrt", variance + epsilon)
    y = x * inv_std if gamma is None else x * inv_std * gamma
    return y if beta is None else y + beta, mean, inv_std


def norm_gradient_formulas(
    dy: Expr, x: Expr, gamma: Expr | None, mean: Expr | None, inv_std: Expr
) -> tuple[Expr, Expr, Expr]:
    """The gradients of x, gamma and beta."""
    normal = (x if mean is None else x - mean) * inv_std
    u = dy if gamma is None else dy * gamma
    dx = ((u if mean is None else u - row_mean(u)) - normal * row_mean(u * normal)) * inv_std
    return dx, summed(dy * normal), summed(dy)


class Norm(OverRows):
    """Layer norm if `centered`, and otherwise RMS norm, over the last `axes` axes of x.

    Operands: (x, gamma, beta, epsilon), where gamma and beta may be None. Outputs: (y, mean,
    inv_std), where y = (x - mean) * inv_std * gamma + beta. RMS norm subtracts no mean, and gives
    None for it.
    """

    dtype: dtypes.dtype
    differentiable_outputs = 1
    saved_inputs = (0, 1, 3)
    saved_outputs = (1, 2)
    names = "rms_norm", "layer_norm"

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        """Under autocast, 16-bit parameters become float32 if x has a different dtype."""
        wanted: list[Any] = [None] * len(metas)
        for index, meta in enumerate(metas[1:4], 1):
            if autocast and meta and meta.dtype in dtypes.HALF_FLOATS:
                wanted[index] = None if meta.dtype is metas[0].dtype else dtypes.float32
        return wanted

    def infer(self, x: Meta, gamma: Meta | None, beta: Meta | None, epsilon: Meta) -> Any:
        outer, inner = self.split(x)
        compute = dtypes.compute_type(x.dtype)
        check_operand("the weight", gamma, inner, x.dtype, compute)
        check_operand("beta", beta, inner, x.dtype, compute)
        require(self.dtype.is_floating_point, f"the result must be floating, got {self.dtype}")
        statistic = x.new(outer, compute)
        return x.new(dtype=self.dtype), statistic if self.centered else None, statistic

    def loops(self, *metas: Any) -> list[Loop]:
        x, gamma, beta, epsilon = elements(metas, metas[0].dtype)
        y, mean, inv_std = norm_formulas(x, gamma, beta, epsilon, self.centered)
        return [self.loop(metas[0], [y.cast(self.dtype), mean, inv_std], per_row=(5, 6))]

    def plan(self, plan: Plan, *buffers: Any) -> None:
        x, gamma, beta, epsilon, y, mean, inv_std = buffers
        if not (width := math.prod(y.shape[-self.axes :])):
            for statistic in filter(None, (mean, inv_std)):
                fill(plan, statistic, math.nan)
            return
        matrices = planner.Forward(*(t and as_rows(plan, t, width) for t in (x, gamma, beta, y)))
        if planner.holds_rows(plan, matrices):
            planner.norm(plan, matrices, mean, inv_std, epsilon)
        else:
            super().plan(plan, *buffers)

    def decompose(self, x: Tensor, gamma: Any, beta: Any, epsilon: float) -> Tensor:
        row, y = tuple(range(-self.axes, 0)), x.to(dtypes.compute_type(x.dtype))
        if self.centered:
            y = y - y.mean(row, keepdim=True)
        y = y * ((y * y).mean(row, keepdim=True) + epsilon).rsqrt()
        y = y if gamma is None else y * gamma
        return (y if beta is None else y + beta).to(self.dtype)

    def gradient(self, ctx: Context, dy: Tensor) -> Any:
        wanted = tuple([ctx.gradient_dtype(i) if ctx.needs[i] else None for i in range(3)])
        return NormGrad(self.axes, self.centered, wanted)(dy, *ctx.inputs[:2], *ctx.outputs[1:])


class NormGrad(OverRows):
    """The gradients of x, gamma and beta, for layer norm if `centered` and otherwise RMS norm.

    Operands: (dy, x, gamma, mean, inv_std), where gamma and mean may be None.
    """

    wanted: tuple[dtypes.dtype | None, ...]  # each gradient's dtype, or None to leave it out
    names = "rms_norm_grad", "fuse_layer_norm_grad"

    def infer(self, dy: Meta, x: Meta, gamma: Meta | None, mean: Meta | None, inv_std: Meta) -> Any:
        outer, inner = self.split(x)
        check_operand("dy", dy, x.shape)
        check_operand("gamma", gamma, inner)
        check_operand("mean", mean, outer, dtypes.compute_type(x.dtype))
        check_operand("inv_variance", inv_std, outer, dtypes.compute_type(x.dtype))
        shapes = x.shape, inner, inner
        return tuple(dtype and x.new(shape, dtype) for shape, dtype in zip(shapes, self.wanted))

    def loops(self, *metas: Any) -> list[Loop]:
        dx, *sums = norm_gradient_formulas(*elements(metas, metas[1].dtype))
        formulas = [dx.cast(self.wanted[0] or dx.dtype), *sums]
        given = [formula if dtype else None for formula, dtype in zip(formulas, self.wanted)]
        return [self.loop(metas[1], given, per_row=(3, 4))]

    def plan(self, plan: Plan, *buffers: Any) -> None:
        dy, x, gamma, mean, inv_std, dx, *sums = buffers
        if not dy.meta.numel:
            for result in filter(None, sums):
                fill(plan, result, 0)
            return
        width = math.prod(x.shape[-self.axes :])
        matrices = planner.Backward(*(t and as_rows(plan, t, width) for t in (dy, x, gamma, dx)))
        if planner.holds_rows(plan, matrices):
            mean, inv_std = (t and contiguous(plan, t) for t in (mean, inv_std))
            planner.norm_grad(plan, matrices, mean, inv_std, sums)
        else:
            super().plan(plan, *buffers)


def normalize(
    x: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    axes: int = 1,
    epsilon: float,
    centered: bool = True,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """norm(x) * gamma + beta over the last `axes`, in `dtype` or else in that of x."""
    return Norm(axes, centered, dtype or x.dtype)(x, gamma, beta, as_float(epsilon))[0]


def result_dtype(name: str, x: Tensor) -> dtypes.dtype:
    """The dtype that the norm functors return: that of `x`, but at least float32 under autocast."""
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
    return normalize(x, gamma, beta, axes=axes, epsilon=epsilon, dtype=dtype)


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
    expr = NormGrad(axes, True, (x.dtype, dtype, dtype))
    return expr(dy, x, gamma, mean, inv_variance)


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
        raise ArgumentError(
            f"rms_norm: the input's shape must end in {shape}, got {tuple(x.shape)}"
        )
    if isinstance(weight, Tensor) and weight.dtype is not dtypes.compute_type(x.dtype):
        weight = weight.to(x.dtype)
    return normalize(x, weight, axes=len(shape), epsilon=epsilon, centered=False, dtype=dtype)
