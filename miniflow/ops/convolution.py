"""2-D convolution and its two gradients. Each of the three has the other two as its gradients."""

from __future__ import annotations

import functools

from miniflow.backends import cudnn
from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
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
    """The user's current choices for the `tf32` and `deterministic` fields of Settings."""
    return bool(cudnn.allow_tf32), bool(
        cudnn.deterministic
    ) or are_deterministic_algorithms_enabled()


def output_shape(settings: Settings, x: Shape, w: Shape) -> Shape:
    """Check the shapes of the input and the weight, and return the shape of the result."""
    (batch, channels, *lengths), (filters, depth, *kernel), groups = x, w, settings.groups
    if groups <= 0 or filters % groups:
        raise ArgumentError(f"groups={groups} must divide the number of filters, {filters}")
    if channels != depth * groups:
        got = f"got {channels} in the input, whose dims must be (batch, channels, ...)"
        raise ArgumentError(f"expected {depth * groups} channels, {got}")
    spans = tuple(step * (size - 1) + 1 for size, step in zip(kernel, settings.dilation))
    room = [n + 2 * width - span for n, width, span in zip(lengths, settings.padding, spans)]
    if min(room) < 0:
        padded = f"an input of size {tuple(lengths)} with padding {settings.padding}"
        raise ArgumentError(f"a window of {spans} does not fit in {padded}")
    return batch, filters, *(n // step + 1 for n, step in zip(room, settings.stride))


class _Bilinear(OpExpr):
    settings: Settings

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(i for i in (0, 1) if needs[1 - i]), ()

    def prefers_channels_last(self, output: Meta) -> bool:
        """Tensor cores need channels innermost. Given another layout, cuDNN transposes first."""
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
    """A 2-D convolution without a bias. `settings` has its stride, padding, dilation and groups.

    Operands: (x, w). x is (batch, channels, height, width), and w is (filters, channels / groups,
    kernel height, kernel width).
    """

    policy = Policy.HALF
    any_output_strides = True

    def infer(self, x: Meta, w: Meta) -> Meta:
        got = f"got {x.dtype} for the input and {w.dtype} for the weight"
        require(x.dtype is w.dtype, f"dtypes must be equal, {got}: convert one with .to(dtype)")
        require(x.dtype.is_floating_point, f"expected floats, got {x.dtype}")
        return x.new(output_shape(self.settings, x.shape, w.shape))

    def plan(self, plan: Plan, x: Buffer, w: Buffer, y: Buffer) -> None:
        convolution(plan, self.settings, "y", w, x, y)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.inputs
        dx = self._input_gradient(ctx, 0, dy, w) if ctx.needs[0] else None
        return dx, self._weight_gradient(ctx, 1, dy, x) if ctx.needs[1] else None


class ConvolutionInputGradient(_Bilinear):
    """The gradient of a convolution's input, which has `shape`. Operands: (dy, w)."""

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
    """The gradient of a convolution's weight, in `shape` and `dtype`. Operands: (dy, x)."""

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


# Python's overhead limits eager training on a GPU, and these caches find an OpExpr more quickly
# than its constructor does.
_input_gradient_op = functools.lru_cache(1024)(ConvolutionInputGradient)
_weight_gradient_op = functools.lru_cache(1024)(ConvolutionWeightGradient)
