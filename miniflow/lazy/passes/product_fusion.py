"""Fuses a matrix product with the ops around it, so that intermediate results stay out of memory.

    before:  t = linear(x, w); y = gelu(t)
    after:   y = linear+gelu(x, w)

An op with formulas that reads a product's result becomes the product's *epilogue*. A product with
few rows, as in decoding, can also take on a write of those rows to a cache, and a *prologue*: the
op that computes its left operand, such as a norm. A *group* is a product with the ops attached to
it so far. The product's planner decides what its kernels can run, and this file decides what the
order of the program allows. fused_product.py defines the resulting op.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from miniflow.base import devices
from miniflow.core.call import CACHE_SIZE, Metas, buffers_for
from miniflow.lazy.ir import Instruction, Program, Ref, Value, meta_of
from miniflow.lazy.passes.fused_product import FusedProduct, Link, Member
from miniflow.lazy.passes.nest import loops_of
from miniflow.ops.indexing import PutInPlace
from miniflow.ops.matmul import Matmul
from miniflow.runtime.backend import backend_of
from miniflow.runtime.plan import Gpu, Plan

_FARTHEST = 32  # the most instructions between a product and an op that is attached to it

Group = list[Instruction]  # in the order of the program


def run(program: Program) -> None:
    attacher = _Attacher(program)
    groups = {
        each: [each]
        for each in program.instructions
        if isinstance(each.expr, Matmul) and each.expr.is_anchor and each.outputs[0].spans_value
    }
    # An op between two products should be an epilogue, so those are tried first. An epilogue is
    # computed once, but a prologue is computed again by every block of threads.
    for candidates in (attacher.readers, attacher.writes, attacher.left_maker):
        for product, group in groups.items():
            for candidate in candidates(product, group):
                attacher.attach(group, candidate)
    program.instructions = attacher.finish(list(filter(attacher.is_of_use, groups.values())))


class _Attacher:
    """Grows the groups. After packed_outputs.py, a value may have several producers (`makers`)."""

    def __init__(self, program: Program) -> None:
        self.instructions = program.instructions
        self.users, self.roots = program.users(), program.roots()
        self.overwritten = program.overwritten()
        self.index = {each: index for index, each in enumerate(program.instructions)}
        self.place = dict(self.index)  # where each will run; a group's members share one place
        self.taken: set[Instruction] = set()
        self.makers: defaultdict[Value, list[Instruction]] = defaultdict(list)
        for each in program.instructions:
            for value in each.defines():
                self.makers[value].append(each)

    def readers(self, product: Instruction, group: Group) -> Iterator[Instruction]:
        return filter(loops_of, self.users.get(product.outputs[0].value, ()))

    def writes(self, product: Instruction, group: Group) -> Iterator[Instruction]:
        for value in [value for each in group for value in each.defines()]:
            for user in self.users.get(value, ()):
                put = user.expr
                is_plain = isinstance(put, PutInPlace) and not (put.combine or put.last_wins)
                is_source = is_plain and getattr(user.operands[1], "value", None) is value
                if is_source and len(user.operands) == 3 and user.reads().count(value) == 1:
                    yield user

    def left_maker(self, product: Instruction, group: Group) -> Iterator[Instruction]:
        makers = self.makers.get(product.operands[0].value, [])
        return filter(loops_of, makers if len(makers) == 1 else ())

    def attach(self, group: Group, candidate: Instruction) -> None:
        joined = sorted([*group, candidate], key=self.index.__getitem__)
        if candidate in self.taken or not self._is_wired_simply(joined):
            return
        place = self._place_for(joined)
        if place is not None and _can_fuse(*self._described(joined)):
            group[:] = joined
            self.taken.update(joined)
            self.place.update(dict.fromkeys(joined, place))

    def is_of_use(self, group: Group) -> bool:
        """Whether to make a FusedProduct. On a GPU, our kernels may beat cuBLASLt on a bare one."""
        if len(group) > 1:
            return True
        return group[0].outputs[0].meta.device.type == "cuda" and _can_fuse(*self._described(group))

    def _is_wired_simply(self, group: Group) -> bool:
        """Whether values pass only from prologue to product to epilogue to cache write.

        The blocks of a kernel do not wait for one another, so no other path between members is
        safe.
        """
        (product,) = (each for each in group if isinstance(each.expr, Matmul))
        made = {value for each in group for value in each.defines()}
        before = {value for each in group[: group.index(product)] for value in each.defines()}
        reads = [value for each in group for value in each.reads()]
        for each in group:
            for position, x in enumerate(each.operands):
                if not isinstance(x, Ref):
                    continue
                if position in each.written and reads.count(x.value) > 1:
                    return False
                if each is product:
                    is_path = position == 0
                elif each.written:
                    is_path = position == 1 and x.value not in before
                else:
                    is_path = x.value is product.outputs[0].value
                if x.value in made and not (is_path and len(self.makers[x.value]) == 1):
                    return False
        return True

    def _place_for(self, group: Group) -> int | None:
        """The first member's place that is after the group's producers and before its readers."""
        places = sorted({self.place[each] for each in group})
        between = self.instructions[places[0] : places[-1]]
        if len(between) > _FARTHEST or any(each.looks_outside for each in between):
            return None
        makers = (x for each in group for value in each.reads() for x in self.makers.get(value, ()))
        users = (x for each in group for value in each.defines() for x in self.users.get(value, ()))
        ready = max((self.place[x] for x in makers if x not in group), default=-1)
        wanted = min((self.place[x] for x in users if x not in group), default=places[-1] + 1)
        return next((place for place in places if ready < place < wanted), None)

    def _described(self, group: Group) -> tuple[FusedProduct, Metas, devices.device, Gpu | None]:
        expr, operands, *_ = self._fused(group)
        device = next(y.meta.device for y in group[0].outputs if y)
        return expr, tuple(map(meta_of, operands)), device, backend_of(device).gpu

    def _fused(self, group: Group) -> tuple[FusedProduct, list[Any], list[Ref], dict[int, Value]]:
        """The group's FusedProduct, with its operands, its outputs and the values it writes."""
        made = [y for each in group for y in each.outputs if y]
        outputs = [y for y in made if self._is_needed(y.value, group)]
        inner = [y for y in made if y not in outputs]
        values = {y.value: y for y in made}

        def is_outer(x: Any) -> bool:
            return x is not None and not (isinstance(x, Ref) and x.value in values)

        count = sum(is_outer(x) for each in group for x in each.operands)
        operands: list[Any] = []
        written: dict[int, Value] = {}

        def link(x: Any, whole: Ref | None = None) -> Link | None:
            if is_outer(x):
                operands.append(x)
                return Link(len(operands) - 1, 0, meta_of(x))
            if x is None:
                return None
            whole = whole or values[x.value]
            position = count + (outputs + inner).index(whole)
            return Link(position, x.offset - whole.offset, x.meta, whole in inner)

        members = []
        for each in group:
            written |= {len(operands) + i: value for i, value in each.written.items()}
            results = tuple(link(y, y) for y in each.outputs)
            members.append(Member(each.expr, tuple(map(link, each.operands)), results))
        (right,) = (each.operands[1].value for each in group if isinstance(each.expr, Matmul))
        expr = FusedProduct(
            "+".join(each.expr.name for each in group),
            tuple(members),
            tuple(y.meta for y in outputs),
            tuple(y.meta for y in inner),
            tuple(written),
            right not in self.makers and right not in self.overwritten,
        )
        return expr, operands, outputs, written

    def _is_needed(self, value: Value, group: Group) -> bool:
        is_read = any(user not in group for user in self.users.get(value, ()))
        return is_read or value in self.roots or bool(value.home)

    def finish(self, groups: list[Group]) -> list[Instruction]:
        placed = {self.index[each]: each for each in self.instructions if each not in self.taken}
        for group in groups:
            expr, operands, outputs, written = self._fused(group)
            fused = Instruction(expr, operands, outputs, written, None, group[0].region)
            fused.in_backward = group[0].in_backward
            for value in fused.defines():
                value.producer = fused
            placed[self.place[group[0]]] = fused
        return [placed[place] for place in sorted(placed)]


@functools.lru_cache(CACHE_SIZE)
def _can_fuse(expr: FusedProduct, operands: Metas, device: devices.device, gpu: Gpu | None) -> bool:
    plan = Plan(device, gpu, len(operands), len(expr.outputs))
    return expr.can_fuse(plan, *buffers_for(operands + expr.outputs))
