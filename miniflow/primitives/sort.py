"""The sort primitive. It is stable, and also serves top-k and the ordering of scatters."""

from __future__ import annotations

import functools

from miniflow.base import dtypes
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_THREADS = 128


def sort(plan: Plan, origins: Buffer, x: Buffer, descending: bool = False) -> Buffer:
    """Sort each row of x, and write the original positions of its first elements to `origins`.

    `origins` is contiguous [rows, keep], so a small `keep` gives a top-k. Returns the sorted keys,
    which for integers in ascending order are the elements themselves.
    """
    (rows, length), keep = x.shape, origins.shape[1]
    keys = plan.scratch(origins.shape, dtypes.int64)
    params = functools.partial(
        Params,
        "SortParams",
        x=x,
        dtype=x.dtype._code,
        rows=rows,
        length=length,
        strides=x.strides,
        descending=descending,
        keep=keep,
        run_keys=None,
        run_origins=None,
    )
    if not plan.is_cuda:
        plan.add(CpuStep("sort", params(keys=keys, origins=origins, span=length)))
        return keys

    def runs_of(span: int) -> list[Buffer]:
        shape = (rows, ceil_div(length, span), min(span, keep))
        if span >= length:
            return [keys, origins]
        return [plan.scratch(shape, dtypes.int64), plan.scratch(shape, dtypes.int64)]

    span = min(1 << (length - 1).bit_length(), constant("kLongestFirstRun"))
    runs, threads = runs_of(span), max(span, _THREADS)
    step = params(keys=runs[0], origins=runs[1], span=span)
    blocks = ceil_div(rows * ceil_div(length, span) * span, threads)
    plan.add(KernelStep(kernel("sort.cu", "sort_runs", x.dtype), step, blocks, threads))
    while span < length:
        span *= constant("kMergedRuns")
        parts, runs = runs, runs_of(span)
        step = params(
            keys=runs[0], origins=runs[1], span=span, run_keys=parts[0], run_origins=parts[1]
        )
        blocks = ceil_div(parts[0].meta.numel * constant("kMergedRuns"), _THREADS)
        plan.add(KernelStep(kernel("sort.cu", "merge_runs"), step, blocks, _THREADS))
    return keys
