"""Helpers that present buffers as matrices with contiguous rows, for the norms' kernels."""

from __future__ import annotations

from typing import Any

from miniflow.primitives.elementwise import contiguous, reshaped
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


def as_rows(plan: Plan, x: Buffer, width: int) -> Buffer:
    """`x` as a matrix whose rows are each contiguous: a view where possible, else a copy."""
    matrix = reshaped(plan, x, (x.meta.numel // width, width))
    return matrix if width == 1 or matrix.strides[1] == 1 else contiguous(plan, matrix)


def rows_field(matrix: Buffer | None) -> dict[str, Any] | None:
    """The value of a `StridedRows` field. A vector becomes a column, and a scalar repeats."""
    if matrix is None:
        return None
    stride = matrix.strides[0] if matrix.strides else 0
    return {"data": matrix, "dtype": matrix.dtype._code, "stride": stride}
