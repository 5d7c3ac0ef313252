"""Writes into existing tensors, and what they mean for autograd.

`copy_` is the only write that has a gradient. When autograd must record another in-place op, the op
runs out of place and `copy_` stores its result.
"""

from __future__ import annotations

import functools
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import broadcast_shapes
from miniflow.core.call import prepare
from miniflow.core.methods import Functor, attach, method
from miniflow.core.modes import thread
from miniflow.core.node import Context, Node
from miniflow.core.op import OpExpr
from miniflow.core.tensor import UNTRACKED, Operand, Tensor
from miniflow.ops.arguments import broadcasts_to
from miniflow.ops.complex_views import view_as_complex, view_as_real
from miniflow.ops.creation import Empty
from miniflow.ops.dlpack import borrowed, is_foreign
from miniflow.ops.limits import check_fits
from miniflow.ops.pointwise import Pointwise
from miniflow.ops.views import Region, zeros_with_strides
from miniflow.primitives.elementwise import elementwise
from miniflow.primitives.formula.expr import Expr, load
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

CHANGED_LEAF = (
    "a leaf that requires grad can only change in place under no_grad(): update a parameter inside "
    "`with no_grad():`, or change a clone() of it"
)


class Assign(Pointwise):
    """Passes its one operand through unchanged. It is the formula that `copy_` gives to Update.

    Update converts the result to the target's dtype, whatever that is.
    """

    name = "copy"

    def formulas(self, source: Meta) -> tuple[Expr, ...]:
        return (load(0, source.dtype),)


class Update(OpExpr):
    """Runs the elementwise op `source` and writes the result into an existing tensor.

    Operands: (target, *the operands of `source`). In-place methods such as `add_` and `copy_` are
    this op.
    """

    name: str
    source: Pointwise
    writes = (0,)
    writes_in_step = True

    def infer(self, target: Meta, *operands: Meta) -> tuple[()]:
        if None in operands:
            raise TypeError("expected a tensor or a number, got None")
        _check_shape(target, broadcast_shapes(*(meta.shape for meta in operands)))
        (formula,) = self.source.formulas(*operands)
        if not isinstance(self.source, Assign):
            _check_dtype(target, formula.dtype)
        return ()

    def plan(self, plan: Plan, target: Buffer, *operands: Buffer) -> None:
        formulas = self.source.formulas(*(buffer.meta for buffer in operands))
        elementwise(plan, formulas, operands, [target])

    def __repr__(self) -> str:
        return self.name


def _check_shape(target: Meta, shape: tuple[int, ...]) -> None:
    if not broadcasts_to(shape, target.shape):
        written = f"the tensor that is written, of shape {tuple(target.shape)}"
        raise ArgumentError(f"a result of shape {tuple(shape)} does not fit in {written}")


def _check_dtype(target: Meta, dtype: dtypes.dtype) -> None:
    if dtype._kind > target.dtype._kind:
        raise ArgumentError(
            f"a {dtype} result does not fit in the {target.dtype} tensor that is written: "
            "use the form that is not in place, or convert the tensor first"
        )


class Overwrite(OpExpr):
    """The node that autograd records for a write. It never launches a kernel.

    Operands: (base, source). Its output stands for the base after the write.
    """

    region: Region | None  # the part of the base that is written, or None for all of it
    takes_complex = True

    def infer(self, base: Meta, source: None) -> Meta:
        return base

    def gradient(self, ctx: Context, dy: Tensor) -> tuple[Tensor | None, Tensor]:
        if self.region is None:
            return None, dy
        d_base = copy_(zeros_with_strides(ctx.metas[0]), dy)
        d_source = self.region(d_base).clone()
        zero_(self.region(d_base))
        return d_base, d_source


def is_recorded(*operands: Any) -> bool:
    """Whether autograd would record an op on these operands."""
    return thread.modes.grad_enabled and any(
        isinstance(x, Tensor) and (x.requires_grad or x._base_edge is UNTRACKED) for x in operands
    )


def apart_from(target: Tensor, x: Any) -> Any:
    """`x`, or a copy of it if writing `target` could change elements of `x` not yet read."""
    if _shares(x, target) and not (
        x._offset == target._offset and x._meta.same_layout(target._meta)
    ):
        return x.clone()
    return x


def write(target: Tensor, source: Pointwise, *operands: Any) -> Tensor:
    """Store source(*operands) in `target`. It takes one kernel unless autograd must record it."""
    if not (target.dtype._is_differentiable and is_recorded(target, *operands)):
        if not target.dtype._is_differentiable:
            operands = tuple(x.detach() if isinstance(x, Tensor) else x for x in operands)
        Update(f"{source.name}_", source)(target, *(apart_from(target, x) for x in operands))
        return target
    result = source(*operands)
    # If the gradient reads values that the write will destroy, compute again from copies. A complex
    # op records several nodes, which `_saves` cannot see, so it always uses copies.
    if _saves(result.grad_fn, target) or result.dtype.is_complex:
        result = source(*(x.clone() if _shares(x, target) else x for x in operands))
    return copy_(target, result)


def _shares(x: Any, target: Tensor) -> bool:
    return isinstance(x, Tensor) and x._storage is target._storage


def _saves(node: Node | None, target: Tensor) -> bool:
    saved = node and node.saved
    return any(isinstance(item, tuple) and item[0] is target._storage for item in saved or ())


@method
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Write the values of `src` into this tensor. `src` broadcasts, from any dtype or device."""
    if not isinstance(src, Tensor):
        if is_foreign(src):
            return copy_(self, borrowed(src), non_blocking)
        check_fits("copy_", src, self.dtype)
    elif src.device is not self.device:
        src = src.to(self.device, non_blocking=non_blocking)
    if not (self.dtype._is_differentiable and is_recorded(self, src)):
        return write(self, Assign(), src)
    base = self if self._base is None else self._base
    if self._base_edge is UNTRACKED:
        raise RuntimeError(
            "a view made under no_grad cannot be changed in place outside no_grad: "
            "make the view and change it in the same mode"
        )
    if base.requires_grad and base.is_leaf:
        raise RuntimeError(CHANGED_LEAF)
    if base.dtype is not self.dtype:
        return _copy_into_retyped(self, base, src)
    if tracer := thread.modes.tracer:
        tracer.before_autograd_changes(base)
        if isinstance(src, Tensor):
            tracer.cell_of(src)
    edges = [base._gradient_edge(), src._gradient_edge() if isinstance(src, Tensor) else None]
    write(self.detach(), Assign(), src.detach() if isinstance(src, Tensor) else src)
    region = None if self is base else Region.of(self, base)
    call, _ = prepare(Overwrite(region), (), base._meta, None)
    Node(call, edges).record([base, src], [base])
    return self


def _copy_into_retyped(view: Tensor, base: Tensor, src: Operand) -> Tensor:
    """A write that autograd records, to a complex view of a real base or the reverse."""
    if view.dtype.is_complex:
        copy_(view_as_real(view), view_as_real(copy_(Empty(view._meta.new())(), src)))
    else:
        require(base._meta.is_dense, f"cannot differentiate a write to the parts of {base._meta}")
        pairs = view_as_real(base).clone()
        copy_(Region.of(view, base)(pairs), src)
        copy_(base, view_as_complex(pairs))
    return view


@method
def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to `value`, a number or a 0-d tensor."""
    if isinstance(value, Tensor) and value.ndim:
        raise ArgumentError(f"fill_: expected a number or a 0-d tensor, got {value._meta}")
    return copy_(self, value)


@method
def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return copy_(self, 0)


def in_place_doc(name: str) -> str:
    """The docstring of the method `name_`."""
    return f"`{name}` in place: write the result into this tensor, and return this tensor."


def with_in_place(functor: Functor) -> Functor:
    """Attach a functor as a method, and also as `name_`, which puts the result in the tensor."""

    @functools.wraps(functor)
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorded = is_recorded(self, *args, *kwargs.values())
        result = functor(self.clone() if recorded else self, *args, **kwargs)
        try:
            _check_shape(self._meta, result.shape)
            _check_dtype(self._meta, result.dtype)
        except ArgumentError as error:
            raise ArgumentError(f"{functor.__name__}_: {error}") from None
        return copy_(self, result)

    in_place.__doc__ = in_place_doc(functor.__name__)
    attach(f"{functor.__name__}_", in_place)
    return method(functor)
