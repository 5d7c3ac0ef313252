"""Max pooling over the last two dims."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import dense_strides
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.primitives.tensor_list import Staging
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_THREADS = 256


class PoolAxis(NamedTuple):
    """The pooling windows along one axis. It mirrors the struct in csrc/common/max_pool.h."""

    size: int
    stride: int
    dilation: int
    padding: int
    inputs: int
    outputs: int


def _has_channels_last(x: Meta) -> bool:
    return x.ndim == 4 and x.shape[1] > 1 and x.strides[1] == 1 and not x.is_contiguous


def _planes(like: Meta, size: Sequence[int], channels_last: bool) -> Meta:
    """The meta of `like` with its last two dims, which form a plane, replaced by `size`."""
    shape = (*like.shape[:-2], *size)
    strides = dense_strides(shape, (0, 2, 3, 1) if channels_last else None)
    return Meta(shape, like.dtype, like.device, strides)


class OverPlanes(OpExpr):
    """The base of the pooling ops. If an operand is channels-last, so are the results."""

    rows: PoolAxis
    columns: PoolAxis

    def launch(self, plan: Plan, read: dict[str, Buffer], written: dict[str, Buffer]) -> None:
        """Plan the kernel. The keys of `read` and `written` are fields of `MaxPoolParams`."""
        result, staging = next(iter(written.values())), Staging(plan)
        channels_last = plan.is_cuda and _has_channels_last(result.meta)
        buffers = {
            name: staging.laid_out(x, _planes(x.meta, x.shape[-2:], channels_last), name in written)
            for name, x in (read | written).items()
        }
        planes, area = math.prod(result.shape[:-2]), math.prod(result.shape[-2:])
        interleaved = result.shape[1] if channels_last else 1
        params = Params(
            "MaxPoolParams",
            **buffers,
            dtype=result.dtype._code,
            planes=planes,
            interleaved=interleaved,
            rows=self.rows._asdict(),
            columns=self.columns._asdict(),
        )
        if plan.is_cuda:
            together = interleaved if channels_last else planes  # planes that threads share out
            threads = planes // together * ceil_div(together, constant("kPoolPlanes")) * area
            index = "u32" if max(x.meta.numel for x in buffers.values()) < 2**30 else "i64"
            function = kernel("max_pool.cu", self.name, result.dtype, index, channels_last)
            plan.add(KernelStep(function, params, ceil_div(threads, _THREADS), _THREADS))
        else:
            plan.add(CpuStep(self.name, params))
        staging.write_back()


class MaxPool(OverPlanes):
    """Takes the largest value in each window over the last two dims of its one operand.

    Outputs: (values, places). A place is the value's int32 position in the flattened last two dims,
    or -1 for a window that covers only padding.
    """

    saved_outputs = (1,)
    differentiable_outputs = 1

    def infer(self, x: Meta) -> tuple[Meta, Meta]:
        axes = self.rows, self.columns
        area = math.prod(max(axis.inputs, axis.outputs) for axis in axes)
        reach = max(axis.inputs + axis.stride + axis.dilation * axis.size for axis in axes)
        require(max(area, reach) < 2**31, f"the places in {x} and its windows must fit in int32")
        y = _planes(x, (self.rows.outputs, self.columns.outputs), _has_channels_last(x))
        return y, y.dense(dtypes.int32)

    def plan(self, plan: Plan, x: Buffer, y: Buffer, places: Buffer) -> None:
        self.launch(plan, {"large": x}, {"small": y, "places": places})

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return MaxPoolGrad(self.rows, self.columns)(dy, ctx.outputs[1])


class MaxPoolGrad(OverPlanes):
    """The gradient of max pooling: each element sums dy over the windows whose maximum it was.

    Operands: (dy, places).
    """

    saved_inputs = (1,)

    def infer(self, dy: Meta, places: Meta) -> Meta:
        return _planes(dy, (self.rows.inputs, self.columns.inputs), _has_channels_last(places))

    def plan(self, plan: Plan, dy: Buffer, places: Buffer, dx: Buffer) -> None:
        self.launch(plan, {"small": dy, "places": places}, {"large": dx})

    def gradient(self, ctx: Context, ddx: Tensor) -> Tensor:
        places = ctx.inputs[1]
        picked = ddx.flatten(-2).gather(-1, places.flatten(-2).clamp(min=0))
        return picked.reshape(places.shape).masked_fill(places < 0, 0)
