"""The convolution primitive: y = w * x on (batch, channels, height, width), and its gradients."""

from __future__ import annotations

from miniflow.primitives.convolution import cpu, cuda
from miniflow.primitives.convolution.settings import Settings
from miniflow.primitives.elementwise import fill
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def convolution(
    plan: Plan, settings: Settings, result: str, w: Buffer, x: Buffer, y: Buffer
) -> None:
    """Write the tensor that `result` names from the other two.

    For "x" or "w", y holds the output's gradient, and the result is a gradient too. Any strides
    will do, except that a result in w must be contiguous. A result in w may have a wider dtype.
    """
    if not (w.meta.numel and x.meta.numel and y.meta.numel):
        fill(plan, {"w": w, "x": x, "y": y}[result], 0)
    else:
        (cuda if plan.is_cuda else cpu).launch(plan, settings, result, w, x, y)
