"""Writes a CUDA kernel for each formula, on top of csrc/cuda/elementwise.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.dtypes import compute_type
from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.formula.expr import Expr, walk
from miniflow.primitives.formula.params import space_fields
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, word_of
from miniflow.runtime.plan import Plan, ceil_div

_THREADS = 256

_SOURCE = """\
#include "cuda/elementwise.cuh"

__global__ void __launch_bounds__({threads}) {name}(MF_PARAMS(ElementwiseParams) p) {{
  constexpr int N = {width};
  // From the end, which the kernel before wrote last and so has left in the L2 cache.
  const {index} first = ({index}(gridDim.x - 1 - blockIdx.x) * {threads} + threadIdx.x) * N;
  if (first >= p.count) return;
  const Position<{index}, {axes}, N> at(p, first);
  {before}
#pragma unroll
  for (int i = 0; i < N; ++i) {{
    {body}
  }}
  {after}
}}
"""


def launch(plan: Plan, formulas: Sequence[Expr], buffers: list[Buffer], first_index: int) -> None:
    whole = buffers[0].meta
    # Elements for each thread: 16 bytes of the narrowest operand that it walks along.
    sizes = [buffer.dtype.itemsize for buffer in buffers if buffer.strides[-1]]
    width = min(ALIGNMENT // min(sizes, default=ALIGNMENT), 8)
    tail = whole.shape[-1] % width
    if tail and whole.ndim == 1 and whole.numel > 1 << 16:
        for start, length in ((0, whole.numel - tail), (whole.numel - tail, tail)):
            parts = [buffer.narrow(0, start, length) for buffer in buffers]
            launch(plan, formulas, parts, first_index + start)
        return
    if tail or first_index % width:
        width = 1
    params = Params("ElementwiseParams", **space_fields(formulas, buffers, first_index))
    blocks = ceil_div(whole.numel, width * _THREADS)
    plan.add(KernelStep(_write_kernel(formulas, buffers, width), params, blocks, _THREADS))


def _write_kernel(formulas: Sequence[Expr], buffers: list[Buffer], width: int) -> Kernel:
    before, body, after = [], [], []
    names: dict[Expr, str] = {}
    for expr in walk(formulas):
        type = compute_type(expr.dtype)._c_type
        args = ", ".join(names[arg] for arg in expr.args)
        if expr.opcode == "load" and buffers[expr.payload].by_value:
            bits = "double" if expr.dtype.is_floating_point else "i64"
            value = f"at.number<{bits}>({expr.payload})"
        elif expr.opcode == "load":
            how = _access(buffers[expr.payload], width)
            before.append(f"const auto x{expr.payload} = at.load<{how}>({expr.payload});")
            value = f"convert<{type}>(x{expr.payload}.at[i])"
        else:
            value = _spell(expr, type, args)
        names[expr] = f"v{len(names)}"
        body.append(f"const {type} {names[expr]} = {value};")
    for operand, formula in enumerate(formulas, len(buffers) - len(formulas)):
        source = formula.args[0] if formula.opcode == "cast" else formula  # the store rounds
        before.append(f"Pack<{compute_type(source.dtype)._c_type}, N> y{operand};")
        body.append(f"y{operand}.at[i] = {names[source]};")
        after.append(f"at.store<{_access(buffers[operand], width)}>({operand}, y{operand});")
    largest = max(max(b.meta.numel, b.meta.nbytes // b.dtype.itemsize) for b in buffers)
    opcodes = dict.fromkeys(e.opcode for e in names if e.opcode not in ("load", "cast", "constant"))
    name = "_".join(["elementwise", *opcodes][:6])
    source_text = _SOURCE.format(
        name=name,
        threads=_THREADS,
        width=width,
        index="u32" if largest < 2**31 else "u64",
        axes=buffers[0].meta.ndim,
        before="\n  ".join(before),
        body="\n    ".join(body),
        after="\n  ".join(after),
    )
    return Kernel(source_text, name)


def _spell(expr: Expr, type: str, args: str) -> str:
    if expr.opcode == "constant":  # by its bits, which also serves infinity and NaN
        bits = "i64" if expr.dtype is dtypes.int64 else "double"
        return f"bit_cast<{bits}>({word_of(expr.payload) % 2**64:#x}ull) /* {expr.payload} */"
    return {
        "cast": f"convert<{type}>(convert<{expr.dtype._c_type}>({args}))",
        "index": "at.index(i)",
        "uniform": f"at.uniform({args}, i)",
        "require": f"at.require({args})",
    }.get(expr.opcode, f"op_{expr.opcode}<{type}>({args})")


def _access(buffer: Buffer, width: int) -> str:
    """The element type, and how a thread's elements lie in the operand."""
    if width == 1 or (buffer.strides[-1] == 1 and _packs_align(buffer, width)):
        return f"{buffer.dtype._c_type}, kPacked"
    return f"{buffer.dtype._c_type}, {'kStrided' if buffer.strides[-1] else 'kBroadcast'}"


def _packs_align(buffer: Buffer, width: int) -> bool:
    unit = min(width, ALIGNMENT // buffer.dtype.itemsize)
    return buffer.meta.aligned and all(stride % unit == 0 for stride in buffer.strides[:-1])
