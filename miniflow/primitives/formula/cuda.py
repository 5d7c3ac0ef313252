"""Generates a CUDA kernel for any formulas.

`cuda_tiling` decides how threads share the work, and `cuda_writer` writes the kernel's body. This
module puts the body into a kernel's source, on top of the helpers in csrc/cuda/loop.cuh.
"""

from __future__ import annotations

import textwrap
from typing import Any

from miniflow.primitives.formula.cuda_tiling import Tiling
from miniflow.primitives.formula.cuda_tiling import tiling as tiling
from miniflow.primitives.formula.cuda_writer import Writer, kernel_name, loop_type
from miniflow.primitives.formula.space import Space
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan

_SOURCE = """\
#include "cuda/loop.cuh"
using Input = Operands<Space, {count}>;
__global__ void __launch_bounds__({bounds}) {name}(MF_PARAMS(Input) p) {{
  enter_kernel();
  {loop} at(p, {has_sums});
  constexpr int kCount = at.kCount;
{body}
}}
"""


def step(plan: Plan, space: Space, tiling: Tiling, fields: dict[str, Any]) -> KernelStep:
    writer = Writer(space, tiling, plan.gpu.shared_bytes)
    body, tiling = writer.kernel_body(), writer.tiling
    name = kernel_name("elementwise" if space.is_flat else "rowwise", space)
    source = _SOURCE.format(
        name=name,
        bounds=f"{tiling.threads}, {tiling.resident}" if tiling.resident else tiling.threads,
        count=len(space.buffers),
        loop=loop_type(space, tiling),
        has_sums=str(bool(space.sums)).lower(),
        body=textwrap.indent("\n".join(body), "  "),
    )
    blocks = space.groups * tiling.pieces * tiling.segments
    params = Params("LoopParams", **fields).cut_after("operands", len(space.buffers))
    return KernelStep(Kernel(source, name), params, blocks, tiling.threads, writer.shared_bytes)
