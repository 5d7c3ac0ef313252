"""Sums, means, products and extremes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, integers, memory_order, wrap_axis
from miniflow.core.call import CACHE_SIZE
from miniflow.core.methods import method
from miniflow.core.modes import autocast_dtype
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.arithmetic import maximum, minimum
from miniflow.ops.indexing import ranked
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.formula.expr import Expr, load
from miniflow.primitives.formula.rows import row_mean, row_reduce, row_sum, summed
from miniflow.primitives.reduce import locate, reduce
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = ["all", "amax", "amin", "any", "argmax", "argmin", "max", "mean", "min", "prod", "sum"]

Dims: TypeAlias = int | Sequence[int] | None


class Reduction(LoopOp):
    axes: Shape
    keepdim: bool

    def shape(self, x: Meta, keepdim: bool) -> list[int]:
        kept = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        return [size for axis, size in enumerate(kept) if keepdim or axis not in self.axes]

    def count(self, x: Meta) -> int:
        return math.prod(x.shape[axis] for axis in self.axes)

    def loop(self, x: Meta, formula: Expr, along_rows: bool = True) -> Loop:
        kept = [axis for axis in range(x.ndim) if self.keepdim or axis not in self.axes]
        row = tuple(axis for axis in memory_order(x.shape, x.strides) if axis in self.axes)
        return Loop(x.shape, [formula], row if along_rows else (), {1: kept})

    def spread(self, y: Tensor, x: Meta) -> Tensor:
        """A result, or its gradient, repeated along the reduced axes."""
        return y.reshape(self.shape(x, keepdim=True)).expand(x.shape)


class Sum(Reduction):
    """Adds up its one operand over `axes`, giving a result in `dtype`."""

    dtype: dtypes.dtype

    def infer(self, x: Meta) -> Meta:
        return x.new(self.shape(x, self.keepdim), self.dtype)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        reduce(plan, "sum", y, x, self.axes)

    def terms(self, x: Meta) -> Expr:
        return load(0, x.dtype).cast(dtypes.compute_type(self.dtype))

    def loops(self, x: Meta) -> list[Loop]:
        """Two ways to fuse a sum: along a row, or (for floats) as the last step of a kernel.

        Later formulas in the same kernel can use the sum of a row, but not a sum over other axes.
        """
        along_rows = self.loop(x, row_sum(self.terms(x)).cast(self.dtype))
        if not self.dtype.is_floating_point:
            return [along_rows]
        return [along_rows, self.loop(x, summed(self.terms(x)), along_rows=False)]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return self.spread(dy.to(ctx.metas[0].dtype), ctx.metas[0])


class Mean(Sum):
    """Averages its one operand over `axes`, giving a result in `dtype`."""

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        reduce(plan, "sum", y, x, self.axes, divisor=self.count(x.meta))

    def loops(self, x: Meta) -> list[Loop]:
        along_rows = self.loop(x, row_mean(self.terms(x)).cast(self.dtype))
        return [along_rows, self.loop(x, summed(self.terms(x), self.count(x)), along_rows=False)]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return super().gradient(ctx, dy / self.count(ctx.metas[0]))


class Prod(Sum):
    """Multiplies the elements of its one operand over `axes`, giving a result in `dtype`."""

    saved_inputs = (0,)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        reduce(plan, "prod", y, x, self.axes)

    def loops(self, x: Meta) -> list[Loop]:
        return [self.loop(x, row_reduce("prod", self.terms(x)).cast(self.dtype))]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        """Each element gets dy times the product of the others, found without dividing by zero."""
        (x,) = ctx.inputs
        is_zero = x == 0
        zeros, nonzero = Sum(self.axes, True, dtypes.int64)(is_zero), x + is_zero
        return (self.spread(dy * self(nonzero), x._meta) / nonzero).masked_fill(zeros > is_zero, 0)


class Extreme(Reduction):
    """The largest or the smallest values of its one operand over `axes`, as `kind` says."""

    kind: str  # "max" or "min"
    saved_inputs = saved_outputs = (0,)

    def infer(self, x: Meta) -> Meta:
        if not self.count(x):
            raise IndexError(f"cannot take the {self.kind} along an empty dim of {tuple(x.shape)}")
        return x.new(self.shape(x, self.keepdim))

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        reduce(plan, self.kind, y, x, self.axes)

    def loops(self, x: Meta) -> list[Loop]:
        return [self.loop(x, row_reduce(self.kind, load(0, x.dtype)).cast(x.dtype))]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        """Ties share the gradient evenly."""
        (x,), (y,) = ctx.inputs, ctx.outputs
        hits = (x == self.spread(y, x._meta)) | (x != x)
        return self.spread(dy / Sum(self.axes, self.keepdim, dy.dtype)(hits), x._meta) * hits


class ArgExtreme(Extreme):
    """The position of the first largest or smallest value of its one operand over `axes`."""

    differentiable_outputs = 0

    def infer(self, x: Meta) -> Meta:
        return super().infer(x).new(dtype=dtypes.int64)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        first, end = (self.axes[0], self.axes[-1] + 1) if self.axes else (0, 0)
        locate(plan, self.kind, y, x, first, end)

    def loops(self, x: Meta) -> list[Loop]:
        return []


def reduced_axes(name: str, dim: Dims, x: Tensor) -> Shape:
    """The axes that a `dim` argument names. None, and an empty list, mean all."""
    given = () if dim is None else integers(name, [dim])
    axes = sorted({wrap_axis(name, axis, x.ndim) for axis in given})
    if len(axes) < len(given):
        raise ArgumentError(f"{name}: each dim may appear once, got {given}")
    return tuple(axes if axes and x.ndim else range(x.ndim))


def summand(name: str, x: Tensor, dtype: dtypes.dtype | None) -> tuple[Tensor, dtypes.dtype]:
    """The tensor to add up, and the dtype of the total."""
    if dtype is None:
        if x.dtype.is_complex:
            return x, x.dtype
        widens = name != "mean" and x.is_cuda and autocast_dtype(x.device)
        return x, dtypes.compute_type(x.dtype) if widens or not x.is_floating_point() else x.dtype
    dtype = dtypes.checked_dtype(name, dtype, x.dtype)
    return x if dtypes.promote_types(x.dtype, dtype) is dtype else x.to(dtype), dtype


@method
@numpy_keywords
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools add up in int64.

    >>> x = flow.tensor([[1, 2], [3, 4]])
    >>> x.sum(), x.sum(dim=0)
    (tensor(10), tensor([4, 6]))
    """
    input, dtype = summand("sum", input, dtype)
    return Sum(reduced_axes("sum", dim, input), bool(keepdim), dtype)(input)


@method
@numpy_keywords
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The mean over `dim`, or over everything.

    >>> flow.tensor([[1.0, 3.0], [5.0, 9.0]]).mean(dim=1, keepdim=True)
    tensor([[2.],
            [7.]])
    """
    if not (dtype or input.dtype)._is_differentiable:
        raise ArgumentError(
            f"mean: expected floats, got {dtype or input.dtype}: use .float().mean()"
        )
    input, dtype = summand("mean", input, dtype)
    return Mean(reduced_axes("mean", dim, input), bool(keepdim), dtype)(input)


@method
@numpy_keywords
def prod(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The product over `dim`, or over everything."""
    input, dtype = summand("prod", input, dtype)
    return Prod(reduced_axes("prod", dim, input), bool(keepdim), dtype)(input)


def _logical(name: str, op: type[Sum], x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    result = op(reduced_axes(name, dim, x), bool(keepdim), dtypes.bool_)(x.bool())
    return result.byte() if x.dtype is dtypes.uint8 else result


@method
@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim` is nonzero."""
    return _logical("any", Sum, input, dim, keepdim)


@method
@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether all elements over `dim` are nonzero."""
    return _logical("all", Prod, input, dim, keepdim)


@method
@numpy_keywords
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest values over `dim`."""
    return Extreme(reduced_axes("amax", dim, input), bool(keepdim), "max")(input)


@method
@numpy_keywords
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest values over `dim`."""
    return Extreme(reduced_axes("amin", dim, input), bool(keepdim), "min")(input)


def _position(kind: str, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    axes = reduced_axes(f"arg{kind}", None if dim is None else [dim], x)
    return ArgExtreme(axes, bool(keepdim), kind)(x)


@method
@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the largest value along `dim`, or in the flattened tensor.

    >>> flow.tensor([[1, 9, 3], [7, 2, 7]]).argmax(dim=1)
    tensor([1, 0])
    """
    return _position("max", input, dim, keepdim)


@method
@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The first position of the smallest value along `dim`, or in the flattened tensor."""
    return _position("min", input, dim, keepdim)


def sum_to(x: Tensor, shape: Shape, dtype: dtypes.dtype) -> Tensor:
    """Undo broadcasting: sum over the axes that `shape` lacks or in which its size is 1."""
    total = _sum_expr(x._meta.shape, shape, dtype)(x)
    return total if total._meta.shape == shape else total.view(shape)


@functools.lru_cache(CACHE_SIZE)
def _sum_expr(full: Shape, shape: Shape, dtype: dtypes.dtype) -> Sum:
    added = len(full) - len(shape)
    axes = tuple(i for i, size in enumerate(full) if i < added or shape[i - added] != size)
    return Sum(axes, len(axes) != added, dtype)


def _extreme(kind: str, x: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    if isinstance(dim, Tensor) or other is not None:
        return (maximum if kind == "max" else minimum)(x, dim if other is None else other)
    if dim is None:
        require(x.numel(), f"{kind}: expected at least one element, got shape {tuple(x.shape)}")
        return (x.amax if kind == "max" else x.amin)(None, keepdim)
    axis = wrap_axis(kind, dim, x.ndim)
    position = (x.argmax if kind == "max" else x.argmin)(axis, keepdim=True)
    return ranked(kind, x, axis, position, keepdim)


@method
@numpy_keywords
def max(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The largest element, or with `dim` the largest values along it and their positions.

    Given a second tensor, it is the elementwise `maximum`.

    >>> x = flow.tensor([[1, 9, 3], [7, 2, 5]])
    >>> x.max()
    tensor(9)
    >>> values, indices = x.max(dim=1)
    >>> values, indices
    (tensor([9, 7]), tensor([1, 0]))
    """
    return _extreme("max", input, dim, keepdim, other)


@method
@numpy_keywords
def min(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The smallest element, or with `dim` the smallest values along it and their positions.

    Given a second tensor, it is the elementwise `minimum`.
    """
    return _extreme("min", input, dim, keepdim, other)
