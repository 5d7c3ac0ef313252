"""Batch norm in training, optionally followed by a residual connection and a ReLU.

The norm itself writes nothing in place, so a graph may move it, fuse it or compute it again. A
separate op, TrackStatistics, updates the running statistics.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.call import CACHE_SIZE
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.primitives import batch_norm as planner
from miniflow.primitives.elementwise import fill
from miniflow.runtime.plan import Plan

_LAYER_OPERANDS = 5


def _check_vectors(channels: int, *vectors: Meta | None) -> None:
    for each in filter(None, vectors):
        got = f"but the layer's parameters or statistics have shape {tuple(each.shape)}"
        require(each.shape == (channels,), f"the input has {channels} channels in dim 1, {got}")
        require(each.dtype.is_floating_point, f"expected a floating dtype, got {each.dtype}")


def _laid_out_like(x: Meta) -> Meta:
    return x.new() if x.has_repeats else x.dense()


class BatchNorm(OpExpr):
    """Normalises each channel (dim 1) of x by the batch's own mean and variance.

    Operands: (x, weight, bias, residual, epsilon), of which the middle three may be None. Outputs:
    (y, statistics). y is norm(x) * weight + bias + residual, followed by a ReLU if `relu` is set.
    The statistics are three rows: each channel's mean, its unbiased variance, and 1 / its std.
    """

    relu: bool

    differentiable_outputs = 1

    def infer(self, x: Meta, weight: Any, bias: Any, residual: Any, epsilon: Meta) -> Any:
        shape = tuple(x.shape)
        require(x.ndim >= 2, f"expected (batch, channels, ...), got shape {shape}")
        require(x.dtype.is_floating_point, f"expected a floating dtype, got {x.dtype}")
        _check_vectors(shape[1], weight, bias)
        count = shape[0] * math.prod(shape[2:])
        got = f"got an input of shape {shape}: use a larger batch, or eval()"
        require(count != 1, f"expected more than 1 value per channel in training, {got}")
        fits = not residual or residual.new() is x.new()
        require(fits, f"the residual must have the shape and dtype of {x}, got {residual}")
        return _laid_out_like(x), x.new((3, shape[1]), dtypes.compute_type(x.dtype))

    def plan(self, plan: Plan, *buffers: Any) -> None:
        x, weight, bias, residual, epsilon, y, statistics = buffers
        if not x.meta.numel:
            return fill(plan, statistics, 0)
        channels = planner.Channels(weight, bias, statistics)
        planner.batch_norm(plan, y, x, residual, channels, epsilon, self.relu)

    def decompose(self, x: Tensor, weight: Any, bias: Any, residual: Any, epsilon: Any) -> Tensor:
        axes, along_channels = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
        y = x.to(dtypes.compute_type(x.dtype))
        y = y - y.mean(axes, keepdim=True)
        y = y * ((y * y).mean(axes, keepdim=True) + epsilon).rsqrt()
        y = y if weight is None else y * weight.view(along_channels)
        y = y if bias is None else y + bias.view(along_channels)
        y = y if residual is None else y + residual
        return (y.relu() if self.relu else y).to(x.dtype)

    def saves(self, needs: tuple[bool, ...], *metas: Any) -> tuple[Shape, Shape]:
        """Without a residual, backward works out from x where the ReLU let values through."""
        if not self.relu:
            return (0, 1, 4), (1,)
        return (0, 1, 2, 3, 4), (0, 1) if metas[3] else (1,)  # the residual is for `decompose`

    def gradient(self, ctx: Context, dy: Tensor) -> Any:
        (x, weight, bias, _, _), (y, statistics) = ctx.inputs, ctx.outputs
        expr = _gradient_op(self.relu, ctx.metas, ctx.needs)
        *gradients, d_residual = expr(dy, x, y, weight, bias, statistics)
        return *gradients, d_residual if self.relu else dy


class BatchNormGrad(OpExpr):
    """The gradients of batch norm's x, weight, bias and residual.

    Operands: (dy, x, y, weight, bias, statistics).
    """

    relu: bool
    wanted: tuple[dtypes.dtype | None, ...]  # each gradient's dtype, or None to leave it out

    in_place_operands = (0,)

    def infer(self, dy: Meta, x: Meta, *rest: Meta | None) -> tuple[Meta | None, ...]:
        large, vector = _laid_out_like(x), x.new(x.shape[1:2])
        layouts = large, vector, vector, large
        return tuple(like.dense(t) if t else None for like, t in zip(layouts, self.wanted))

    def plan(self, plan: Plan, *buffers: Any) -> None:
        dy, x, y, weight, bias, statistics, *gradients = buffers
        if x.meta.numel:
            channels = planner.Channels(weight, bias, statistics)
            return planner.batch_norm_grad(plan, gradients, dy, x, y, channels, self.relu)
        for gradient in filter(None, gradients):
            fill(plan, gradient, 0)


@functools.lru_cache(CACHE_SIZE)
def _gradient_op(relu: bool, metas: tuple[Any, ...], needs: tuple[bool, ...]) -> BatchNormGrad:
    """The gradient op, cached because Python's overhead limits an eager step on a GPU."""
    wanted = [meta.dtype if needed else None for meta, needed in zip(metas[:4], needs)]
    return BatchNormGrad(relu, (*wanted[:3], wanted[3] if relu else None))


class TrackStatistics(OpExpr):
    """Updates the running statistics of `layers` batch norms in place.

    Operands, for each layer: (running mean, running variance, counter, statistics, momentum). The
    op moves the running mean and variance towards the batch's statistics, and adds 1 to the
    counter. Any of those three may be None. The momentum is a float, or a tensor with one element.
    """

    layers: int

    name = "batch_norm_tracking"

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(i for i in range(self.layers * _LAYER_OPERANDS) if i % _LAYER_OPERANDS < 3)

    def _by_layer(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        starts = range(0, len(operands), _LAYER_OPERANDS)
        return [operands[start : start + _LAYER_OPERANDS] for start in starts]

    def infer(self, *operands: Any) -> tuple[()]:
        for mean, variance, counter, statistics, momentum in self._by_layer(operands):
            _check_vectors(statistics.shape[1], mean, variance)
            require(not counter or counter.numel == 1, f"expected one count, got {counter}")
            require(momentum.numel == 1, f"the momentum must be one number, got {momentum}")
        return ()

    def plan(self, plan: Plan, *operands: Any) -> None:
        planner.track(plan, self._by_layer(operands))
