"""Take and Put: the two ops behind indexing by tensors, `gather`, `scatter` and the like."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, broadcast_shapes
from miniflow.core.modes import are_deterministic_algorithms_enabled
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.arguments import broadcasts_to
from miniflow.ops.creation import filled
from miniflow.ops.inplace import copy_, is_recorded
from miniflow.primitives import indexing as planner
from miniflow.primitives.elementwise import copy
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.params import constant
from miniflow.runtime.plan import Plan

# The dtype in which sums accumulate, since very many values may be added to one element.
_WIDEST = {
    dtypes.float32: dtypes.float64,
    dtypes.float64: dtypes.float64,
    dtypes.int64: dtypes.int64,
}


class Indexing(NamedTuple):
    """Describes which elements of x some index tensors pick. There is one index for each of `axes`.

    The picked values have the other axes of x, with the indices' broadcast shape inserted at
    `position`. If `position` is None there is one index, and the values have its shape, as in
    `gather`.
    """

    name: str  # of the function that the user called
    axes: Shape
    position: int | None
    wraps: bool = False  # negative indices count from the end
    distinct: bool = False  # no element is picked twice

    @property
    def is_gather(self) -> bool:
        return self.position is None and not self.wraps

    def shape(self, x: Meta, indices: Sequence[Meta]) -> Shape:
        """Check the indices, and return the shape of the values that they pick."""
        most = constant("kMaxIndices")
        require(len(indices) <= most, f"expected at most {most} index tensors, got {len(indices)}")
        for index in indices:
            is_valid = index and not index.is_number and index.dtype in (dtypes.int64, dtypes.int32)
            if not is_valid:
                hint = ": convert it with .long()" * bool(index and not index.is_number)
                raise ArgumentError(f"an index must be an int64 or int32 tensor, got {index}{hint}")
        if self.position is not None:
            try:
                common = broadcast_shapes(*(index.shape for index in indices))
            except ArgumentError as error:
                raise planner.IndexRangeError(f"the indices' {error}") from None
            return self._around(x.shape, common)
        (index,), (axis,) = indices, self.axes
        sizes = enumerate(zip(index.shape, x.shape))
        got = f"got index {tuple(index.shape)} and input {tuple(x.shape)}"
        same_dims = max(index.ndim, 1) == max(x.ndim, 1)
        require(same_dims, f"the index must have as many dims as the input, {got}")
        fits = all(i == axis or n <= room for i, (n, room) in sizes)
        require(fits, f"the index must fit in the input except in dim {axis}, {got}")
        return index.shape

    def _around(self, of_x: Shape, inserted: Shape) -> Shape:
        kept = [item for axis, item in enumerate(of_x) if axis not in self.axes]
        return (*kept[: self.position], *inserted, *kept[self.position :])

    def places(self, x: Buffer, indices: Sequence[Buffer]) -> planner.Places:
        shape = self.shape(x.meta, [index.meta for index in indices])
        if self.position is None:
            strides = tuple(0 if i in self.axes else x.strides[i] for i in range(len(shape)))
            trailing = 0
        else:
            strides = self._around(x.strides, (0,) * max(index.meta.ndim for index in indices))
            trailing = x.meta.ndim - len(self.axes) - self.position
        described = []
        sizes, steps = x.shape or (1,), x.strides or (0,)  # a 0-d tensor has a dim 0 to pick along
        for axis, index in zip(self.axes, indices):
            padded = index.view(index.shape + (1,) * trailing, index.strides + (0,) * trailing)
            size = sizes[axis]
            message = f"{self.name}: index {{value}} is out of range for dim {axis} of size {size}"
            described.append(planner.Index(padded.expand(shape), size, steps[axis], message))
        return planner.Places(x.view(shape, strides), described, self.wraps)


class Take(OpExpr):
    """Reads the elements of x that index tensors pick, as `x[indices]` and `gather` do.

    Operands: (x, *indices). `indexing` says which axes the indices apply to.
    """

    name: str
    indexing: Indexing

    def infer(self, x: Meta, *indices: Meta) -> Meta:
        return x.new(self.indexing.shape(x, indices))

    def plan(self, plan: Plan, x: Buffer, *buffers: Buffer) -> None:
        *indices, y = buffers
        planner.take(plan, y, self.indexing.places(x, indices))

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(1, len(metas))), ()

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        dx = filled(ctx.metas[0].dense(), 0)
        return put_(
            dx, self.indexing, ctx.inputs[1:], dy, None if self.indexing.distinct else "sum"
        )


class Put(OpExpr):
    """A copy of x, with values written to the places that index tensors pick, as `scatter` does.

    Operands: (x, values, *indices). If `combine` is set, each value is combined with the element
    that is there, and does not replace it.
    """

    name: str
    indexing: Indexing
    combine: str | None  # "sum", "prod", "max" or "min"
    last_wins: bool  # if several values go to one place, the last one stays, even on a GPU

    def infer(self, x: Meta, values: Meta, *indices: Meta) -> Any:
        if values is None:
            raise TypeError("expected a tensor or a number, got None")
        shape = self.indexing.shape(x, indices)
        wanted = f"{tuple(shape)}, the shape that the indices pick"
        fits = broadcasts_to(values.shape, shape)
        require(fits, f"the values must broadcast to {wanted}, got {tuple(values.shape)}")
        matches = values.dtype is x.dtype or not values.ndim
        require(matches, f"the values must have the target's dtype {x.dtype}, got {values.dtype}")
        return x.dense()

    def plan(self, plan: Plan, x: Buffer, values: Buffer, *buffers: Buffer) -> None:
        *indices, y = buffers
        copy(plan, y, x)
        self.write(plan, y, values, indices)

    def write(self, plan: Plan, y: Buffer, values: Buffer, indices: Sequence[Buffer]) -> None:
        places = self.indexing.places(y, indices)
        if values.meta.is_number or values.dtype is not y.dtype:
            number, values = values, plan.scratch((), y.dtype)
            copy(plan, values, number)
        values = values.expand(places.table.shape)
        may_race = plan.is_cuda and any(values.strides[axis] for axis in places.meeting_axes)
        if self.combine == "sum" and not plan.is_cuda and _is_worth_widening(y, places):
            totals = plan.scratch(y.shape, _WIDEST[y.dtype], y.meta.dense().strides)
            copy(plan, totals, y)
            planner.add(plan, self.indexing.places(totals, indices), values)
            copy(plan, y, totals)
        elif self.combine or (self.last_wins and may_race):
            planner.combine(plan, self.combine or "last", places, values)
        else:
            planner.put(plan, places, values)

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(2 if self.combine in (None, "sum") else 0, len(metas))), ()

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, values, *indices = ctx.inputs
        indexing = self.indexing
        if self.combine in (None, "sum"):
            dx = put(dy, indexing, indices, 0) if ctx.needs[0] and not self.combine else dy
            return dx, take(dy, indexing, indices) if ctx.needs[1] else None
        if self.combine == "prod":
            return _product_gradients(x, indexing, indices, values, dy)
        y = self(x, values, *indices)  # ties share the gradient evenly
        x_wins, values_win = x == y, (take(y, indexing, indices) == values).to(dy.dtype)
        share = dy / put(x_wins.to(dy.dtype), indexing, indices, values_win, "sum")
        return share * x_wins, take(share, indexing, indices) * values_win


def _is_worth_widening(y: Buffer, places: planner.Places) -> bool:
    """Whether copying all of y to a wide dtype and back costs less than sorting the indices."""
    shape = places.table.shape
    by_rows = shape and not any(strides[-1] for strides in places.strides[1:])
    sorted_picks = places.table.meta.numel // (max(shape[-1], 1) if by_rows else 1)
    return y.dtype in _WIDEST and y.meta.numel <= 16 * sorted_picks


def _product_gradients(
    x: Tensor, indexing: Indexing, indices: Sequence[Tensor], values: Any, dy: Tensor
) -> tuple[Tensor, Tensor | None]:
    dx = put(dy, indexing, indices, values, "prod")
    if not isinstance(values, Tensor):
        return dx, None
    # The product of the other factors, without dividing by zero.
    is_zero = (values == 0).to(dy.dtype)
    zeros = take(
        put(filled(x._meta.new(), 0), indexing, indices, is_zero, "sum"), indexing, indices
    )
    product = take(put(x * dy, indexing, indices, values + is_zero, "prod"), indexing, indices)
    return dx, (product / (values + is_zero)).masked_fill(zeros > is_zero, 0)


class PutInPlace(Put):
    """Like `put`, but writes into x itself, as `x[indices] = values` does.

    Operands: (x, values, *indices).
    """

    writes = (0,)

    def infer(self, x: Meta, values: Meta, *indices: Meta) -> tuple[()]:
        super().infer(x, values, *indices)
        return ()

    def plan(self, plan: Plan, x: Buffer, values: Buffer, *indices: Buffer) -> None:
        self.write(plan, x, values, indices)


def take(x: Tensor, indexing: Indexing, indices: Sequence[Tensor]) -> Tensor:
    return Take(indexing.name, indexing)(x, *indices)


def _put_attrs(indexing: Indexing, combine: str | None) -> tuple[str, Indexing, str | None, bool]:
    last_wins = are_deterministic_algorithms_enabled() and not (combine or indexing.distinct)
    return indexing.name, indexing, combine, last_wins


def put(
    x: Tensor,
    indexing: Indexing,
    indices: Sequence[Tensor],
    values: Operand,
    combine: str | None = None,
) -> Tensor:
    return Put(*_put_attrs(indexing, combine))(x, values, *indices)


def put_(
    x: Tensor,
    indexing: Indexing,
    indices: Sequence[Tensor],
    values: Operand,
    combine: str | None = None,
) -> Tensor:
    """`put` in place: write into x itself."""
    operands = [
        each.clone() if isinstance(each, Tensor) and each._storage is x._storage else each
        for each in (values, *indices)
    ]
    if x.dtype._is_differentiable and is_recorded(x, values):
        before = x if combine in (None, "sum") else x.clone()  # the gradient will read it
        return copy_(x, Put(*_put_attrs(indexing, combine))(before, *operands))
    PutInPlace(*_put_attrs(indexing, combine))(x, *operands)
    return x


class Ranked(NamedTuple):
    """The result of `max`, `sort`, `topk` and the like: values, and their positions along a dim."""

    values: Tensor
    indices: Tensor


def ranked(name: str, x: Tensor, axis: int, indices: Tensor, keepdim: bool = True) -> Ranked:
    """Gather the values at `indices` along an axis. The gather makes them differentiable."""
    values = take(x, Indexing(name, (axis,), None, distinct=True), [indices])
    return (
        Ranked(values, indices) if keepdim else Ranked(values.squeeze(axis), indices.squeeze(axis))
    )
