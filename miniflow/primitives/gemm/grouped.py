"""Plans the kernel of csrc/cuda/gemm/grouped_gradients.cu."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div


class Layer(NamedTuple):
    """dw = dy.T @ x, and db = the column sums of dy. Both results are contiguous float32."""

    dy: Buffer
    x: Buffer
    dw: Buffer
    db: Buffer | None


def grouped_gradients(plan: Plan, layers: Sequence[Layer]) -> None:
    side, blocks, ends, described = constant("kGradientTile"), 0, [], []
    for layer in layers:
        (rows, outputs), inputs = layer.dy.shape, layer.x.shape[1]
        blocks += ceil_div(outputs, side) * ceil_div(inputs, side)
        ends.append(blocks)
        sizes = {"rows": rows, "outputs": outputs, "inputs": inputs}
        pitches = {"dy_pitch": layer.dy.strides[0], "x_pitch": layer.x.strides[0]}
        described.append(layer._asdict() | sizes | pitches)
    function = kernel("gemm/grouped_gradients.cu", "grouped_gradients", layers[0].x.dtype)
    params = Params("GroupedGradientsParams", end_blocks=ends, layers=described)
    plan.add(KernelStep(function, params, blocks, 128, 2 * constant("kGradientStep") * side * 2))
