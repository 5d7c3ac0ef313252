"""Attention on a GPU: picks among the kernels in csrc/cuda/attention, and sizes their tiles.

Very small calls, as in decoding one sequence, go to the kernel for single queries. Calls with many
queries go to the Hopper kernels where those support them. The general kernels take the rest.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.attention import hopper
from miniflow.primitives.attention.fields import by_head_fields, tensor_fields
from miniflow.primitives.attention.problem import Gradients, Problem, gradient_params
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.primitives.reduce import reduce
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div, round_up

_FEW_QUERIES = 16  # a call with up to this many queries counts as decoding
_UNSPLIT_STEPS = 3  # so few steps take less time than the extra kernel that merges splits
_MOST_SPLITS = 64
_MOST_SINGLE_QUERIES, _MOST_SINGLE_BYTES = 512, 32 << 20
_SINGLE_KEYS = 512  # the keys in each split, in the kernel for single queries


class _Tiling(NamedTuple):
    """The template arguments of `Tiling` in csrc/cuda/attention/general.cuh."""

    dtype: dtypes.dtype
    columns: int
    part: int
    warps: int
    step: int
    stages: int

    def __str__(self) -> str:
        return f"Tiling<{self.dtype._c_type}, {', '.join(map(str, self[1:]))}>"

    @property
    def rows(self) -> int:
        return 16 * self.warps

    def shared_bytes(self, residents: int) -> int:
        row_bytes = round_up(self.columns * self.dtype.itemsize, 128)
        streamed = 2 * self.stages * self.step
        statistics = 2 * self.stages * self.step * dtypes.compute_type(self.dtype).itemsize
        return (streamed + residents * self.rows) * row_bytes + statistics

    def blocks(self, batch: int, heads: int, rows: int) -> int:
        """The blocks to launch. Even zero rows get one, to report a sequence that is too long."""
        return batch * heads * ceil_div(max(rows, 1), self.rows) * self.columns // self.part


def _tiling(plan: Plan, problem: Problem, residents: int) -> _Tiling:
    """The largest tiles that fit in the registers and in shared memory."""
    dtype, columns = problem.q.dtype, problem.columns
    part = min(columns, 64 if dtype is dtypes.float64 else 128)
    longest = 64 if dtype.itemsize == 2 and columns <= 128 // residents else 32
    for warps, step, stages in ((4, longest, 2), (4, 16, 2), (2, 16, 2), (1, 16, 2), (1, 16, 1)):
        tiling = _Tiling(dtype, columns, part, warps, step, stages)
        if tiling.shared_bytes(residents) <= plan.gpu.shared_bytes:
            return tiling
    raise ArgumentError(f"attention: this GPU has too little shared memory for {problem.q.meta}")


def forward(plan: Plan, problem: Problem) -> None:
    if _suits_single_queries(problem):
        _attend_single_queries(plan, problem)
        return
    problem.clear_unused_rows(plan)
    decoding = problem.queries <= _FEW_QUERIES
    if not decoding and hopper.supports(plan, problem):
        hopper.forward(plan, problem)
        return
    problem = _group_as_queries(problem)
    tiling = _tiling(plan, problem, residents=1)
    blocks = tiling.blocks(problem.batch, problem.q.shape[2], problem.queries)
    wanted = 4 * plan.gpu.multiprocessors // blocks if decoding else 1
    steps = ceil_div(problem.keys, tiling.step)
    splits = max(min(wanted, steps, _MOST_SPLITS), 1) if steps > _UNSPLIT_STEPS else 1
    params = _flash_params(plan, problem, problem.fields(), splits, bool(problem.query_starts))
    file = "attention/general_forward.cu"
    function = kernel(file, "attention_forward", str(tiling), problem.scoring, splits > 1)
    plan.add(
        KernelStep(function, params, (blocks, splits), 32 * tiling.warps, tiling.shared_bytes(1))
    )
    _merge_splits(plan, problem, params, splits)


def _suits_single_queries(problem: Problem) -> bool:
    """Whether to use single_queries.cu. Each query rereads the keys, so both must be few."""
    q, k, v = tensors = problem[:3]
    pack = ALIGNMENT // q.dtype.itemsize
    reads = math.prod(q.shape[:3]) * problem.keys * (k.shape[3] + v.shape[3]) * q.dtype.itemsize
    return (
        problem.queries <= _FEW_QUERIES
        and 0 < reads <= _MOST_SINGLE_BYTES
        and math.prod(q.shape[:3]) <= _MOST_SINGLE_QUERIES
        and q.dtype is not dtypes.float64
        and problem.columns <= 32 * pack
        and all(x.rows_aligned and x.shape[3] % pack == 0 for x in tensors)
        and not (problem.added_bias or problem.dropout_key)
    )


def _attend_single_queries(plan: Plan, problem: Problem) -> None:
    splits = 1 if problem.keys <= 2 * _SINGLE_KEYS else ceil_div(problem.keys, _SINGLE_KEYS)
    splits = min(splits, _MOST_SPLITS)
    fields = problem.fields() | {"bias": by_head_fields(problem.bias)}
    params = _flash_params(plan, problem, fields, splits, may_skip_rows=False)
    options = (problem.scoring, problem.columns, splits > 1)
    function = kernel("attention/single_queries.cu", "attend_single_queries", *options)
    grid = (math.prod(problem.q.shape[:3]), splits)
    plan.add(KernelStep(function, params, grid, constant("kSingleQueryThreads")))
    _merge_splits(plan, problem, params, splits)


def _flash_params(
    plan: Plan, problem: Problem, fields: dict[str, Any], splits: int, may_skip_rows: bool
) -> Params:
    shape, out, lse = problem.out.shape, None, None
    if splits > 1:
        parts = plan.scratch((splits * shape[0], *shape[1:]), problem.lse.dtype)
        sums = plan.scratch((*parts.shape[:3], problem.lse.shape[3]), problem.lse.dtype)
        if may_skip_rows:
            fill(plan, sums, -math.inf)
        out, lse = (tensor_fields(x.narrow(0, 0, shape[0])) for x in (parts, sums))
    split = {"split_out": out, "split_lse": lse, "splits": splits, "results": math.prod(shape[:3])}
    return Params("FlashParams", attention=fields, **split)


def _merge_splits(plan: Plan, problem: Problem, params: Params, splits: int) -> None:
    if splits > 1:
        function = kernel("attention/splits.cuh", "merge_splits", problem.scoring)
        *results, columns = problem.out.shape
        plan.add(KernelStep(function, params, math.prod(results), round_up(columns, 32)))


def _group_as_queries(problem: Problem) -> Problem:
    """In decoding, recast the query heads that share a key head as the queries of one head.

    They then become the rows of one tile, and the keys are read once for the whole group. This
    needs a single query that sees every key. Any other problem is returned unchanged.
    """
    (batch, queries, heads, _), key_heads = problem.q.shape, problem.k.shape[2]
    sees_all = queries == 1 and problem.mask_type != "causal_from_top_left"
    if not sees_all or heads == key_heads or problem.query_starts or problem.dropout_key:
        return problem
    if problem.window or (problem.block_kinds and problem.block_kinds.shape[1] > 1):
        return problem  # the window or the block map would then differ from row to row
    group = heads // key_heads

    def regrouped(x: Buffer, head_axis: int, row_axis: int) -> Buffer:
        shape, strides = list(x.shape), list(x.strides)
        shape[head_axis], shape[row_axis] = key_heads, group
        strides[head_axis], strides[row_axis] = group * strides[head_axis], strides[head_axis]
        return x.view(shape, strides)

    bias, sinks = (
        x and x.expand((batch, heads, 1, x.shape[3])) for x in (problem.bias, problem.sinks)
    )
    return problem._replace(
        q=regrouped(problem.q, 2, 1),
        out=regrouped(problem.out, 2, 1),
        lse=regrouped(problem.lse, 1, 2),
        bias=bias and regrouped(bias, 1, 2),
        sinks=sinks and regrouped(sinks, 1, 2),
        mask_type="none",
        queries=group,
    )


def backward(plan: Plan, problem: Problem, gradients: Gradients, deterministic: bool) -> None:
    """Plan the gradients. Only a broadcast bias's gradient needs care to be `deterministic`."""
    if gradients.dout.meta.has_repeats:  # as after sum(); tiles load quicker from a dense copy
        gradients = gradients._replace(dout=contiguous(plan, gradients.dout))
    dbias, whole = (
        gradients.dbias,
        (problem.batch, problem.q.shape[2], problem.queries, problem.keys),
    )
    unsummed = None
    if deterministic and dbias and dbias.shape != whole:
        unsummed = plan.scratch(whole, dbias.dtype)
        fill(plan, unsummed, 0)
        gradients = gradients._replace(dbias=unsummed)
    on_hopper = hopper.supports(plan, problem, *gradients[:4])
    (hopper.backward if on_hopper else _general_backward)(plan, problem, gradients)
    if unsummed and dbias:
        reduce(plan, "sum", dbias, unsummed, [i for i in range(4) if dbias.shape[i] != whole[i]])


def _general_backward(plan: Plan, problem: Problem, gradients: Gradients) -> None:
    tiling = _tiling(plan, problem, residents=2)
    params = gradient_params(plan, problem, gradients, tiling.rows)
    file, options = "attention/general_backward.cu", (str(tiling), problem.scoring)
    block = (32 * tiling.warps, tiling.shared_bytes(2))
    function = kernel(file, "attention_query_gradient", *options, gradients.dbias is not None)
    blocks = tiling.blocks(problem.batch, problem.q.shape[2], problem.queries)
    plan.add(KernelStep(function, params, blocks, *block))
    function = kernel(file, "attention_key_gradients", *options)
    blocks = tiling.blocks(problem.batch, problem.k.shape[2], problem.keys)
    plan.add(KernelStep(function, params, blocks, *block))
