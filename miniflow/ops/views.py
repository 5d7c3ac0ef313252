"""Views: ops whose results share their operand's memory, with another shape, strides or offset."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import (
    Shape,
    Strides,
    broadcast_strides,
    integers,
    reshape_strides,
    wrap_axis,
)
from miniflow.core.call import CACHE_SIZE
from miniflow.core.methods import attach, method
from miniflow.core.node import Context
from miniflow.core.op import ViewOp, Window
from miniflow.core.tensor import Tensor, wrap
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.creation import arange, filled

__all__ = [
    "as_strided", "flatten", "narrow", "permute", "reshape", "select", "squeeze", "t", "transpose",
    "unsqueeze",
]  # fmt: skip


class View(ViewOp):
    """Views its one operand in another `shape`, if the operand's strides allow that."""

    shape: Shape

    def windows(self, x: Meta) -> Window:
        strides = reshape_strides(x.shape, x.strides, self.shape)
        if strides is None:
            raise ArgumentError(
                f"a tensor of shape {tuple(x.shape)} and strides {x.strides} is not contiguous, "
                f"and cannot be seen as {self.shape} without a copy: use reshape instead"
            )
        return self.shape, strides, 0

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return reshape(dy, ctx.metas[0].shape)


class Permute(ViewOp):
    """Views its one operand with the axes reordered: axis i of the result is axis `order[i]`."""

    order: Shape

    def windows(self, x: Meta) -> Window:
        complete = sorted(self.order) == list(range(x.ndim))
        require(complete, f"expected each of the tensor's {x.ndim} dims once, got {self.order}")
        return tuple(x.shape[i] for i in self.order), tuple(x.strides[i] for i in self.order), 0

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return Permute(tuple(map(self.order.index, range(len(self.order)))))(dy)


class Expand(ViewOp):
    """Views its one operand as broadcast to `sizes`. A repeated axis gets a stride of 0."""

    sizes: Shape

    def windows(self, x: Meta) -> Window:
        added = len(self.sizes) - x.ndim
        kept = [old if new == -1 else new for old, new in zip(x.shape, self.sizes[added:])]
        fits = added >= 0 and all(old in (1, new) for old, new in zip(x.shape, kept))
        require(
            fits, f"only dims of size 1 can grow, so {tuple(x.shape)} cannot become {self.sizes}"
        )
        shape = (*self.sizes[:added], *kept)
        return shape, broadcast_strides(x.shape, x.strides, shape), 0

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return dy  # autograd sums over broadcast axes


class Region(ViewOp):
    """Views its one operand's memory with any `shape`, `strides` and `offset`.

    `as_strided` and `diagonal` use it, and autograd uses it to locate a view within its base.
    """

    shape: Shape
    strides: Strides
    offset: int

    def windows(self, x: Meta) -> Window:
        return self.shape, self.strides, self.offset

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        x = ctx.metas[0]
        repeated = [i for i, n in enumerate(self.shape) if n > 1 and not self.strides[i]]
        dy = dy.sum(repeated, keepdim=True) if repeated else dy
        dx, window = zeros_with_strides(x), self.replace(shape=dy.shape)
        if _may_overlap(dy.shape, self.strides):
            span = x.nbytes // x.dtype.itemsize
            addresses = window(arange(span, device=x.device))
            Region((span,), (1,), 0)(dx).index_put_((addresses,), dy, accumulate=True)
        else:
            window(dx).copy_(dy)
        return dx

    @staticmethod
    def of(view: Tensor, base: Tensor) -> Region:
        offset = (view._offset - base._offset) // view.dtype.itemsize
        return Region(view.shape, view.stride(), offset)


def _may_overlap(shape: Shape, strides: Strides) -> bool:
    reach = 0
    for stride, size in sorted(pair for pair in zip(strides, shape) if pair[1] > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def zeros_with_strides(meta: Meta) -> Tensor:
    """Zeros with exactly the strides of `meta`, gaps included, so that a Region of it applies."""
    if meta.is_dense:
        return filled(meta.dense(), 0)
    if meta.has_repeats:
        raise ArgumentError(f"cannot differentiate a write into the expanded tensor {meta}")
    span = filled(meta.new([meta.nbytes // meta.dtype.itemsize]), 0)
    return Region(meta.shape, meta.strides, 0)(span)


class Slice(ViewOp):
    """Views `length` elements of its one operand along `axis`, from `start` and `step` apart."""

    axis: int
    start: int
    length: int
    step: int = 1

    def windows(self, x: Meta) -> Window:
        shape, strides = list(x.shape), list(x.strides)
        shape[self.axis] = self.length
        strides[self.axis] *= self.step
        return tuple(shape), tuple(strides), self.start * x.strides[self.axis] * (self.length > 0)

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        dx = filled(ctx.metas[0].dense(), 0)
        self(dx).copy_(dy)
        return dx


class Select(Slice):
    """Views its one operand at the index `start` along `axis`, and drops that axis."""

    def windows(self, x: Meta) -> Window:
        shape, strides, offset = super().windows(x)
        before, after = slice(self.axis), slice(self.axis + 1, None)
        return shape[before] + shape[after], strides[before] + strides[after], offset


@functools.lru_cache(CACHE_SIZE)
def _view_expr(name: str, x: Meta, shape: Shape) -> tuple[View, bool]:
    """The op for `shape` with its -1 filled in, and whether the strides of `x` allow it."""
    known = math.prod(size for size in shape if size != -1)
    full = tuple(x.numel // known if size == -1 and known else size for size in shape)
    valid = shape.count(-1) <= 1 and min(full, default=0) >= 0 and math.prod(full) == x.numel
    if not valid:
        hint = ": only one size may be -1" * (shape.count(-1) > 1)
        elements = f"the {x.numel} elements of a tensor of shape {tuple(x.shape)}"
        raise ArgumentError(f"{name}: shape {shape} is invalid for {elements}{hint}")
    return View(full), reshape_strides(x.shape, x.strides, full) is not None


def _reinterpreted(x: Tensor, dtype: dtypes.dtype) -> Tensor:
    if dtype is x.dtype:
        return view(x, x.shape)
    old, new = x.dtype.itemsize, dtype.itemsize
    shape, strides = tuple(x.shape), x.stride()
    if old != new:  # the last dim changes size, so that a row keeps its bytes
        spans = [count * old for count in (*shape[-1:], *strides[:-1], x.storage_offset())]
        fits = x.ndim and strides[-1] == 1 and not any(span % new for span in spans)
        require(fits, f"view: the rows of {x._meta} must be dense, and whole elements of {dtype}")
        length, *outer, _ = (span // new for span in spans)
        shape, strides = (*shape[:-1], length), (*outer, 1)
    return wrap(x._storage, Meta(shape, dtype, x.device, strides, x._meta.aligned), x._offset)


@method
def view(
    input: Tensor, *shape: Any, size: Sequence[int] | None = None, dtype: dtypes.dtype | None = None
) -> Tensor:
    """The same elements in another shape, one size of which may be -1. It never copies.

    Given a dtype instead of a shape, it reads the same bits as elements of that dtype.

    >>> x = flow.zeros(4)
    >>> x.view(2, -1)[1, 0] = 5
    >>> x
    tensor([0., 0., 5., 0.])
    """
    if dtype or (len(shape) == 1 and isinstance(shape[0], dtypes.dtype)):
        return _reinterpreted(input, dtype or shape[0])
    shape = shape if size is None else (*shape, size)
    return _view_expr("view", input._meta, integers("view", shape))[0](input)


@method
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """The same elements in another shape: a view if the strides allow one, and otherwise a copy.

    >>> flow.arange(6).reshape(2, -1)
    tensor([[0, 1, 2],
            [3, 4, 5]])
    """
    wanted = integers("reshape", sizes if shape is None else (*sizes, shape))
    expr, is_viewable = _view_expr("reshape", input._meta, wanted)
    return expr(input if is_viewable else input.contiguous())


@method
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view`, in the shape of `other`."""
    return view(input, other.shape)


@method
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape`, to the shape of `other`."""
    return reshape(input, other.shape)


@method
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dims from `start_dim` to `end_dim`."""
    start, end = (wrap_axis("flatten", dim, input.ndim) for dim in (start_dim, end_dim))
    require(start <= end, "flatten: start_dim must not come after end_dim")
    shape = input.shape
    return reshape(input, *shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


@method
@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dim of size 1 at position `dim`.

    >>> flow.tensor([1, 2]).unsqueeze(1)
    tensor([[1],
            [2]])
    """
    axis = wrap_axis("unsqueeze", dim, input.ndim + 1)
    return View((*input.shape[:axis], 1, *input.shape[axis:]))(input)


@method
@numpy_keywords
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Drop the dims of size 1, or those among `dim`."""
    dims = range(input.ndim) if dim is None else integers("squeeze", [dim])
    axes = {wrap_axis("squeeze", each, input.ndim) for each in dims}
    return View(tuple(n for i, n in enumerate(input.shape) if n != 1 or i not in axes))(input)


@method
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dims in the given order.

    >>> images = flow.zeros(8, 3, 32, 24)
    >>> tuple(images.permute(0, 2, 3, 1).shape)
    (8, 32, 24, 3)
    """
    given = integers("permute", order if dims is None else (*order, dims))
    return Permute(tuple(wrap_axis("permute", dim, input.ndim) for dim in given))(input)


@functools.lru_cache(CACHE_SIZE, typed=True)
def _swap_expr(ndim: int, dim0: int, dim1: int) -> Permute:
    first, second = (wrap_axis("transpose", dim, ndim) for dim in (dim0, dim1))
    return Permute(tuple({first: second, second: first}.get(i, i) for i in range(ndim)))


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dims swapped.

    >>> flow.tensor([[1, 2, 3], [4, 5, 6]]).transpose(0, 1)
    tensor([[1, 4],
            [2, 5],
            [3, 6]])
    """
    return _swap_expr(input.ndim, dim0, dim1)(input)


@method
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if input.ndim > 2:
        raise ArgumentError(
            f"t: expected at most 2 dims, got shape {tuple(input.shape)}: use transpose or mT"
        )
    return transpose(input, 0, -1)


def _reversed_dims(input: Tensor) -> Tensor:
    """A view with all dims in reverse order. For a matrix, that is the transpose."""
    return Permute(tuple(reversed(range(input.ndim))))(input)


def _last_dims_swapped(input: Tensor) -> Tensor:
    """A view with the last two dims swapped: the transpose of each matrix in a batch."""
    return transpose(input, -2, -1)


attach("T", property(_reversed_dims))
attach("mT", property(_last_dims_swapped))


@method
def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Repeat dims of size 1, and add leading dims, without copying. A size of -1 keeps a dim."""
    return Expand(integers("expand", sizes if size is None else (*sizes, size)))(input)


@method
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand`, to the shape of `other`."""
    return expand(input, other.shape)


def existing_axis(name: str, dim: int, x: Tensor) -> int:
    if not x.ndim:
        raise IndexError(f"{name}: expected at least one dim, got a 0-d tensor")
    return wrap_axis(name, dim, x.ndim)


@method
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements along `dim`, from `start`."""
    axis = existing_axis("narrow", dim, input)
    start, length, size = operator.index(start), operator.index(length), input.shape[axis]
    first = start + size * (start < 0)
    if not 0 <= first <= first + length <= size:
        raise ArgumentError(
            f"narrow: {length} elements from {start} do not fit in dim {axis} of size {size}"
        )
    return Slice(axis, first, length)(input)


@method
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The slice at `index` along `dim`, without that dim."""
    axis, index = existing_axis("select", dim, input), operator.index(index)
    size = input.shape[axis]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of range for dim {axis} of size {size}")
    return Select(axis, index % size, 1, 1)(input)


class Unfold(ViewOp):
    """Views its one operand as windows of `size` elements along `axis`, `step` apart.

    The elements of each window lie along a new last axis.
    """

    axis: int
    size: int
    step: int

    def windows(self, x: Meta) -> Window:
        length = x.shape[self.axis]
        fits = 0 <= self.size <= length and self.step > 0
        require(
            fits, f"a dim of size {length} has no windows of size {self.size}, {self.step} apart"
        )
        count = (length - self.size) // self.step + 1
        shape, strides, _ = Slice(self.axis, 0, count, self.step).windows(x)
        return (*shape, self.size), (*strides, x.strides[self.axis]), 0

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        dx = filled(ctx.metas[0].new(dtype=dtypes.compute_type(dy.dtype)), 0)
        for start in range(0, self.size, self.step):  # in parts whose windows do not overlap
            self(dx)[..., start : start + self.step].add_(dy[..., start : start + self.step])
        return dx


@method
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size` elements along a dim, `step` apart, in a new last dim."""
    axis = existing_axis("unfold", dimension, input)
    return Unfold(axis, operator.index(size), operator.index(step))(input)


@method
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view with any sizes, strides and offset, within the memory of the tensor's base."""
    shape, strides = integers("as_strided", [size]), integers("as_strided", [stride])
    is_valid = len(shape) == len(strides) and min(shape + strides, default=0) >= 0
    require(
        is_valid, f"as_strided: expected a stride for each size, none negative: {size}, {stride}"
    )
    base = input if input._base is None or input._base.dtype is not input.dtype else input._base
    first = input.storage_offset() if storage_offset is None else storage_offset
    offset = first - base.storage_offset()
    span = base._meta.view(shape, strides).nbytes
    is_inside = offset >= 0 and (not span or offset * base.itemsize + span <= base._meta.nbytes)
    require(is_inside, f"as_strided: the view reaches outside the memory of {base._meta}")
    return Region(shape, strides, offset)(base)
