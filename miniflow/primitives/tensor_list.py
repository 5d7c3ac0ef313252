"""Planning for kernels that walk many tensors in one launch. See csrc/common/tensor_list.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.primitives.elementwise import contiguous, copy
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant
from miniflow.runtime.plan import Plan, ceil_div

# A tensor, followed by the tensors that are processed with it, such as its gradient and states.
Row: TypeAlias = Sequence[Any]


class Staging:
    """Copies tensors into the dense layout that the kernels need, and copies results back."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._written: list[tuple[Buffer, Buffer]] = []

    def laid_out(self, buffer: Buffer, like: Meta, written: bool) -> Buffer:
        """Return `buffer`, or a copy of it, without gaps and with its axes in `like`'s order."""
        layout = like.dense()
        if buffer.meta.same_layout(layout):
            return buffer
        staged = self._plan.scratch(buffer.shape, buffer.dtype, layout.strides)
        copy(self._plan, staged, buffer)
        if written:
            self._written.append((buffer, staged))
        return staged

    def write_back(self) -> None:
        for buffer, staged in self._written:
            copy(self._plan, buffer, staged)


def batches(rows: Sequence[Row]) -> Iterator[tuple[dtypes.dtype, list[Row]]]:
    """Split the rows into launches, each with one dtype and as many rows as the struct holds."""
    most = constant("kMaxTensors")
    for dtype in dict.fromkeys(row[0].dtype for row in rows):
        alike = [row for row in rows if row[0].dtype is dtype]
        for first in range(0, len(alike), most):
            yield dtype, alike[first : first + most]


def tensor_list(rows: Sequence[Row], chunk_size: int) -> dict[str, Any]:
    """The fields of a `TensorList`."""
    counts = [row[0].meta.numel for row in rows]
    starts = [0, *itertools.accumulate(ceil_div(count, chunk_size) for count in counts)]
    spans = [
        {
            "data": row[0],
            "count": count,
            "first_chunk": start,
            "aligned": all(buffer.meta.aligned for buffer in row if buffer),
        }
        for row, count, start in zip(rows, counts, starts)
    ]
    return {
        "tensors": len(rows),
        "chunks": starts[-1],
        "chunk_size": chunk_size,
        "dtype": rows[0][0].dtype._code,
        "spans": spans,
    }


def in_compute_type(plan: Plan, factor: Buffer | None, stored: dtypes.dtype) -> Buffer | None:
    """Convert a 0-d factor to the compute type of `stored`, in which the kernel reads it."""
    wanted = dtypes.compute_type(stored)
    return factor if factor is None or factor.dtype is wanted else contiguous(plan, factor, wanted)
