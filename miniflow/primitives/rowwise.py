"""What the planners of the norms, softmax and cross-entropy share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.elementwise import contiguous, elementwise, reshaped
from miniflow.primitives.formula.expr import Expr
from miniflow.primitives.reduce import reduce
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div


def as_rows(plan: Plan, x: Buffer, width: int) -> Buffer:
    """`x` as a matrix whose rows are each contiguous: a view where possible, else a copy."""
    matrix = reshaped(plan, x, (x.meta.numel // width, width))
    return matrix if width == 1 or matrix.strides[1] == 1 else contiguous(plan, matrix)


def rows_field(matrix: Buffer | None) -> dict[str, Any] | None:
    """The value of a `StridedRows` field. A vector is a column, and a scalar repeats."""
    if matrix is None:
        return None
    stride = matrix.strides[0] if matrix.strides else 0
    return {"data": matrix, "dtype": matrix.dtype._code, "stride": stride}


def pack_size(buffers: Iterable[Buffer]) -> int:
    """How many elements a CUDA thread moves at once, so that no access passes 16 bytes."""
    return ALIGNMENT // max(buffer.dtype.itemsize for buffer in buffers)


def sweep(
    plan: Plan,
    name: str,
    params: Params,
    matrices: Sequence[Buffer],
    template_arguments: Sequence[Any],
    shared_bytes: int = 0,
) -> None:
    """Launch a kernel that is built on csrc/cuda/sweep.cuh, with a team for each row."""
    (rows, width), size = matrices[0].shape, pack_size(matrices)
    lanes = 512 if shared_bytes else _lanes(width // size)
    teams, index = max(128 // lanes, 1), "int" if width < 2**30 else "i64"
    file = f"{name.removesuffix('_grad')}.cu"
    function = kernel(file, name, *template_arguments, index, size, lanes, teams)
    plan.add(KernelStep(function, params, ceil_div(rows, teams), lanes * teams, shared_bytes))


def _lanes(packs: int) -> int:
    """Few threads to a row: each pays for the row's set-up and its reductions."""
    return 8 if packs <= 32 else 32 if packs <= 256 else 128 if packs <= 2048 else 256


def reduced(plan: Plan, kind: str, formula: Expr, inputs: Sequence[Any], axis: int) -> Buffer:
    """The "sum" or "max" of a formula along an axis, which stays. inputs[0] gives the shape."""
    shape, dtype = inputs[0].shape, dtypes.compute_type(formula.dtype)
    if formula.opcode == "load":
        terms = inputs[formula.payload]
    else:
        terms = plan.scratch(shape, dtype)
        elementwise(plan, [formula], inputs, [terms])
    result = plan.scratch((*shape[:axis], 1, *shape[axis + 1 :]), dtype)
    reduce(plan, kind, result, terms, [axis])
    return result
