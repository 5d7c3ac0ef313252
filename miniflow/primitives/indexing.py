"""The primitives behind every gather and scatter, including embeddings.

`Places` says where in a table each element of the values belongs. `take` reads those places, `put`
writes them, and `combine` reduces into them. `combine` sorts the places first, so that it needs no
atomics and is deterministic.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import ALIGNMENT
from miniflow.base.strides import Shape, Strides, merge_axes
from miniflow.primitives.elementwise import reshaped
from miniflow.primitives.sort import sort
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.faults import fault
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_THREADS = 256
_UNITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


class IndexRangeError(IndexError, RuntimeError):
    """An index tensor held a value out of range. PyTorch raises either, depending on the op."""


class Index(NamedTuple):
    buffer: Buffer
    size: int  # the size of the table's axis that this index picks along
    step: int  # the stride of that axis
    message: str  # for a value out of range


class Places(NamedTuple):
    """For each element of the values, a place in a table. All the buffers have the values' shape.

    An element's place is its own offset in `table`, plus each index times that index's `step`. So
    `table` has a stride of 0 along the axes where only the indices tell places apart.
    """

    table: Buffer
    indices: Sequence[Index] = ()
    wraps: bool = False  # negative indices count from the end
    skipped: int = -1  # an index that stands for no place

    @property
    def meeting_axes(self) -> list[int]:
        """The axes along which two elements may pick the same place."""
        axes = enumerate(zip(self.table.shape, self.table.strides))
        return [axis for axis, (size, stride) in axes if size > 1 and not stride]

    def view(self, shape: Shape, strides: Sequence[Strides]) -> Places:
        """View all buffers in another shape. `strides` lists the table's, then each index's."""
        pairs = zip(self.indices, strides[1:])
        indices = [index._replace(buffer=index.buffer.view(shape, each)) for index, each in pairs]
        return self._replace(table=self.table.view(shape, strides[0]), indices=indices)

    @property
    def strides(self) -> list[Strides]:
        return [self.table.strides, *(index.buffer.strides for index in self.indices)]


def take(plan: Plan, values: Buffer, places: Places) -> None:
    """Gather the places into `values`. With no indices this is a copy, skipped if onto itself."""
    _launch(plan, "take", *_merged(places, values))


def put(plan: Plan, places: Places, values: Buffer) -> None:
    """Scatter `values` to the places. On a GPU, any of the values that share a place may win."""
    _launch(plan, "put", *_merged(places, values))


def add(plan: Plan, places: Places, values: Buffer) -> None:
    """Add `values` to the places, like `combine` with "sum" but without a sort. CPU only.

    The table must be float64 or int64, and the values must be in their compute type.
    """
    name = "add_reals" if values.dtype.is_floating_point else "add_integers"
    _launch(plan, name, *_merged(places, values))


def combine(plan: Plan, kind: str, places: Places, values: Buffer) -> None:
    """Reduce `values` into the places, in order, by "sum", "prod", "max" or "min".

    A place's old content takes part. On a GPU there is also "last", a `put` in which the last value
    wins.
    """
    if not values.meta.numel:
        return
    places, values = _merged(places, values)
    # Along `columns` the indices do not change, so whole rows are sorted and combined as one.
    meeting = places.meeting_axes
    others = [axis for axis in range(values.meta.ndim) if axis not in meeting]
    columns = [axis for axis in others if not any(each[axis] for each in places.strides[1:])][-1:]
    batch = [axis for axis in others if axis not in columns]
    shape = tuple(math.prod(values.shape[i] for i in axes) for axes in (batch, meeting, columns))
    column_stride = places.table.strides[columns[0]] if columns else 1

    sizes, *strides = (
        tuple(s[i] for i in batch + meeting) for s in [values.shape, *places.strides]
    )
    offsets = plan.scratch(sizes, dtypes.int64)
    _launch(plan, "list_offsets", *_merged(places.view(sizes, strides), offsets))
    origins = plan.scratch(shape[:2], dtypes.int64)
    offsets = sort(plan, origins, reshaped(plan, offsets, shape[:2]))
    rows = reshaped(plan, values.permute(batch + meeting + columns), shape)

    count, chunk = origins.meta.numel, max(32, math.isqrt(shape[1]) // 4)
    chunks = ceil_div(count, chunk) * plan.is_cuda
    params = Params(
        "RunsParams",
        table=places.table,
        values=rows,
        offsets=offsets,
        origins=origins,
        partials=plan.scratch((chunks, shape[2]), dtypes.compute_type(rows.dtype)),
        dtype=rows.dtype._code,
        count=count,
        length=shape[1],
        columns=shape[2],
        chunk=chunk,
        column_stride=column_stride,
        value_strides=rows.strides,
    )
    if not plan.is_cuda:
        plan.add(CpuStep(f"combine_runs_{kind}", params))
        return
    packed = columns == [values.meta.ndim - 1] and rows.rows_aligned and _packs(places, values)
    width = min(4, ALIGNMENT // rows.dtype.itemsize) if packed else 1
    for tails, tasks in ((True, chunks * (shape[1] > 1)), (False, count)):
        types = (f"Reduce{kind.title()}", rows.dtype, width, tails)
        blocks = ceil_div(tasks * shape[2] // width, _THREADS)
        plan.add(
            KernelStep(kernel("indexing.cu", "combine_runs", *types), params, blocks, _THREADS)
        )


def _merged(places: Places, values: Buffer) -> tuple[Places, Buffer]:
    """Merge the axes that can be merged, leaving at least one."""
    shape, strides = merge_axes(values.shape, values.strides, *places.strides)
    shape, strides = shape or (1,), [each or (0,) for each in strides]
    return places.view(shape, strides[1:]), values.view(shape, strides[0])


def _packs(places: Places, values: Buffer) -> bool:
    """Whether the innermost axis can be walked 16 bytes at a time."""
    whole = [values.shape[-1], *(index.step for index in places.indices)]
    return (
        values.rows_aligned
        and places.table.rows_aligned
        and not any(strides[-1] for strides in places.strides[1:])
        and all(count * values.dtype.itemsize % ALIGNMENT == 0 for count in whole)
    )


def _launch(plan: Plan, name: str, places: Places, values: Buffer) -> None:
    if not values.meta.numel:
        return
    most = constant("kMaxIndexedAxes")
    require(values.meta.ndim <= most, f"at most {most} dims can take part in indexing")
    width = 1
    if plan.is_cuda and name != "list_offsets" and _packs(places, values):
        width = ALIGNMENT // values.dtype.itemsize

    def in_packs(strides: Strides) -> Strides:
        return (strides[-1], *(stride // width for stride in strides[-2::-1]))

    indices = [
        {
            "data": index.buffer,
            "is_int32": index.buffer.dtype is dtypes.int32,
            "strides": index.buffer.strides[::-1],
            "size": index.size,
            "step": index.step // width,
            "fault": fault(index.message, IndexRangeError),
        }
        for index in places.indices
    ]
    count, element_bytes = values.meta.numel // width, values.dtype.itemsize * width
    params = Params(
        "IndexingParams",
        table=places.table,
        values=values,
        element_bytes=element_bytes,
        count=count,
        axes=values.meta.ndim,
        sizes=(values.shape[-1] // width, *values.shape[-2::-1]),
        table_strides=in_packs(places.table.strides),
        value_strides=in_packs(values.strides),
        wraps=places.wraps,
        skipped=places.skipped,
        index_count=len(indices),
        indices=indices,
    )
    if not plan.is_cuda:
        plan.add(CpuStep(name, params))
        return
    types = (_UNITS[element_bytes], len(indices), "u32" if count < 2**31 else "u64")
    blocks = min(ceil_div(count, _THREADS), 32 * plan.gpu.multiprocessors)
    plan.add(KernelStep(kernel("indexing.cu", name, *types), params, blocks, _THREADS))
