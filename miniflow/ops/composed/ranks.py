"""The values at chosen ranks: the k-th smallest, medians and quantiles."""

from __future__ import annotations

import math
import operator
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.methods import method
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.indexing import Indexing, Ranked, ranked, take
from miniflow.ops.sorting import Argsort, axis_and_length, sort

__all__ = ["kthvalue", "median", "quantile"]


def _kth_position(x: Tensor, k: int, axis: int) -> Tensor:
    first = Argsort(axis, k, False)(x)
    return first.narrow(axis, k - 1, 1).contiguous() if x.ndim else first


@method
@numpy_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Ranked:
    """The k-th smallest element along `dim`, counting from 1, and its position."""
    k, (axis, length) = operator.index(k), axis_and_length("kthvalue", input, dim)
    require(1 <= k <= length, f"kthvalue: k must be in [1, {length}], got {k}")
    return ranked("kthvalue", input, axis, _kth_position(input, k, axis), keepdim)


@method
@numpy_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The median of all elements, or with `dim` the medians along it and their positions.

    Of two middle values, it takes the lower.
    """
    if dim is None:
        return median(input.flatten(), 0).values if input.numel() else input.sum() * math.nan
    axis, length = axis_and_length("median", input, dim)
    if not length:
        raise IndexError(f"median: dim {axis} of shape {tuple(input.shape)} is empty")
    position = _kth_position(input, (length + 1) // 2, axis)
    has_nan = input.isnan().any(axis, keepdim=True)  # the median is then NaN, which argmax finds
    position = input.argmax(axis, keepdim=True).where(has_nan, position)
    return ranked("median", input, axis, position, keepdim)


_INTERPOLATIONS = {
    "linear": lambda rank: rank,
    "lower": lambda rank: rank.floor(),
    "higher": lambda rank: rank.ceil(),
    "nearest": lambda rank: rank.round(),
    "midpoint": lambda rank: (rank.floor() + rank.ceil()) / 2,
}


@method
@numpy_keywords
def quantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value below which the fraction `q` of the elements lie. A vector q adds a first dim."""
    if interpolation not in _INTERPOLATIONS:
        raise ArgumentError(
            f"quantile: interpolation must be one of {[*_INTERPOLATIONS]}, got {interpolation!r}"
        )
    is_valid = input.is_floating_point() and input.numel()
    require(is_valid, f"quantile: expected some floating values, got {input._meta}")
    require(isinstance(q, Tensor) or 0 <= q <= 1, f"quantile: q must be in [0, 1], got {q}")
    shares = q if isinstance(q, Tensor) else input.new_full((), q, dtype=dtypes.float64)
    has_nan = input.isnan().any(dim, keepdim)
    ordered = sort(input.flatten() if dim is None else input.movedim(dim, 0), 0).values
    rank = _INTERPOLATIONS[interpolation](shares * (len(ordered) - 1))
    rows = Indexing("quantile", (0,), 0)
    below, above = (take(ordered, rows, [each.long()]) for each in (rank.floor(), rank.ceil()))
    weight = rank.frac().view(rank.shape + (1,) * (ordered.ndim - 1))
    result = below.lerp(above, weight).to(input.dtype).view(rank.shape + has_nan.shape)
    return result.masked_fill(has_nan, math.nan)
