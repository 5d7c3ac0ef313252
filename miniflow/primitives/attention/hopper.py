"""Plans the attention kernels that use Hopper's own instructions, TMA and wgmma.

They cover the usual calls of training: 16-bit floats, heads of up to 128 columns, and sequences
that fill their tensors. csrc/cuda/attention/hopper.cuh explains their pipeline.
"""

from __future__ import annotations

from typing import NamedTuple

from miniflow.primitives.attention.problem import Gradients, Problem, gradient_params
from miniflow.primitives.formula.expr import load
from miniflow.primitives.formula.loop import run_formulas
from miniflow.primitives.formula.rows import summed
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import instance_name, kernel
from miniflow.runtime.cuda.tma import TensorMapStep, can_be_mapped
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div

_MOST_SLOTS = 12
_LONG = 512  # from this many queries on, a task of the key gradients counts as long


class _Tiling(NamedTuple):
    consumers: int  # warpgroups, of 64 resident rows each
    step: int  # the streamed rows in each step


# The tilings that were quickest on an H200, by kernel and padded head size. The kernel for key
# gradients reads the queries' statistics in whole steps, so its step must divide the rows of the
# query gradient's tile.
_TILINGS = {
    ("forward", 64): _Tiling(4, 64),
    ("forward", 128): _Tiling(2, 128),
    ("query_gradient", 64): _Tiling(2, 64),
    ("query_gradient", 128): _Tiling(2, 64),
    ("key_gradients", 64): _Tiling(2, 128),
    ("key_gradients", 128): _Tiling(2, 64),
}


def supports(plan: Plan, problem: Problem, *others: Buffer) -> bool:
    # TMA loads whole tiles, and so would read a key cache's unused rows, which may hold NaN.
    plain = not (problem.query_starts or problem.key_lengths)
    mapped = all(map(can_be_mapped, (problem.q, problem.k, problem.v, problem.out, *others)))
    # With at most one small tile for each multiprocessor, the general kernels start sooner.
    few_heads = problem.batch * problem.q.shape[2] <= plan.gpu.multiprocessors
    tiny = few_heads and max(problem.queries, problem.keys) <= 64
    return plan.gpu.capability == 90 and plain and mapped and problem.columns <= 128 and not tiny


def forward(plan: Plan, problem: Problem) -> None:
    params = Params("AttentionParams", **problem.fields())
    _launch(plan, "forward", problem, params, (problem.q, problem.k, problem.v, problem.out))


def backward(plan: Plan, problem: Problem, gradients: Gradients) -> None:
    rows = 64 * _tiling("query_gradient", problem).consumers
    spread = _spread(plan, problem)
    params = gradient_params(plan, problem, gradients, rows, spread)
    (q, k, v, *_), (dout, dq, dk, dv, dbias, _) = problem, gradients
    _launch(plan, "query_gradient", problem, params, (q, dout, k, v, problem.out, dq), bool(dbias))
    if spread == 1:
        _launch(plan, "key_gradients", problem, params, (k, v, q, dout, dk, dv))
        return
    parts = [
        plan.scratch((*x.shape[:2], x.shape[2] * spread, x.shape[3]), x.dtype) for x in (dk, dv)
    ]
    _launch(plan, "key_gradients", problem, params, (k, v, q, dout, *parts))
    for total, part in zip((dk, dv), parts):
        shape = (*total.shape[:3], spread, total.shape[3])
        result = total.view((*total.shape[:3], 1, shape[4]), (*total.strides[:3], 0, 1))
        run_formulas(plan, shape, [summed(load(0, part.dtype))], [part.reshape(shape)], [result])


def _spread(plan: Plan, problem: Problem) -> int:
    """How many tasks share the query heads of one key head, in the kernel for dk and dv.

    One task is cheapest, since it adds up the heads' gradients in its registers. But long tasks are
    spread until there are enough to give each multiprocessor two.
    """
    (batch, keys, key_heads, _), heads = problem.k.shape, problem.q.shape[2]
    tasks = batch * key_heads * ceil_div(keys, 64 * _tiling("key_gradients", problem).consumers)
    wanted = 2 * plan.gpu.multiprocessors / tasks if problem.queries >= _LONG else 1
    group = heads // key_heads
    return next((n for n in range(1, group) if group % n == 0 and n >= wanted), group)


def _columns(problem: Problem) -> int:
    return max(problem.columns, 64)


def _tiling(name: str, problem: Problem) -> _Tiling:
    tiling = _TILINGS[name, _columns(problem)]
    if name == "key_gradients" and (problem.dropout_key or problem.cap or problem.added_bias):
        return tiling._replace(step=64)  # each of these options needs extra registers
    return tiling


def _launch(
    plan: Plan,
    name: str,
    problem: Problem,
    params: Params,
    mapped: tuple[Buffer, ...],  # in the kernel's order: resident tensors first, results last
    *options: bool,
) -> None:
    columns, (consumers, step) = _columns(problem), _tiling(name, problem)
    file, residents = ("forward", 1) if name == "forward" else ("backward", 2)
    # This mirrors how `Pipeline` lays out shared memory. The slots take whatever is left.
    rows, row_bytes, barrier_bytes, place_bytes = 64 * consumers, 2 * columns, 16, 16
    fixed = 2 * (residents * rows * row_bytes + barrier_bytes + place_bytes)
    slot_bytes = step * (row_bytes + 4) + barrier_bytes
    slots = min((plan.gpu.shared_bytes - fixed) // slot_bytes, _MOST_SLOTS)

    pipeline = instance_name(
        "Pipeline", problem.q.dtype, columns, residents, consumers, step, slots
    )
    source, function = f"attention/hopper_{file}.cu", f"hopper_attention_{name}"
    instance = kernel(source, function, pipeline, problem.scoring, *options)
    batch, length, heads, _ = mapped[-1].shape
    grid = min(batch * heads * ceil_div(length, rows), plan.gpu.multiprocessors)
    shape = (grid, 128 * (consumers + 1), fixed + slots * slot_bytes)
    plan.add(TensorMapStep(instance, params, shape, [x.permute((0, 2, 1, 3)) for x in mapped]))
