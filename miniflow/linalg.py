"""Norms, under the names that `torch.linalg` has for them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.composed.statistics import vector_norm
from miniflow.ops.matmul import matmul
from miniflow.ops.reductions import Dims, reduced_axes

__all__ = ["matmul", "matrix_norm", "norm", "vector_norm"]


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """The norm of the matrices in the two dims `dim`, by default the Frobenius norm.

    `ord=1` and `ord=-1` give the largest and the smallest sum of a column's absolute values.
    `ord=inf` and `ord=-inf` do the same for rows.
    """
    axes = reduced_axes("matrix_norm", dim, input)
    require(len(dim) == 2, f"matrix_norm: expected two dims, got {dim}")
    if ord == "fro":
        return vector_norm(input, 2, axes, keepdim, dtype=dtype)
    is_known = ord in (1, -1, math.inf, -math.inf)
    require(is_known, f'matrix_norm: ord must be "fro", 1, -1, inf or -inf, got {ord!r}')
    sums = vector_norm(input, 1, dim[0] if ord in (1, -1) else dim[1], True, dtype=dtype)
    return sums.amax(axes, keepdim) if float(ord) > 0 else sums.amin(axes, keepdim)


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """`vector_norm` over one dim, or `matrix_norm` over two.

    By default, the result is the 2-norm of all the elements.
    """
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if len(dims) == 1 and not isinstance(ord, str):
        return vector_norm(input, ord, dim, keepdim, dtype=dtype)
    return matrix_norm(input, ord, tuple(dims), keepdim, dtype=dtype)
