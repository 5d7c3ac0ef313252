"""Computes the weight and bias gradients of several small linear layers in one launch.

    before:  dw1 = dy1.T @ x1; db1 = sum(dy1); dw2 = dy2.T @ x2; db2 = sum(dy2)
    after:   dw1, db1, dw2, db2 = grouped_gradients(dy1, x1, dy2, x2)

Each of these ops is too small to fill a GPU, so its time is mostly the fixed cost of a launch.
"""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.base.strides import reshape_strides
from miniflow.core.op import OpExpr
from miniflow.lazy.ir import Instruction, Program, Ref, Value
from miniflow.lazy.passes.windows import window_on
from miniflow.ops.matmul import LinearWeightGrad
from miniflow.ops.reductions import Sum
from miniflow.primitives.gemm.grouped import Layer, grouped_gradients
from miniflow.runtime.params import constant
from miniflow.runtime.plan import Plan

DEVICES = ("cuda",)
_MOST_ROWS = 2048  # one block of threads loops over all the rows
_MOST_MULTIPLICATIONS = 1 << 29  # in one layer


class GroupedGradients(OpExpr):
    """Takes (dy, x) for each layer, and returns (dw, db) for each layer, where db may be None."""

    outputs: tuple[Meta | None, ...]
    is_made_up = True

    def infer(self, *metas: Meta) -> tuple[Meta | None, ...]:
        return self.outputs

    def plan(self, plan: Plan, *buffers: Any) -> None:
        given, made = buffers[: plan.operand_count], buffers[plan.operand_count :]
        grouped_gradients(plan, list(map(Layer, given[::2], given[1::2], made[::2], made[1::2])))

    def __repr__(self) -> str:
        return self.name


def run(program: Program) -> None:
    """Hold back small weight gradients and their bias gradients until one of them is needed."""
    users = program.users()
    kept: list[Instruction] = []
    # Each weight gradient that is held back, with its bias gradient once that has been reached.
    waiting: dict[Instruction, Instruction | None] = {}
    owners: dict[Instruction, Instruction] = {}  # the weight gradient of each bias gradient
    results: set[Value] = set()
    place = 0  # where in `kept` the last held-back instruction would have been

    def flush() -> None:
        if len(waiting) == 1:
            kept[place:place] = filter(None, waiting.popitem())
        elif waiting:
            kept.insert(place, _grouped(waiting))
        for gathered in (waiting, owners, results):
            gathered.clear()

    for instruction in program.instructions:
        is_fixed = instruction.looks_outside or instruction.written
        if is_fixed or not results.isdisjoint(instruction.reads()):
            flush()
        if instruction in owners:
            waiting[owners[instruction]] = instruction
        elif _is_small_gradient(instruction):
            dy = instruction.operands[0]
            is_unlike = any(each.operands[0].meta.dtype is not dy.meta.dtype for each in waiting)
            if is_unlike or len(waiting) == constant("kMaxLayers"):
                flush()
            waiting[instruction] = None
            sums = [each for each in users[dy.value] if _is_bias_gradient(each, dy)]
            owners.update(dict.fromkeys(sums[:1], instruction))
        else:
            kept.append(instruction)
            continue
        results.update(instruction.defines())
        place = len(kept)
    flush()
    program.instructions = kept


def _rows(x: Ref) -> Ref | None:
    """`x` as a matrix, or None unless its rows can be loaded in aligned chunks of 16 bytes."""
    shape = (math.prod(x.meta.shape[:-1]), x.meta.shape[-1])
    strides = reshape_strides(x.meta.shape, x.meta.strides, shape)
    is_aligned = strides and x.meta.aligned and strides[1] == 1 and not (strides[0] | shape[1]) % 8
    return window_on(x, shape, strides) if strides and is_aligned and x.meta.numel else None


def _is_small_gradient(instruction: Instruction) -> bool:
    if instruction.expr is not LinearWeightGrad(dtypes.float32) or any(instruction.operands[2:]):
        return False
    dy, x = map(_rows, instruction.operands[:2])
    if not (dy and x and dy.meta.dtype in dtypes.HALF_FLOATS and dy.meta.device.type in DEVICES):
        return False
    rows, inputs = x.meta.shape
    return rows <= _MOST_ROWS and dy.meta.numel * inputs <= _MOST_MULTIPLICATIONS


def _is_bias_gradient(instruction: Instruction, dy: Ref) -> bool:
    total = instruction.expr
    if type(total) is not Sum or total.dtype is not dtypes.float32:
        return False
    return dy.same_as(instruction.operands[0]) and total.axes == tuple(range(dy.meta.ndim - 1))


def _grouped(layers: dict[Instruction, Instruction | None]) -> Instruction:
    operands = [_rows(x) for product in layers for x in product.operands[:2]]
    outputs = [each and each.outputs[0] for pair in layers.items() for each in pair]
    expr = GroupedGradients(tuple(y.meta if y else None for y in outputs))
    return next(iter(layers)).like(expr, operands, outputs)
