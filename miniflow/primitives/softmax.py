"""Plans softmax: a kernel along the last axis, and the other primitives along any other."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.primitives.elementwise import elementwise
from miniflow.primitives.formula.expr import apply, load
from miniflow.primitives.rowwise import as_rows, reduced, rows_field, sweep
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan


def softmax(plan: Plan, y: Buffer, x: Buffer, axis: int, is_log: bool) -> None:
    """y, contiguous, = the softmax of x along `axis`, or its logarithm."""
    if math.prod(x.shape[axis + 1 :]) == 1:
        _along_rows(plan, "softmax", "SoftmaxParams", axis, is_log, x=x, y=y)
        return
    compute = dtypes.compute_type(y.dtype)
    largest = reduced(plan, "max", load(0, x.dtype).cast(compute), [x], axis)
    shifted = load(0, x.dtype) - load(1, compute)
    total = reduced(plan, "sum", apply("exp", shifted), [x, largest], axis)
    if is_log:
        result = shifted - apply("log", load(2, compute))
    else:
        result = apply("exp", shifted) / load(2, compute)
    elementwise(plan, [result], [x, largest, total], [y])


def softmax_grad(plan: Plan, dx: Buffer, dy: Buffer, y: Buffer, axis: int, is_log: bool) -> None:
    if math.prod(y.shape[axis + 1 :]) == 1:
        _along_rows(plan, "softmax_grad", "SoftmaxGradParams", axis, is_log, dy=dy, y=y, dx=dx)
        return
    gradient, value = load(0, dy.dtype), load(1, y.dtype)
    sums = reduced(plan, "sum", gradient if is_log else gradient * value, [dy, y], axis)
    total = load(2, sums.dtype)
    result = gradient - apply("exp", value) * total if is_log else value * (gradient - total)
    elementwise(plan, [result], [dy, y, sums], [dx])


def _along_rows(
    plan: Plan, name: str, struct: str, axis: int, is_log: bool, **buffers: Buffer
) -> None:
    shape = buffers["y"].shape
    rows, width = math.prod(shape[:axis]), math.prod(shape[axis:])
    matrices = [as_rows(plan, buffer, width) for buffer in buffers.values()]
    fields = dict(zip(buffers, map(rows_field, matrices)))
    params = Params(struct, **fields, rows=rows, width=width, is_log=is_log)
    if plan.is_cuda:
        sweep(plan, name, params, matrices, [*(matrix.dtype for matrix in matrices), is_log])
    else:
        plan.add(CpuStep(name, params))
