"""The reduce primitive: sums, products and extremes over any axes.

The kernels reduce only the middle axis of [outer, length, inner]. So neighbouring axes are merged
into one, and axes that are not neighbours are reduced one group after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.base.strides import memory_order
from miniflow.primitives.elementwise import reshaped
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div, round_up

_CPU_TASKS = 64  # fixed, so that sums do not depend on the number of threads
_BLOCKS_PER_SM = 3
_SHORTEST_SEARCH = 1000  # the least length of an argmax's piece
_STRIP_THREADS = 8  # threads side by side in a long column sum, which read one cache line together


def reduce(
    plan: Plan, kind: str, y: Buffer, x: Buffer, axes: Sequence[int], divisor: float = 1
) -> None:
    """Write to contiguous y the "sum", "prod", "max" or "min" of x over `axes`, over `divisor`."""
    if len(axes) == x.meta.ndim:
        x = x.permute(memory_order(x.shape, x.strides))
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    first = end = axes[-1] + 1 if axes else 0
    while first and (first - 1 in axes or x.shape[first - 1] == 1):
        first -= 1
    earlier = [axis for axis in axes if axis < first]
    if earlier:  # the axes are apart: reduce the last group of neighbours, then the others
        shape = (*x.shape[:first], *[1] * (end - first), *x.shape[end:])
        partial = plan.scratch(shape, dtypes.compute_type(y.dtype))
        _reduce_middle(plan, kind, partial, _three_axes(plan, x, first, end), 1)
        reduce(plan, kind, y, partial, earlier, divisor)
    else:
        _reduce_middle(plan, kind, y, _three_axes(plan, x, first, end), divisor)


def locate(plan: Plan, kind: str, y: Buffer, x: Buffer, first: int, end: int) -> None:
    """Write to int64 y where the "max" or "min" first occurs in x's flattened axes [first, end)."""
    x = _three_axes(plan, x, first, end)
    results, length = y.meta.numel, x.shape[1]
    if not plan.is_cuda:
        plan.add(CpuStep(f"locate_{kind}", _params(y, x, length, 1)))
        return
    function = kernel("reduce.cu", "locate", f"Reduce{kind.title()}", x.dtype)

    def search(found: Buffer, x: Buffer, chunk: int, candidates: Buffer | None) -> None:
        grid, threads = (results, ceil_div(x.shape[1], chunk)), round_up(ceil_div(chunk, 4), 32)
        params = _params(found, x, chunk, 1, candidates)
        plan.add(KernelStep(function, params, grid, min(threads, 1024)))

    pieces = min(plan.gpu.multiprocessors // max(results, 1), length // _SHORTEST_SEARCH)
    if pieces < 8:
        search(y, x, length, None)
        return
    chunk = ceil_div(length, pieces)
    winners = plan.scratch((results, ceil_div(length, chunk)), dtypes.int64)
    search(winners, x, chunk, None)
    search(y, x.narrow(1, 0, winners.shape[1]), winners.shape[1], winners)


def _three_axes(plan: Plan, x: Buffer, first: int, end: int) -> Buffer:
    parts = (x.shape[:first], x.shape[first:end], x.shape[end:])
    return reshaped(plan, x, tuple(map(math.prod, parts)))


def _params(
    y: Buffer, x: Buffer, chunk: int, divisor: float, candidates: Buffer | None = None
) -> Params:
    outer, length, inner = x.shape
    return Params(
        "ReduceParams",
        x=x,
        y=y,
        x_dtype=x.dtype._code,
        y_dtype=y.dtype._code,
        outer=outer,
        length=length,
        inner=inner,
        strides=x.strides,
        chunk=chunk,
        pieces=ceil_div(length, chunk) or 1,
        divisor=divisor,
        candidates=candidates,
    )


def _reduce_middle(plan: Plan, kind: str, y: Buffer, x: Buffer, divisor: float) -> None:
    """Reduce the middle axis, in two rounds if too few results would leave the device idle."""
    outer, length, inner = x.shape
    if not outer * inner:
        return
    wanted_tasks = _BLOCKS_PER_SM * plan.gpu.multiprocessors if plan.is_cuda else _CPU_TASKS
    tasks = outer * ceil_div(inner, 256)
    if plan.is_cuda and inner > 1:  # narrow strips need fewer pieces, so round two is quicker
        wanted_tasks = 2 * plan.gpu.multiprocessors
        tasks = outer * ceil_div(inner * x.dtype.itemsize, _STRIP_THREADS * ALIGNMENT)
    shortest = 8192 if inner == 1 else 128  # the least length of a piece
    pieces = min(wanted_tasks // tasks, length // shortest) if length > 8 * shortest else 1
    if not plan.is_cuda and inner > 1 and tasks < 4:
        pieces = min(wanted_tasks // tasks, length // shortest)
    if pieces <= 1:
        _launch(plan, kind, y, x, max(length, 1), divisor)
        return
    chunk = round_up(ceil_div(length, pieces), 16)
    partial = plan.scratch((outer, ceil_div(length, chunk), inner), dtypes.compute_type(y.dtype))
    _launch(plan, kind, partial, x, chunk, 1)
    _launch(plan, kind, y, partial, partial.shape[1], divisor)


def _launch(plan: Plan, kind: str, y: Buffer, x: Buffer, chunk: int, divisor: float) -> None:
    params = _params(y, x, chunk, divisor)
    if not plan.is_cuda:
        plan.add(CpuStep(f"reduce_{kind}", params))
        return
    outer, length, inner = x.shape
    tasks = outer * (ceil_div(length, chunk) or 1)
    types = (f"Reduce{kind.title()}", x.dtype, y.dtype)
    walked = x.view(x.shape[:2], x.strides[:2]) if inner == 1 else x
    width = min(ALIGNMENT // x.dtype.itemsize, 8)
    if not walked.rows_aligned or walked.shape[-1] % width:
        width = 1
    if inner > 1:
        across = _STRIP_THREADS if chunk >= 128 and width > 1 else 32
        if across == 32 and tasks * ceil_div(inner, across * width) < plan.gpu.multiprocessors:
            width = 1  # more and narrower blocks
        function = kernel("reduce.cu", "reduce_columns", *types, width, across)
        grid = tasks * ceil_div(inner, across * width)
        plan.add(KernelStep(function, params, grid, 32 * constant("kColumnWarps")))
    elif chunk <= 1024:
        function = kernel("reduce.cu", "reduce_rows", *types, width, True)
        plan.add(KernelStep(function, params, ceil_div(tasks, 8), (32, 8)))
    else:
        plan.add(
            KernelStep(kernel("reduce.cu", "reduce_rows", *types, width, False), params, tasks, 512)
        )
