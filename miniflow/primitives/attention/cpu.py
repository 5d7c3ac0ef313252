"""Attention on the CPU, by the kernels in csrc/cpu/kernels/attention*.cpp."""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.primitives.attention.problem import Gradients, Problem
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div, round_up

_WANTED_TASKS = 32
_LEAST_QUERIES_IN_A_PART = 256
_MOST_LANES = 16  # the kernels pad each row of sums to whole vectors


def forward(plan: Plan, problem: Problem) -> None:
    problem.clear_unused_rows(plan)
    plan.add(CpuStep("attention", Params("AttentionParams", **problem.fields())))


def backward(plan: Plan, problem: Problem, gradients: Gradients) -> None:
    key_heads = problem.batch * problem.k.shape[2]
    # The number of parts sets the order of the sums, so it must not depend on the thread count.
    parts = min(ceil_div(_WANTED_TASKS, key_heads), problem.queries // _LEAST_QUERIES_IN_A_PART)
    if gradients.dbias and gradients.dbias.shape[2] == 1:
        parts = 1  # several parts would race to add to the bias gradient's one row
    part_size = problem.keys * sum(
        round_up(x.shape[3], _MOST_LANES) for x in (problem.k, problem.v)
    )
    partial_sums = None
    if parts > 1:
        wide = dtypes.compute_type(problem.q.dtype)
        partial_sums = plan.scratch((key_heads, parts, part_size), wide)
    params = Params(
        "CpuAttentionGradParams",
        shared=gradients.fields(problem),
        parts=max(parts, 1),
        partial_sums=partial_sums,
        part_size=part_size,
    )
    plan.add(CpuStep("attention_grad", params))
