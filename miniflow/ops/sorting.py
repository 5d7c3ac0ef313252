"""Sorting. The op only finds positions, and the values get their gradient from a gather."""

from __future__ import annotations

import operator

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import wrap_axis
from miniflow.core.methods import method
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.indexing import Ranked, ranked
from miniflow.primitives.elementwise import copy, reshaped
from miniflow.primitives.sort import sort as sort_rows
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = ["argsort", "sort", "topk"]


class Argsort(OpExpr):
    """Sorts its one operand along `axis`, and returns the positions of the first `keep` elements.

    The sort is stable: equal elements keep their order.
    """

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


def axis_and_length(name: str, x: Tensor, dim: int) -> tuple[int, int]:
    axis = wrap_axis(name, dim, x.ndim)
    return axis, x.shape[axis] if x.ndim else 1


@method
@numpy_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that would sort the elements along `dim`. The sort is always stable."""
    return Argsort(*axis_and_length("argsort", input, dim), bool(descending))(input)


@method
@numpy_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
    """The elements along `dim` in order, and their positions. The sort is always stable."""
    axis, length = axis_and_length("sort", input, dim)
    return ranked("sort", input, axis, Argsort(axis, length, bool(descending))(input))


@method
@numpy_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    """The k largest or smallest elements along `dim`, always in order, and their positions.

    >>> values, indices = flow.tensor([3, 9, 1, 7]).topk(2)
    >>> values, indices
    (tensor([9, 7]), tensor([1, 3]))
    """
    k, (axis, length) = operator.index(k), axis_and_length("topk", input, dim)
    require(0 <= k <= length, f"topk: k must be in [0, {length}], got {k}")
    return ranked("topk", input, axis, Argsort(axis, k, bool(largest))(input))
