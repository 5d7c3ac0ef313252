"""Matrix products over groups of rows, as the experts of a mixture-of-experts layer need.

A tensor holds the bounds of the groups. No shape depends on its values, so one graph serves every
routing of tokens to experts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.modes import switched
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor, wrap
from miniflow.ops.arguments import require_tensor
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import arange
from miniflow.ops.matmul import Matmul, matmul
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, required
from miniflow.primitives.gemm import gemm
from miniflow.primitives.gemm.product import Product
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.host import HostStep
from miniflow.runtime.plan import Plan, ceil_div
from miniflow.runtime.storage import BorrowedStorage

_BAD_OFFSETS = "grouped_mm: offs must not decrease, and must lie between 0 and the length"


def _count(start: Expr, end: Expr, length: Expr) -> Expr:
    is_valid = (start >= 0) * (start <= end) * (end <= length)
    return required(end - start, is_valid, _BAD_OFFSETS, ArgumentError)


_COUNT = Formula("group_size", _count, Result.SAME)


class _Grouped(OpExpr):
    """Operands: (a, b, ends). Group g is the rows from ends[g - 1] up to ends[g].

    The CPU reads the bounds as it runs, and does one product for each group. On a GPU, reading them
    would stall the host, so `decompose` pads the groups to whole blocks and does one batched
    product.
    """

    policy = Policy.HALF
    planned_on = ("cpu",)

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return (*(i for i in (0, 1) if needs[1 - i]), 2), ()

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        def run(addresses: Sequence[Any]) -> None:
            a, b, ends, y = (_tensor_at(addresses[x.slot], x.meta) for x in buffers)
            with switched(grad_enabled=False, autocast=(), observers=(), profiler=None):
                bounds = list(itertools.pairwise([0, *ends.tolist(), len(a)]))
                require(all(start <= end for start, end in bounds), _BAD_OFFSETS)
                self.multiply(a, b, [slice(*pair) for pair in bounds], y)

        plan.add(HostStep(self.name, run))

    def multiply(self, a: Tensor, b: Tensor, groups: list[slice], y: Tensor) -> None:
        """Write each group's product into y. The last slice has the rows that are in no group."""
        raise NotImplementedError


class GroupedMatmul(_Grouped):
    """Multiplies each group of the rows of a by its own matrix, b[g].

    Operands: (a, b, ends), of shapes (M, K), (G, K, N) and (G,). Group g is the rows from ends[g -
    1] up to ends[g]. The result is (M, N).
    """

    def infer(self, a: Meta, b: Meta, ends: Meta) -> Meta:
        _check(a, b, ends, a.shape[1] == b.shape[1] and ends.shape == b.shape[:1])
        return a.new((a.shape[0], b.shape[2]))

    def multiply(self, a: Tensor, b: Tensor, groups: list[slice], y: Tensor) -> None:
        for index, rows in enumerate(groups[:-1]):
            if rows.start < rows.stop:
                _MatmulInto()(y[rows], a[rows], b[index])
        y[groups[-1]].zero_()

    def decompose(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        blocks = _Blocks(ends, len(a))
        return blocks.unpadded(matmul(blocks.padded(a), b[blocks.groups]))

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b, ends = ctx.inputs
        da = GroupedMatmul()(dy, b.mT, ends) if ctx.needs[0] else None
        if not ctx.needs[1]:
            return da, None
        if ctx.metas[1].strides[1] == 1:  # a transposed weight gets a transposed gradient
            return da, GroupedOuter()(dy, a, ends).mT
        return da, GroupedOuter()(a, dy, ends)


class GroupedOuter(_Grouped):
    """a[rows].T @ b[rows] for each group of rows: the weight gradient of a grouped matmul.

    Operands: (a, b, ends), of shapes (M, K), (M, N) and (G,). The result is (G, K, N).
    """

    def infer(self, a: Meta, b: Meta, ends: Meta) -> Meta:
        _check(a, b, ends, a.shape[0] == b.shape[0])
        return a.new((ends.numel, a.shape[1], b.shape[1]))

    def multiply(self, a: Tensor, b: Tensor, groups: list[slice], y: Tensor) -> None:
        for index, rows in enumerate(groups[:-1]):
            _MatmulInto()(y[index], a[rows].mT, b[rows])

    def decompose(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        blocks = _Blocks(ends, len(a))
        unrounded = Matmul(dtypes.float32 if a.dtype in dtypes.HALF_FLOATS else None)
        products = unrounded(blocks.padded(a).mT, blocks.padded(b), None, None)
        totals = products.new_zeros(len(ends), *products.shape[1:])
        return totals.index_add(0, blocks.groups, products).to(a.dtype)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b, ends = ctx.inputs
        da = GroupedMatmul()(b, dy.mT, ends) if ctx.needs[0] else None
        return da, GroupedMatmul()(a, dy, ends) if ctx.needs[1] else None


class _MatmulInto(OpExpr):
    """Writes a @ b into the existing tensor y, as one group's product. Operands: (y, a, b)."""

    writes = (0,)

    def infer(self, y: Meta, a: Meta, b: Meta) -> tuple[()]:
        return ()

    def plan(self, plan: Plan, y: Buffer, a: Buffer, b: Buffer) -> None:
        gemm(plan, Product(y, a, b))


def _tensor_at(address: int, meta: Meta) -> Tensor:
    return wrap(BorrowedStorage(address, meta.nbytes, None), meta)


def _check(a: Meta, b: Meta, ends: Meta, fits: bool) -> None:
    is_index = ends.dtype in (dtypes.int32, dtypes.int64) and ends.ndim == 1 and ends.numel
    require(
        is_index, f"offs must be an int32 or int64 vector with an end for each group, got {ends}"
    )
    is_float = a.dtype is b.dtype and a.dtype.is_floating_point
    require(is_float, f"expected one floating dtype, got {a.dtype} and {b.dtype}")
    require(fits, f"the inner sizes and the counts of groups must agree, got {a}, {b} and {ends}")


class _Blocks:
    """Arranges rows in blocks of one size. Each group starts a new block, padded with zeros."""

    def __init__(self, ends: Tensor, length: int) -> None:
        # With blocks as large as the average group, padding at most doubles the number of rows,
        # and there are at most twice as many blocks as groups.
        self.size = max(ceil_div(length, len(ends)), 1)
        self.size += -self.size % 8 * (self.size > 8)  # tensor cores prefer a multiple of 8
        busy = min(len(ends), length)
        count = max(busy + (length - busy) // self.size, 1)

        ends = ends.long()
        starts = cat([ends.new_zeros(1), ends[:-1]])
        blocks = (_COUNT(starts, ends, length) + self.size - 1) // self.size
        last_blocks = blocks.cumsum(0)
        shifts = (last_blocks - blocks) * self.size - starts  # padded position minus row number

        def group_of(bounds: Tensor, positions: Tensor) -> Tensor:
            return (positions.unsqueeze(1) >= bounds[:-1]).sum(1)

        self.groups = group_of(last_blocks, arange(count, device=ends.device))
        places = arange(count * self.size, device=ends.device).view(count, self.size)
        self._rows = places - shifts[self.groups].unsqueeze(1)
        self._is_padding = (self._rows >= ends[self.groups].unsqueeze(1)).unsqueeze(2)
        rows = arange(length, device=ends.device)
        self._places = rows + shifts[group_of(ends, rows)]
        self._is_left_over = (rows >= ends[-1]).unsqueeze(1)

    def padded(self, x: Tensor) -> Tensor:
        """From (rows, width) to (blocks, size, width)."""
        if not len(x):
            return x.new_zeros(*self._rows.shape, x.shape[1]) + x.sum()
        return x[self._rows.clamp(0, len(x) - 1)].masked_fill(self._is_padding, 0)

    def unpadded(self, y: Tensor) -> Tensor:
        rows = y.flatten(0, 1)
        return rows[self._places.clamp(0, len(rows) - 1)].masked_fill(self._is_left_over, 0)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: dtypes.dtype | None = None,
) -> Tensor:
    """One matrix product for each group. `offs` holds the index at which each group ends.

    `offs` cuts whichever operand has two dims: (M, K) by rows against (G, K, N), (K, N) by columns
    against (G, M, K), or both (M, K) and (K, N) along K, which gives (G, M, N). Whatever lies past
    the last end counts as zero. Two operands of three dims need no `offs`. A GPU never copies
    `offs` back to the host.
    """
    require_tensor("grouped_mm", mat_a)
    require_tensor("grouped_mm", mat_b)
    ranks = mat_a.ndim, mat_b.ndim
    require({*ranks} <= {2, 3}, f"grouped_mm: expected operands of 2 or 3 dims, got {ranks}")
    require(bias is None, "grouped_mm: as in PyTorch, bias is not supported")
    require(out_dtype in (None, mat_a.dtype), "grouped_mm: out_dtype must be that of mat_a")
    require((offs is None) == (ranks == (3, 3)), "grouped_mm: give offs if an operand has 2 dims")
    if offs is None:
        require(len(mat_a) == len(mat_b), "grouped_mm: expected as many groups in each operand")
        return matmul(mat_a, mat_b)
    require_tensor("grouped_mm", offs, "offs")
    if ranks == (2, 2):
        return GroupedOuter()(mat_a.mT, mat_b, offs)
    if ranks == (3, 2):
        return GroupedMatmul()(mat_b.mT, mat_a.mT, offs).mT
    return GroupedMatmul()(mat_a, mat_b, offs)
