"""FusedProduct, the op that product_fusion.py makes of a matrix product and the ops around it.

The original ops are its *members*. A *prologue* is a member that computes the product's left
operand, and an *epilogue* is a member that reads the product's result. An *inner* value is one that
only members read, so it need not reach memory. If no kernel can run the members together, the plan
runs them one by one, with the inner values in its workspace.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.base.meta import Meta
from miniflow.base.strides import memory_order
from miniflow.core.op import OpExpr
from miniflow.ops.indexing import PutInPlace
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.ops.matmul import Matmul
from miniflow.primitives.formula.expr import load
from miniflow.primitives.formula.loop import BoundLoop
from miniflow.primitives.formula.rows import Choices, is_summed, scattered
from miniflow.primitives.gemm import gemm_with_formulas, hopper
from miniflow.primitives.gemm.product import Formulas, Product, is_window
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


class Link(NamedTuple):
    """Where a member finds an operand or an output: a window on a buffer of the fused op.

    `position` counts the fused op's operands, then its outputs, and then its inner values.
    """

    position: int
    offset: int
    meta: Meta
    is_inner: bool = False


class Member(NamedTuple):
    expr: OpExpr
    operands: tuple[Link | None, ...]
    outputs: tuple[Link | None, ...]


class _Bound(NamedTuple):
    expr: Any
    operands: list[Any]
    outputs: list[Any]

    @property
    def loop(self) -> Loop:
        return self.expr.loops(*(x and x.meta for x in self.operands))[0]


class FusedProduct(OpExpr):
    """Runs its members in order: an optional prologue, the product, epilogues, and cache writes."""

    name: str
    members: tuple[Member, ...]
    outputs: tuple[Meta, ...]
    inner: tuple[Meta, ...]  # the values that only members read
    writes: tuple[int, ...]
    has_constant_right: bool
    any_output_strides = is_made_up = True

    def may_overwrite(self, operand: int) -> bool:
        (expr, links, _), *others = self.members
        places = (i for i, link in enumerate(links) if link and link.position == operand)
        return not others and any(map(expr.may_overwrite, places))

    def infer(self, *metas: Meta) -> tuple[Meta, ...]:
        return self.outputs

    def plan(self, plan: Plan, *buffers: Any) -> None:
        """Plan the fused kernel. On Hopper, tuning may prefer cuBLASLt and a separate epilogue."""
        members, apart = self._bound(plan, buffers), plan.sibling()
        if not self._fuse(plan, members):
            _one_by_one(plan, members)
        elif plan.is_cuda and plan.steps[0].name.startswith(hopper.NAME):
            _one_by_one(apart, members)
            gains = len(members) > 1 and hopper.is_likely_quicker(plan.gpu, _product(members))
            plan.add_rival(apart, is_preferred=not gains)

    def can_fuse(self, plan: Plan, *buffers: Any) -> bool:
        return self._fuse(plan, self._bound(plan, buffers))

    def _bound(self, plan: Plan, buffers: Sequence[Any]) -> list[_Bound]:
        if output := self._reusable_output():
            inner = [buffers[output.position]]
        else:
            inner = [plan.scratch(meta.shape, meta.dtype, meta.strides) for meta in self.inner]
        bases = [*buffers, *inner]

        def found(link: Link | None) -> Buffer | None:
            if link is None:
                return None
            base = bases[link.position]
            return base._replace(offset=base.offset + link.offset, meta=link.meta)

        return [
            _Bound(expr, list(map(found, operands)), list(map(found, outputs)))
            for expr, operands, outputs in self.members
        ]

    def _reusable_output(self) -> Link | None:
        """The epilogue's first output, if its memory can first hold the product's result.

        When the two run separately, the epilogue then works in place, and needs no workspace.
        """
        if len(self.members) != 2 or len(self.inner) != 1 or self._anchor != 0 or self.writes:
            return None
        (_, _, (c,)), (epilogue, operands, (y, *_)) = self.members
        if not (c and y and c.is_inner and y.meta.is_dense and y.meta.aligned):
            return None
        in_step = all(
            epilogue.may_overwrite(i) and not x.offset and x.meta.same_layout(y.meta)
            for i, x in enumerate(operands)
            if x and x.is_inner
        )
        is_alike = y.meta.dtype is c.meta.dtype and y.meta.nbytes == c.meta.nbytes
        return y if in_step and is_alike else None

    @property
    def _anchor(self) -> int:
        """The index of the product among the members."""
        return 0 if isinstance(self.members[0].expr, Matmul) else 1

    def _fuse(self, plan: Plan, members: list[_Bound]) -> bool:
        """Plan all the members as one kernel. Returns False if no kernel can run them."""
        product = _product(members)
        _, (a, *_), (c,) = self.members[self._anchor]
        loops = [x.loop.bound(x.operands, x.outputs) for x in members if isinstance(x.expr, LoopOp)]
        prologue = loops.pop(0) if self._anchor else None
        puts = [each for each in members if isinstance(each.expr, PutInPlace)]
        if not (a and c and all(_add_write(loops, put, product.c) for put in puts)):
            return False

        def without_inner(loop: BoundLoop) -> BoundLoop:
            pairs = [
                (formula, y)
                for formula, y in zip(loop.formulas, loop.outputs)
                if y.slot != plan.workspace_slot or is_window(y, product.a)
            ]
            return loop._replace(formulas=[x for x, _ in pairs], outputs=[y for _, y in pairs])

        formulas = Formulas(
            prologue and without_inner(prologue),
            list(map(without_inner, loops)),
            stores_left=not a.is_inner,
            stores_result=not c.is_inner,
            has_constant_right=self.has_constant_right,
        )
        return gemm_with_formulas(plan, product, formulas)

    def __repr__(self) -> str:
        return self.name


def _product(members: list[_Bound]) -> Product:
    (anchor,) = (each for each in members if isinstance(each.expr, Matmul))
    return anchor.expr.product(*anchor.operands, *anchor.outputs)


def _one_by_one(plan: Plan, members: list[_Bound]) -> None:
    for each in members:
        if isinstance(each.expr, LoopOp):
            each.loop.run(plan, each.operands, each.outputs)
        else:
            each.expr.plan(plan, *each.operands, *each.outputs)


def _add_write(loops: list[BoundLoop], put: _Bound, c: Buffer) -> bool:
    """Add an indexed write, as to a KV cache, to the epilogue that computes the written values.

    If the values are a window on the product's result `c`, the write becomes a new epilogue.
    """
    target, values, index = put.operands
    table, (picker,), wraps, _ = put.expr.indexing.places(target, [index])
    places = Choices(picker.size, picker.step, wraps, picker.message)
    if values.meta.numel != table.meta.numel:
        return False
    values = values.expand(table.shape)
    if is_window(values, c):
        formula = scattered(load(0, values.dtype), load(1, index.dtype), places)
        loops.append(BoundLoop(values.shape, [formula], [values, picker.buffer], [table]))
        return True
    for number, loop in enumerate(loops):
        for formula, y in zip(loop.formulas, loop.outputs):
            if y[:2] == values[:2] and y.dtype is values.dtype and not is_summed(formula):
                place, row = (_seen_as(x, values, y) for x in (table, picker.buffer))
                if place and row and y.shape == loop.shape:
                    write = scattered(formula, load(len(loop.inputs), index.dtype), places)
                    loops[number] = loop._replace(
                        formulas=[*loop.formulas, write],
                        inputs=[*loop.inputs, row],
                        outputs=[*loop.outputs, place],
                    )
                    return True
    return False


def _seen_as(x: Buffer, like: Buffer, view: Buffer) -> Buffer | None:
    """Given that `x` lines up with `like`, line it up with `view`, which shows the same memory."""
    if not (like.meta.is_dense and view.meta.is_dense and like.meta.numel == view.meta.numel):
        return None
    order = memory_order(view.shape, view.strides)
    in_order = x.permute(memory_order(like.shape, like.strides))
    reshaped = in_order.reshape(tuple(view.shape[axis] for axis in order))
    return reshaped and reshaped.permute([order.index(axis) for axis in range(len(order))])
