"""Softmax and log-softmax."""

from __future__ import annotations

from typing import ClassVar

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import wrap_axis
from miniflow.core.methods import method
from miniflow.core.modes import autocast_dtype, is_grad_enabled
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import numpy_keywords, require_tensor
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.formula.expr import Expr, apply, load
from miniflow.primitives.formula.rows import row_peak, row_sum

__all__ = ["log_softmax", "softmax"]


class Softmax(LoopOp):
    """exp(x) / sum(exp(x)) along `axis` of its one operand, x.

    The row's maximum is subtracted first, so that exp cannot overflow.
    """

    axis: int
    dtype: dtypes.dtype  # of the result: that of x, or a wider one

    is_log: ClassVar[bool] = False
    saved_outputs = (0,)

    def infer(self, x: Meta) -> Meta:
        require(
            self.dtype.is_floating_point,
            f"expected floats, got {self.dtype}: convert with .float()",
        )
        return x.new(dtype=self.dtype)

    def loops(self, x: Meta) -> list[Loop]:
        logits = load(0, x.dtype).cast(dtypes.compute_type(self.dtype))
        gap = logits - row_peak(logits)
        total = row_sum(power := apply("fast_exp", gap))
        y = gap - apply("log", total) if self.is_log else power * (1 / total)
        return [_loop(x, y.cast(self.dtype), self.axis)]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        expr = SoftmaxGrad(self.axis, self.is_log, ctx.gradient_dtype(0))
        # Under create_graph, use the plain functors, which autograd can differentiate again.
        return (expr.decompose if is_grad_enabled() else expr)(dy, *ctx.outputs)


class LogSoftmax(Softmax):
    """x - log(sum(exp(x))) along `axis` of its one operand, x."""

    is_log = True


class SoftmaxGrad(LoopOp):
    """The gradient of softmax, or of log_softmax if `is_log`. Operands: (dy, the result y)."""

    axis: int
    is_log: bool
    dtype: dtypes.dtype

    def infer(self, dy: Meta, y: Meta) -> Meta:
        return y.new(dtype=self.dtype)

    def loops(self, dy: Meta, y: Meta) -> list[Loop]:
        d, value = (
            load(i, x.dtype).cast(dtypes.compute_type(y.dtype)) for i, x in enumerate((dy, y))
        )
        if self.is_log:
            dx = d - apply("fast_exp", value) * row_sum(d)
        else:
            dx = value * (d - row_sum(d * value))
        return [_loop(y, dx.cast(self.dtype), self.axis)]

    def decompose(self, dy: Tensor, y: Tensor) -> Tensor:
        dy, y = (each.to(dtypes.compute_type(y.dtype)) for each in (dy, y))
        if self.is_log:
            return (dy - y.exp() * dy.sum(self.axis, keepdim=True)).to(self.dtype)
        return (y * (dy - (dy * y).sum(self.axis, keepdim=True))).to(self.dtype)


def _loop(x: Meta, formula: Expr, axis: int) -> Loop:
    return Loop(x.shape or (1,), [formula], (axis,))


def _along(op: type[Softmax], x: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    require_tensor(op.name, x)
    widens = x.is_cuda and x.dtype in dtypes.HALF_FLOATS and autocast_dtype(x.device)
    dtype = dtypes.checked_dtype(op.name, dtype, dtypes.float32 if widens else x.dtype)
    if not x.dtype.is_floating_point or dtypes.promote_types(x.dtype, dtype) is not dtype:
        x = x.to(dtype)
    return op(wrap_axis(op.name, dim, x.ndim), dtype)(x)


@method
@numpy_keywords
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`, after a cast to `dtype` if that is given.

    >>> flow.tensor([[0.0, 0.0], [0.0, 1.0]]).softmax(dim=1)
    tensor([[0.5000, 0.5000],
            [0.2689, 0.7311]])
    """
    return _along(Softmax, input, dim, dtype)


@method
@numpy_keywords
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """log(softmax(input, dim)), accurate even where the softmax rounds to zero."""
    return _along(LogSoftmax, input, dim, dtype)
