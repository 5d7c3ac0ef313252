"""Matrix products on the CPU, by the kernels in csrc/cpu/kernels/gemm.cpp."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.primitives.formula.cpu import Tiling, interpreter_fields
from miniflow.primitives.formula.loop import launch_in_pieces
from miniflow.primitives.formula.space import Space
from miniflow.primitives.gemm.product import Formulas, Product, lined_up, lone_part
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div

_FEW_COLUMNS = 4
_SWAP = (0, 2, 1)
_FEW_ROWS = 12  # with so few rows, the result stays in the cache even without fusion
_NARROWEST = 128  # an epilogue runs one row at a time, which pays off only from this many columns
_MOST_LANES = 16
_SEGMENT = 512  # columns that the interpreter takes at once
_PIECE_ROWS = 48  # the rows in a partial sum; fixed, so that sums do not depend on the threads


def launch(plan: Plan, product: Product) -> None:
    plan.add(CpuStep("gemm", Params("GemmParams", **_fields(product))))


def launch_with_formulas(plan: Plan, product: Product, formulas: Formulas) -> bool:
    """Plan a product whose epilogue runs on each patch of c while that is still in the cache.

    Returns False if the kernel cannot do this work, or would gain nothing by it.
    """
    c = product.c
    if formulas.prologue or len(formulas.epilogues) != 1 or not c.dtype.is_floating_point:
        return False
    if product.scale and c.dtype is dtypes.float64:
        return False
    part = lined_up(formulas.epilogues[0], c)
    part = part and lone_part([part], product)
    if not part or c.shape[0] <= _FEW_ROWS or part.width < _NARROWEST:
        return False
    if len(part.first_columns) > 1 and part.width % _MOST_LANES:
        return False  # the second window would start within a vector
    piece_rows = _PIECE_ROWS if part.space.sums else 1
    tiling = Tiling(1, _SEGMENT, piece_rows, ceil_div(c.shape[0], piece_rows), part.width)

    def step(space: Space, fields: dict[str, Any]) -> CpuStep:
        epilogue = interpreter_fields(space, tiling, fields)
        params = Params("EpilogueGemmParams", gemm=_fields(product), epilogue=epilogue)
        return CpuStep("gemm_with_epilogue", params)

    launch_in_pieces(plan, part.space, tiling.pieces, 1, step)
    return True


def _fields(product: Product) -> dict[str, Any]:
    """The fields of the C++ struct `GemmParams`."""
    (*_, m, n), k = product.c.shape, product.a.shape[-1]
    batch = product.c.meta.numel // (m * n)
    shapes = dict.fromkeys(product._fields, (batch, m, n)) | {
        "a": (batch, m, k),
        "b": (batch, k, n),
    }
    stacks = {name: x and x.expand(shapes[name]) for name, x in product._asdict().items()}
    if n <= _FEW_COLUMNS < m and not product.scale:
        # The kernels' vectors lie along the rows of c, so a narrow product is done transposed.
        stacks = {name: x and x.permute(_SWAP) for name, x in stacks.items()}
        stacks["a"], stacks["b"], m, n = stacks["b"], stacks["a"], n, m
    fields = {name: x and _stack_fields(x) for name, x in stacks.items()}
    return {"batch": batch, "m": m, "n": n, "k": k, **fields}


def _stack_fields(stack: Buffer) -> dict[str, Any]:
    return {"data": stack, "dtype": stack.dtype._code, "strides": stack.strides}
