"""Plans batch norm. The formulas are in csrc/common/batch_norm.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import dense_strides
from miniflow.primitives.batch_norm.cuda import over_columns, over_planes
from miniflow.primitives.elementwise import contiguous, copy, elementwise
from miniflow.primitives.formula.expr import load
from miniflow.primitives.rowwise import rows_field
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_SHORTEST_PLANE = 8  # in elements; a shorter plane would use too little of each cache line


class Channels(NamedTuple):
    """The per-channel operands of both forward and backward. The statistics are contiguous."""

    weight: Buffer | None
    bias: Buffer | None
    statistics: Buffer


class _Layout:
    """The memory layout that the kernel needs. A tensor in another layout goes through a copy."""

    def __init__(self, plan: Plan, x: Buffer) -> None:
        self._plan = plan
        self._staged: list[tuple[Buffer, Buffer]] = []
        self.batch, self.channels = x.shape[:2]
        self.length = x.meta.numel // (self.batch * self.channels)
        order, self.tiling = list(range(x.meta.ndim)), None
        if plan.is_cuda and self.channels > 1 and x.strides[1] == 1:
            order.append(order.pop(1))
            self.tiling = over_columns(plan.gpu, self.batch * self.length, self.channels)
        else:
            if self.length < _SHORTEST_PLANE:  # reorder, so that each channel becomes one plane
                order[:2], self.batch, self.length = (1, 0), 1, self.batch * self.length
            if plan.is_cuda:
                self.tiling = over_planes(self.batch, self.channels, self.length)
        self.meta = Meta(x.shape, x.dtype, plan.device, dense_strides(x.shape, order))

    def _place(self, buffer: Buffer | None) -> Any:
        if not buffer or (buffer.meta.same_layout(self.meta) and buffer.meta.aligned):
            return buffer
        return self._plan.scratch(buffer.shape, buffer.dtype, self.meta.strides)

    def read(self, buffer: Buffer | None) -> Buffer | None:
        placed = self._place(buffer)
        if buffer and placed is not buffer:
            copy(self._plan, placed, buffer)
        return placed

    def written(self, buffer: Buffer | None) -> Buffer | None:
        placed = self._place(buffer)
        if buffer and placed is not buffer:
            self._staged.append((buffer, placed))
        return placed

    def write_back(self) -> None:
        for buffer, placed in self._staged:
            copy(self._plan, buffer, placed)


def _operands(
    plan: Plan, layout: _Layout, x: Buffer, y: Buffer | None, channels: Channels, relu: bool
) -> dict[str, Any]:
    """The fields of a `BatchNormOperands`."""
    pieces = layout.tiling.pieces if layout.tiling else 1
    partials = [2 * layout.channels * pieces]
    return {
        "x": layout.read(x),
        "y": y,
        "weight": rows_field(channels.weight),
        "bias": rows_field(channels.bias),
        "statistics": channels.statistics,
        "dtype": x.dtype._code,
        "batch": layout.batch,
        "channels": layout.channels,
        "length": layout.length,
        "relu": relu,
        "pieces": pieces,
        "partials": plan.scratch(partials, channels.statistics.dtype) if pieces > 1 else None,
    }


def _launch(plan: Plan, layout: _Layout, name: str, params: Params, finish: Params) -> None:
    """Add the kernel's steps. Where there are two launches, the second takes `finish`."""
    if tiling := layout.tiling:
        types = layout.meta.dtype, "u32" if layout.meta.numel < 2**31 else "i64"
        in_pieces = {"kMeasurePieces": params, "kFinishPieces": finish}
        for phase, given in (in_pieces if tiling.pieces > 1 else {"kWholeChannel": params}).items():
            function = kernel(tiling.file, name, *types, phase, *tiling.tile)
            plan.add(KernelStep(function, given, tiling.grid, tiling.block))
    else:
        plan.add(CpuStep(name, params))
    layout.write_back()


def batch_norm(
    plan: Plan,
    y: Buffer,
    x: Buffer,
    residual: Buffer | None,
    channels: Channels,
    epsilon: Buffer,
    relu: bool,
) -> None:
    layout = _Layout(plan, x)
    operands = _operands(plan, layout, x, layout.written(y), channels, relu)
    params = Params("BatchNormParams", of=operands, residual=layout.read(residual), epsilon=epsilon)
    _launch(plan, layout, "batch_norm", params, params)


def batch_norm_grad(
    plan: Plan,
    gradients: Sequence[Buffer | None],
    dy: Buffer,
    x: Buffer,
    y: Buffer | None,
    channels: Channels,
    relu: bool,
) -> None:
    """`gradients` are those of x, the weight, the bias and the residual."""
    dx, d_weight, d_bias, d_residual = gradients
    layout = _Layout(plan, x)
    operands = _operands(plan, layout, x, layout.read(y), channels, relu)
    if y and not d_residual and operands["pieces"] > 1:
        masked: Buffer | None = plan.scratch(x.shape, x.dtype, layout.meta.strides)
    else:
        masked = layout.written(d_residual)
    fields: dict[str, Any] = {
        "of": operands,
        "dy": layout.read(dy),
        "dx": layout.written(dx),
        "d_weight": rows_field(d_weight),
        "d_bias": rows_field(d_bias),
        "d_residual": masked,
    }
    params = Params("BatchNormGradParams", **fields)
    if masked:  # `masked` is dy with the ReLU's gradient applied, so a second launch needs no y
        plain = operands | {"y": None, "relu": False}
        fields |= {"of": plain, "dy": masked, "d_residual": None}
    _launch(plan, layout, "batch_norm_grad", params, Params("BatchNormGradParams", **fields))


def _counted_by_kernel(plan: Plan, counter: Buffer | None) -> Buffer | None:
    """Return the counter if the kernel can increment it, or else increment it in a separate step.

    The kernel counts in int64, but `Module.type` can leave a counter with another dtype.
    """
    if not counter or counter.dtype is dtypes.int64:
        return counter
    elementwise(plan, [load(0, counter.dtype).cast(dtypes.float64) + 1], [counter], [counter])
    return None


def track(plan: Plan, layers: Sequence[Sequence[Any]]) -> None:
    """Update the running statistics of many batch norms, several to a launch.

    Each layer is (running mean, running variance, counter, statistics, momentum).
    """
    fields = [
        {
            "running": [rows_field(mean), rows_field(variance)],
            "statistics": rows_field(statistics.view([statistics.meta.numel], [1])),
            "counter": _counted_by_kernel(plan, counter),
            "channels": statistics.shape[1],
            "momentum": contiguous(plan, momentum, dtypes.float64),
        }
        for mean, variance, counter, statistics, momentum in layers
    ]
    most, threads = constant("kMaxTrackedLayers"), 256
    for batch in (fields[first : first + most] for first in range(0, len(fields), most)):
        params = Params("TrackParams", count=len(batch), layers=batch)
        if plan.is_cuda:
            widest = max(1, *(layer["channels"] for layer in batch))
            grid = ceil_div(widest, threads), len(batch)
            plan.add(
                KernelStep(
                    kernel("running_statistics.cu", "track_statistics"), params, grid, threads
                )
            )
        else:
            plan.add(CpuStep("track_statistics", params))
