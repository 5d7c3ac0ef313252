"""Sorting, and the values at chosen ranks: the top k, the extremes, medians and quantiles.

Each finds positions and then gathers the values there, which is also what gives it a gradient.
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import wrap_axis
from miniflow.core.methods import method
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.arithmetic import maximum, minimum
from miniflow.ops.picks import Picks, take
from miniflow.primitives.elementwise import copy, reshaped
from miniflow.primitives.sort import sort as sort_rows
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = ["argsort", "kthvalue", "max", "median", "min", "quantile", "sort", "topk"]


class Ranked(NamedTuple):
    values: Tensor
    indices: Tensor


class Argsort(OpExpr):
    """The positions of the first `keep` elements in order. Equal elements stay in theirs."""

    axis: int
    keep: int
    descending: bool

    def infer(self, x: Meta) -> Meta:
        shape = [self.keep if axis == self.axis else size for axis, size in enumerate(x.shape)]
        return x.new(shape, dtypes.int64)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        order = sorted(range(x.meta.ndim), key=lambda axis: axis == self.axis)
        x, y, rows = x.permute(order), y.permute(order), y.meta.numel // self.keep
        origins = y if y.meta.is_contiguous else plan.scratch(y.shape, y.dtype)
        x = reshaped(plan, x, (rows, x.meta.numel // rows))
        sort_rows(plan, reshaped(plan, origins, (rows, self.keep)), x, self.descending)
        if origins is not y:
            copy(plan, y, origins)


def _axis_and_length(name: str, x: Tensor, dim: int) -> tuple[int, int]:
    axis = wrap_axis(name, dim, x.ndim)
    return axis, x.shape[axis] if x.ndim else 1


def _ranked(name: str, x: Tensor, axis: int, indices: Tensor, keepdim: bool = True) -> Ranked:
    values = take(x, Picks(name, (axis,), None, distinct=True), [indices])
    return (
        Ranked(values, indices) if keepdim else Ranked(values.squeeze(axis), indices.squeeze(axis))
    )


@method
@numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions of the elements along `dim`, in order. The sort is always stable."""
    return Argsort(*_axis_and_length("argsort", input, dim), bool(descending))(input)


@method
@numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
    """The elements along `dim` in order, and their positions. The sort is always stable."""
    axis, length = _axis_and_length("sort", input, dim)
    return _ranked("sort", input, axis, Argsort(axis, length, bool(descending))(input))


@method
@numpy_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """The k largest or smallest elements along `dim`, always in order, and their positions."""
    k, (axis, length) = operator.index(k), _axis_and_length("topk", input, dim)
    require(0 <= k <= length, f"topk: k must be in [0, {length}], got {k}")
    return _ranked("topk", input, axis, Argsort(axis, k, bool(largest))(input))


def _kth_position(x: Tensor, k: int, axis: int) -> Tensor:
    first = Argsort(axis, k, False)(x)
    return first.narrow(axis, k - 1, 1).contiguous() if x.ndim else first


@method
@numpy_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Ranked:
    """The k-th smallest element along `dim`, counting from 1, and its position."""
    k, (axis, length) = operator.index(k), _axis_and_length("kthvalue", input, dim)
    require(1 <= k <= length, f"kthvalue: k must be in [1, {length}], got {k}")
    return _ranked("kthvalue", input, axis, _kth_position(input, k, axis), keepdim)


@method
@numpy_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower middle value: of everything, or along `dim` and then with its position."""
    if dim is None:
        return median(input.flatten(), 0).values if input.numel() else input.sum() * math.nan
    axis, length = _axis_and_length("median", input, dim)
    if not length:
        raise IndexError(f"median: cannot take it along an empty dim of {tuple(input.shape)}")
    position = _kth_position(input, (length + 1) // 2, axis)
    has_nan = input.isnan().any(axis, keepdim=True)  # a NaN wins, and argmax finds it
    position = input.argmax(axis, keepdim=True).where(has_nan, position)
    return _ranked("median", input, axis, position, keepdim)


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
    """The value below which the share `q` of the elements lie. A vector q adds a first dim."""
    if interpolation not in _INTERPOLATIONS:
        raise ArgumentError(
            f"quantile: expected one of {[*_INTERPOLATIONS]}, got {interpolation!r}"
        )
    is_valid = input.is_floating_point() and input.numel()
    require(is_valid, f"quantile: expected some floating values, got {input._meta}")
    require(isinstance(q, Tensor) or 0 <= q <= 1, f"quantile: q must be in [0, 1], got {q}")
    shares = q if isinstance(q, Tensor) else input.new_full((), q, dtype=dtypes.float64)
    has_nan = input.isnan().any(dim, keepdim)
    ordered = sort(input.flatten() if dim is None else input.movedim(dim, 0), 0).values
    rank = _INTERPOLATIONS[interpolation](shares * (len(ordered) - 1))
    rows = Picks("quantile", (0,), 0)
    below, above = (take(ordered, rows, [each.long()]) for each in (rank.floor(), rank.ceil()))
    weight = rank.frac().view(rank.shape + (1,) * (ordered.ndim - 1))
    result = below.lerp(above, weight).to(input.dtype).view(rank.shape + has_nan.shape)
    return result.masked_fill(has_nan, math.nan)


def _extreme(kind: str, x: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return (maximum if kind == "max" else minimum)(x, dim if other is None else other)
    if dim is None:
        require(x.numel(), f"{kind}: expected at least one element, got shape {tuple(x.shape)}")
        return (x.amax if kind == "max" else x.amin)(None, keepdim)
    axis = wrap_axis(kind, dim, x.ndim)
    position = (x.argmax if kind == "max" else x.argmin)(axis, keepdim=True)
    return _ranked(kind, x, axis, position, keepdim)


@method
@numpy_keywords
def max(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The largest element; along `dim`, those and their positions; with a tensor, `maximum`."""
    return _extreme("max", input, dim, keepdim, other)


@method
@numpy_keywords
def min(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The smallest element; along `dim`, those and their positions; with a tensor, `minimum`."""
    return _extreme("min", input, dim, keepdim, other)
