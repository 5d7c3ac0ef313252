"""Convolution over two dims. It and its two gradients are each other's derivatives."""

from __future__ import annotations

import functools

from miniflow.backends import cudnn
from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.modes import are_deterministic_algorithms_enabled
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor
from miniflow.primitives.convolution import convolution
from miniflow.primitives.convolution.settings import Settings
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def current_flags() -> tuple[bool, bool]:
    """The last two fields of `Settings`, as the user has them now."""
    return bool(cudnn.allow_tf32), bool(
        cudnn.deterministic
    ) or are_deterministic_algorithms_enabled()


def output_shape(settings: Settings, x: Shape, w: Shape) -> Shape:
    """Checks the shapes of the input and the weight."""
    (batch, channels, *lengths), (filters, depth, *kernel), groups = x, w, settings.groups
    require(groups > 0 and filters % groups == 0, f"{groups} groups for {filters} filters")
    require(channels == depth * groups, f"expected {depth * groups} channels, got {channels}")
    spans = tuple(step * (size - 1) + 1 for size, step in zip(kernel, settings.dilation))
    room = [n + 2 * width - span for n, width, span in zip(lengths, settings.padding, spans)]
    require(min(room) >= 0, f"a window of {spans} does not fit in {tuple(lengths)} and padding")
    return batch, filters, *(n // step + 1 for n, step in zip(room, settings.stride))


class _Bilinear(OpExpr):
    settings: Settings

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(i for i in (0, 1) if needs[1 - i]), ()

    def prefers_channels_last(self, output: Meta) -> bool:
        """Tensor cores read channels side by side. Given another layout, cuDNN transposes."""
        is_tf32 = output.dtype is dtypes.float32 and self.settings.tf32
        has_cores = output.device.type == "cuda" and (is_tf32 or output.dtype in dtypes.HALF_FLOATS)
        return has_cores and self.any_output_strides

    def _input_gradient(self, ctx: Context, index: int, dy: Tensor, w: Tensor) -> Tensor:
        return _input_gradient_op(self.settings, ctx.metas[index].shape)(dy, w)

    def _weight_gradient(self, ctx: Context, index: int, dy: Tensor, x: Tensor) -> Tensor:
        wide = ctx.gradient_dtype(index) is dtypes.float32 and x.dtype in dtypes.HALF_FLOATS
        attrs = self.settings, ctx.metas[index].shape, dtypes.float32 if wide else x.dtype
        return _weight_gradient_op(*attrs)(dy, x)


class Convolution(_Bilinear):
    """Slides w, (filters, channels / groups, height, width), over x, (batch, channels, y, x)."""

    policy = Policy.HALF
    any_output_strides = True

    def infer(self, x: Meta, w: Meta) -> Meta:
        require(x.dtype is w.dtype, f"dtypes must be equal, got {x.dtype}, {w.dtype}")
        require(x.dtype.is_floating_point, f"expected floats, got {x.dtype}")
        return x.new(output_shape(self.settings, x.shape, w.shape))

    def plan(self, plan: Plan, x: Buffer, w: Buffer, y: Buffer) -> None:
        convolution(plan, self.settings, "y", w, x, y)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.inputs
        dx = self._input_gradient(ctx, 0, dy, w) if ctx.needs[0] else None
        return dx, self._weight_gradient(ctx, 1, dy, x) if ctx.needs[1] else None


class ConvolutionInputGradient(_Bilinear):
    shape: Shape
    any_output_strides = True

    def infer(self, dy: Meta, w: Meta) -> Meta:
        return dy.new(self.shape)

    def plan(self, plan: Plan, dy: Buffer, w: Buffer, dx: Buffer) -> None:
        convolution(plan, self.settings, "x", w, dx, dy)

    def gradient(self, ctx: Context, ddx: Tensor) -> tuple[Tensor | None, ...]:
        dy, w = ctx.inputs
        ddy = Convolution(self.settings)(ddx, w) if ctx.needs[0] else None
        return ddy, self._weight_gradient(ctx, 1, dy, ddx) if ctx.needs[1] else None


class ConvolutionWeightGradient(_Bilinear):
    shape: Shape
    dtype: dtypes.dtype

    def infer(self, dy: Meta, x: Meta) -> Meta:
        return dy.new(self.shape, self.dtype)

    def plan(self, plan: Plan, dy: Buffer, x: Buffer, dw: Buffer) -> None:
        convolution(plan, self.settings, "w", dw, x, dy)

    def gradient(self, ctx: Context, ddw: Tensor) -> tuple[Tensor | None, ...]:
        (dy, x), ddw = ctx.inputs, ddw.to(ctx.metas[0].dtype)
        ddy = Convolution(self.settings)(x, ddw) if ctx.needs[0] else None
        return ddy, self._input_gradient(ctx, 1, dy, ddw) if ctx.needs[1] else None


# Eager training on a GPU is bound by the host, and a look-up here is quicker than interning.
_input_gradient_op = functools.lru_cache(1024)(ConvolutionInputGradient)
_weight_gradient_op = functools.lru_cache(1024)(ConvolutionWeightGradient)
