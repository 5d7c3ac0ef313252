"""Joining tensors (Cat) and cutting them apart (Split). Each op is the other's gradient."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.meta import Meta
from miniflow.base.strides import (
    Shape,
    integers,
    wrap_axis,
)
from miniflow.core.methods import attach, method
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy, ViewOp, Window
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.creation import filled
from miniflow.ops.views import Slice, existing_axis, squeeze, unsqueeze
from miniflow.primitives.elementwise import copy
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = ["cat", "chunk", "split", "stack", "unbind"]


class Split(ViewOp):
    """Cuts its one operand along `axis` into views of the given `sizes`, one output for each."""

    axis: int
    sizes: Shape

    def windows(self, x: Meta) -> list[Window]:
        require(x.ndim, "expected at least one dim, got a 0-d tensor")
        total = x.shape[self.axis]
        fits = sum(self.sizes) == total and min(self.sizes, default=0) >= 0
        require(
            fits, f"sizes must add up to {total}, the size of dim {self.axis}, got {self.sizes}"
        )
        starts = itertools.accumulate(self.sizes, initial=0)
        return [Slice(self.axis, start, n).windows(x) for start, n in zip(starts, self.sizes)]

    def gradient(self, ctx: Context, *grads: Any) -> Tensor:
        pairs = zip(grads, ctx.call.outputs)
        parts = [filled(meta.new(), 0) if grad is None and meta else grad for grad, meta in pairs]
        return Cat(self.axis)(*parts)


class Cat(OpExpr):
    """Copies its operands, any number of tensors, end to end along `axis` into one new tensor."""

    axis: int
    policy = Policy.PROMOTE
    any_output_strides = True

    def infer(self, *parts: Meta) -> Meta:
        others = {part.shape[: self.axis] + part.shape[self.axis + 1 :] for part in parts}
        agree = len(others) == 1 and len({part.ndim for part in parts}) == 1
        if not agree:
            shapes = [tuple(part.shape) for part in parts]
            hint = ": add the missing dims with unsqueeze" * (len(set(map(len, shapes))) > 1)
            raise ArgumentError(f"shapes must agree except in dim {self.axis}, got {shapes}{hint}")
        require(parts[0].ndim, "expected at least one dim, got 0-d tensors: join them with stack")
        shape = list(parts[0].shape)
        shape[self.axis] = sum(part.shape[self.axis] for part in parts)
        return parts[0].new(shape)

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        *parts, whole = buffers
        starts = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        for start, part in zip(starts, parts):
            copy(plan, whole.narrow(self.axis, start, part.shape[self.axis]), part)

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor, ...]:
        return Split(self.axis, tuple(part.shape[self.axis] for part in ctx.metas))(dy)


def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut a tensor along `dim` into views: of the listed sizes, or of one size with a remainder."""
    return _split(tensor, split_size_or_sections, dim)


def _split(input: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Cut a tensor along `dim` into views: of the listed sizes, or of one size with a remainder."""
    axis = existing_axis("split", dim, input)
    if isinstance(split_size, Sequence):
        return Split(axis, integers("split", [split_size]))(input)
    total, size = input.shape[axis], operator.index(split_size)
    if size < (total > 0):
        raise ArgumentError(f"split: the size must be positive, got {size}")
    sizes = tuple(min(size, total - start) for start in range(0, total, size or 1))
    return Split(axis, sizes or (0,))(input)


attach("split", _split)  # PyTorch's method and function name the size differently


@method
@numpy_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cut a tensor along `dim` into at most `chunks` views of one size. The last may be shorter."""
    require(chunks > 0, f"chunk: the count must be positive, got {chunks}")
    total = input.shape[existing_axis("chunk", dim, input)]
    return split(input, -(-total // chunks) or [0] * chunks, dim)


@method
@numpy_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every slice along `dim`, without that dim."""
    axis = existing_axis("unbind", dim, input)
    return tuple(squeeze(part, axis) for part in Split(axis, (1,) * input.shape[axis])(input))


def _tensor_list(name: str, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple):
        got = f"got {type_name(tensors)}: write {name}([a, b])"
        raise TypeError(f"{name}: expected a list or tuple of tensors, {got}")
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name}: expected a list or tuple of tensors, got an item of type {type_name(x)}"
            )
    require(tensors, f"{name}: expected at least one tensor, got none")
    return tensors


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dim. Their other sizes must be equal.

    As in PyTorch, an empty tensor of shape (0,) may be joined to a tensor of any shape.

    >>> flow.cat([flow.zeros(2, 1), flow.ones(2, 2)], dim=1)
    tensor([[0., 1., 1.],
            [0., 1., 1.]])
    """
    parts = [x for x in _tensor_list("cat", tensors) if x.shape != (0,)] or tensors
    joined = Cat(wrap_axis("cat", dim, parts[0].ndim))(*parts)
    if len(parts) < len(tensors):  # the empty tensors still count in dtype promotion
        return joined.to(functools.reduce(dtypes.promote_types, (x.dtype for x in tensors)))
    return joined


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dim.

    >>> flow.stack([flow.tensor([1, 2]), flow.tensor([3, 4])])
    tensor([[1, 2],
            [3, 4]])
    """
    shapes = [tuple(x.shape) for x in _tensor_list("stack", tensors)]
    require(len(set(shapes)) == 1, f"stack: shapes must be equal, got {shapes}")
    axis = wrap_axis("stack", dim, len(shapes[0]) + 1)
    return Cat(axis)(*(unsqueeze(x, axis) for x in tensors))
