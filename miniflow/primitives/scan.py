"""The scan primitive: running sums, products and extremes along one axis."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.primitives.elementwise import reshaped
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div, round_up


def scan(plan: Plan, kind: str, y: Buffer, x: Buffer, axis: int) -> None:
    """Write to contiguous y the running "sum", "prod", "max" or "min" of x along `axis`."""
    parts = (x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :])
    x = reshaped(plan, x, tuple(map(math.prod, parts)))
    outer, length, inner = x.shape
    params = Params(
        "ReduceParams",
        x=x,
        y=y,
        x_dtype=x.dtype._code,
        y_dtype=y.dtype._code,
        outer=outer,
        length=length,
        inner=inner,
        strides=x.strides,
        chunk=length,
        pieces=1,
        divisor=1,
        candidates=None,
    )
    if not plan.is_cuda:
        plan.add(CpuStep(f"scan_{kind}", params))
        return
    total = dtypes.float64 if y.dtype.is_floating_point else dtypes.int64
    types, lines = (f"Reduce{kind.title()}", x.dtype, y.dtype, total), outer * inner
    if length <= 16 or (inner >= 32 and lines >= 4 * length):
        plan.add(
            KernelStep(
                kernel("scan.cu", "scan_by_thread", *types), params, ceil_div(lines, 128), 128
            )
        )
    else:
        threads = min(round_up(ceil_div(length, constant("kScannedPerThread")), 32), 512)
        plan.add(KernelStep(kernel("scan.cu", "scan_by_block", *types), params, lines, threads))
