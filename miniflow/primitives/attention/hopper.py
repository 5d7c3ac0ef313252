"""Attention by Hopper's own instructions, for the calls that training makes most."""

from __future__ import annotations

from typing import NamedTuple

from miniflow.primitives.attention.problem import Gradients, Problem, gradient_params
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.tma import TensorMapStep, can_be_mapped
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div

_MOST_SLOTS = 12


class _Tiling(NamedTuple):
    consumers: int  # warpgroups, of 64 resident rows each
    step: int  # streamed rows


# By kernel and padded head size: the quickest on an H200. Key gradients read the statistics in
# whole steps, so their step must divide the rows of the query gradient's tile.
_TILINGS = {
    ("forward", 64): _Tiling(4, 64),
    ("forward", 128): _Tiling(2, 128),
    ("query_gradient", 64): _Tiling(2, 64),
    ("query_gradient", 128): _Tiling(2, 64),
    ("key_gradients", 64): _Tiling(2, 128),
    ("key_gradients", 128): _Tiling(2, 64),
}


def supports(plan: Plan, problem: Problem, *others: Buffer) -> bool:
    # TMA would read a cache's unused rows, which may hold NaN.
    plain = not (problem.bias or problem.query_starts or problem.key_lengths)
    mapped = all(map(can_be_mapped, (problem.q, problem.k, problem.v, problem.out, *others)))
    # With one small tile for each multiprocessor at most, the general kernels start sooner.
    few_heads = problem.batch * problem.q.shape[2] <= plan.gpu.multiprocessors
    tiny = few_heads and max(problem.queries, problem.keys) <= 64
    return plan.gpu.capability == 90 and plain and mapped and problem.columns <= 128 and not tiny


def forward(plan: Plan, problem: Problem) -> None:
    params = Params("AttentionParams", **problem.fields())
    _launch(plan, "forward", problem, params, problem.q, (problem.out,))


def backward(plan: Plan, problem: Problem, gradients: Gradients) -> None:
    rows = 64 * _TILINGS["query_gradient", _columns(problem)].consumers
    params = gradient_params(plan, problem, gradients, rows)
    dout, dq, dk, dv, _ = gradients
    _launch(plan, "query_gradient", problem, params, problem.q, (dout, problem.out, dq))
    _launch(plan, "key_gradients", problem, params, problem.k, (dout, dk, dv))


def _columns(problem: Problem) -> int:
    return max(problem.columns, 64)


def _launch(
    plan: Plan,
    name: str,
    problem: Problem,
    params: Params,
    resident: Buffer,
    others: tuple[Buffer, ...],
) -> None:
    columns = _columns(problem)
    consumers, step = _TILINGS[name, columns]
    if name == "key_gradients" and problem.dropout_key:
        step = 64  # the mask needs registers too
    file, residents = ("forward", 1) if name == "forward" else ("backward", 2)
    # As Pipeline lays out shared memory. The slots take whatever is left.
    rows, row_bytes, barrier_bytes = 64 * consumers, 2 * columns, 16
    fixed = 2 * (residents * rows * row_bytes + barrier_bytes)
    slot_bytes = step * (row_bytes + 4) + barrier_bytes
    slots = min((plan.gpu.shared_bytes - fixed) // slot_bytes, _MOST_SLOTS)

    sizes = f"{columns}, {residents}, {consumers}, {step}, {slots}"
    function = kernel(
        f"attention/hopper_{file}.cu",
        f"hopper_attention_{name}",
        f"Pipeline<{resident.dtype._c_type}, {sizes}>",
        problem.dropout_key is not None,
    )
    batch, length, heads, _ = resident.shape
    grid = min(batch * heads * ceil_div(length, rows), plan.gpu.multiprocessors)
    shape = (grid, 128 * (consumers + 1), fixed + slots * slot_bytes)
    mapped = [x.permute((0, 2, 1, 3)) for x in (problem.q, problem.k, problem.v, *others)]
    plan.add(TensorMapStep(function, params, shape, mapped))
