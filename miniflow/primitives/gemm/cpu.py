"""Matrix products on the CPU, by the kernels in csrc/cpu/kernels/gemm.cpp."""

from __future__ import annotations

from typing import Any

from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan

_FEW_COLUMNS = 4
_SWAP = (0, 2, 1)


def launch(
    plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, addend: Buffer | None
) -> None:
    bias = bias and bias.expand(c.shape)
    if c.shape[2] <= _FEW_COLUMNS < c.shape[1]:
        # The kernels' vectors lie along the rows of c, so a narrow product is done transposed.
        c, a, b = c.permute(_SWAP), b.permute(_SWAP), a.permute(_SWAP)
        bias, addend = bias and bias.permute(_SWAP), addend and addend.permute(_SWAP)
    (batch, m, n), k = c.shape, a.shape[2]
    stacks = {"a": a, "b": b, "bias": bias, "addend": addend, "c": c}
    fields = {name: stack and _stack_fields(stack) for name, stack in stacks.items()}
    plan.add(CpuStep("gemm", Params("GemmParams", batch=batch, m=m, n=n, k=k, **fields)))


def _stack_fields(stack: Buffer) -> dict[str, Any]:
    return {"data": stack, "dtype": stack.dtype._code, "strides": stack.strides}
