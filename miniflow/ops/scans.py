"""Running sums, products and extremes, and differences."""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import wrap_axis
from miniflow.core.methods import method
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import arange
from miniflow.ops.indexing import Ranked
from miniflow.ops.inplace import with_in_place
from miniflow.ops.reductions import summand
from miniflow.ops.views import existing_axis
from miniflow.primitives.scan import scan
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "diff", "logcumsumexp"]


class Scan(OpExpr):
    """The running sum, product, maximum or minimum of its one operand along `axis`.

    It has no gradient. The subclasses for the sum and the product add one.
    """

    kind: str  # "sum", "prod", "max" or "min"
    axis: int
    dtype: dtypes.dtype

    def infer(self, x: Meta) -> Meta:
        return x.new(dtype=self.dtype)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        scan(plan, self.kind, y, x, self.axis)


class Cumsum(Scan):
    """The running sum of its one operand along `axis`."""

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return _sums_from_the_end(dy, self.axis)


class Cumprod(Scan):
    """The running product of its one operand along `axis`."""

    saved_inputs = (0,)

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        """The usual rule divides by x, which works only before the first zero along the axis.

        That zero's gradient is computed with a 1 in its place, and later elements get zero.
        """
        (x,) = ctx.inputs
        is_zero, wide = x == 0, self.replace(dtype=dtypes.compute_type(self.dtype))
        is_first_zero = is_zero & (cumsum(is_zero, self.axis) == 1)
        elsewhere = _sums_from_the_end(dy * wide(x), self.axis) / (x + is_zero)
        at_first_zero = _sums_from_the_end(dy * wide(x + is_first_zero), self.axis)
        return at_first_zero.where(is_first_zero, elsewhere)


def _sums_from_the_end(x: Tensor, axis: int) -> Tensor:
    return cumsum(x.flip(axis), axis).flip(axis)


@with_in_place
@numpy_keywords
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The running sum along `dim`. Integers and bools add up in int64."""
    input, dtype = summand("cumsum", input, dtype)
    return Cumsum("sum", wrap_axis("cumsum", dim, input.ndim), dtype)(input)


@with_in_place
@numpy_keywords
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """The running product along `dim`."""
    input, dtype = summand("cumprod", input, dtype)
    return Cumprod("prod", wrap_axis("cumprod", dim, input.ndim), dtype)(input)


@method
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """log(cumsum(exp(input))) along `dim`, without overflow."""
    require(input.is_floating_point(), f"logcumsumexp: expected floats, got {input.dtype}")
    axis = wrap_axis("logcumsumexp", dim, input.ndim)
    x = input.to(dtypes.compute_type(input.dtype), copy=True)
    reach, length = 1, x.shape[axis] if x.ndim else 1
    while reach < length:  # each round doubles the number of terms that an element covers
        done, rest = x.split([reach, length - reach], axis)
        x, reach = cat([done, rest.logaddexp(x.narrow(axis, 0, length - reach))], axis), 2 * reach
    return x.to(input.dtype)


def _running_extreme(kind: str, x: Tensor, dim: int) -> Ranked:
    axis, values = wrap_axis(f"cum{kind}", dim, x.ndim), x.detach()
    is_record = (Scan(kind, axis, x.dtype)(values) == values) | values.isnan()
    shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
    positions = arange(x.shape[axis] if x.ndim else 1, device=x.device).view(shape)
    indices = Scan("max", axis, dtypes.int64)(positions * is_record)
    return Ranked(x.gather(axis, indices), indices)


@method
def cummax(input: Tensor, dim: int) -> Ranked:
    """The largest element so far along `dim`, and where it last occurred."""
    return _running_extreme("max", input, dim)


@method
def cummin(input: Tensor, dim: int) -> Ranked:
    """The smallest element so far along `dim`, and where it last occurred."""
    return _running_extreme("min", input, dim)


@method
@numpy_keywords
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences between neighbours along `dim`, x[i + 1] - x[i], taken n times."""
    require(n >= 0, f"diff: n must not be negative, got {n}")
    before = (slice(None),) * existing_axis("diff", dim, input)
    x = cat([part for part in (prepend, input, append) if part is not None], dim)
    for _ in range(n):
        later, earlier = x[*before, 1:], x[*before, :-1]
        x = later ^ earlier if x.dtype is dtypes.bool_ else later - earlier
    return x
