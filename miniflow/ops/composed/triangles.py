"""Diagonals and triangles of matrices."""

from __future__ import annotations

import itertools
import operator

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.strides import wrap_axis
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor
from miniflow.ops.composed.padding import pad
from miniflow.ops.composed.rearrange import atleast_2d
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import arange, ones
from miniflow.ops.inplace import with_in_place
from miniflow.ops.views import Region

__all__ = [
    "block_diag", "diag", "diag_embed", "diagonal", "trace", "tril", "tril_indices", "triu",
    "triu_indices",
]  # fmt: skip


def _columns_and_diagonal(name: str, x: Tensor, diagonal: int) -> tuple[Tensor, Tensor]:
    """The number of each column, and for each row the column in which the diagonal crosses it."""
    require(x.ndim >= 2, f"{name}: expected at least 2 dims, got shape {tuple(x.shape)}")
    (rows, columns), first = x.shape[-2:], operator.index(diagonal)
    crossings = arange(first, first + rows, device=x.device).unsqueeze(1)
    return arange(columns, device=x.device), crossings


@with_in_place
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The lower triangle, with zeros above it. `diagonal` moves the boundary to the right."""
    columns, crossings = _columns_and_diagonal("tril", input, diagonal)
    return input.masked_fill(columns > crossings, 0)


@with_in_place
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The upper triangle, with zeros below it. `diagonal` moves the boundary to the right."""
    columns, crossings = _columns_and_diagonal("triu", input, diagonal)
    return input.masked_fill(columns < crossings, 0)


def tril_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: dtypes.dtype = dtypes.int64,
    device: devices.DeviceLike | None = None,
) -> Tensor:
    """The rows, then the columns, of the elements that `tril` keeps."""
    return tril(ones(row, col, device=device), offset).nonzero().t().to(dtype).contiguous()


def triu_indices(
    row: int,
    col: int,
    offset: int = 0,
    *,
    dtype: dtypes.dtype = dtypes.int64,
    device: devices.DeviceLike | None = None,
) -> Tensor:
    """The rows, then the columns, of the elements that `triu` keeps."""
    return triu(ones(row, col, device=device), offset).nonzero().t().to(dtype).contiguous()


@method
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of the matrices in `dim1` and `dim2`. The diagonal is the last dim."""
    first, second = (wrap_axis("diagonal", dim, input.ndim) for dim in (dim1, dim2))
    require(first != second, f"diagonal: expected two different dims, got {dim1} and {dim2}")
    x = (input.contiguous() if input._meta.has_repeats else input).movedim(
        (first, second), (-2, -1)
    )
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = (*x.shape[:-2], min(x.shape[-2:])), (*x.stride()[:-2], sum(x.stride()[-2:]))
    return Region(shape, strides, 0)(x)


@method
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices with the last dim of `input` on a diagonal, and zeros elsewhere."""
    size = input.size(-1) + abs(offset)
    matrices = input.new_zeros(*input.shape[:-1], size, size)
    diagonal(matrices, offset, -2, -1).copy_(input)
    return matrices.movedim((-2, -1), (dim1, dim2)).contiguous()


@method
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """A matrix with this vector on a diagonal, or a copy of a diagonal of this matrix."""
    require(input.ndim in (1, 2), f"diag: expected 1 or 2 dims, got shape {tuple(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrices corner to corner along a diagonal, with zeros around them."""
    require(all(x.ndim <= 2 for x in tensors), "block_diag: expected at most 2 dims in each")
    blocks = atleast_2d(list(tensors))
    edges = [0, *itertools.accumulate(x.shape[1] for x in blocks)]
    return cat([pad(x, (a, edges[-1] - b)) for x, a, b in zip(blocks, edges, edges[1:])])


@method
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    require(input.ndim == 2, f"trace: expected a matrix, got shape {tuple(input.shape)}")
    return diagonal(input).sum()


@method
def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
    """Set the main diagonal of this matrix to `fill_value`."""
    require(self.ndim == 2, f"fill_diagonal_: expected a matrix, got shape {tuple(self.shape)}")
    diagonal(self).fill_(fill_value)
    return self
