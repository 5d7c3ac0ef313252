"""Has a norm's kernel take over the residual connection before it, and the cast after it."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.norms import BETA, BIAS, EPSILON, GAMMA, SKIP
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.arithmetic import ADD
from miniflow.ops.convert import Copy
from miniflow.ops.fused.bias_add import BiasAdd
from miniflow.ops.fused.norm import Norm, normalize
from miniflow.ops.matmul import Linear, Matmul
from miniflow.ops.random import Dropout

_BRANCH_ENDS = (Dropout, Linear, Matmul, BiasAdd)


def residual(rewriter: Rewriter, instruction: Instruction) -> bool:
    """norm(skip + dropout(x + bias)). Backward then also sums the bias's gradient on its way."""
    norm: Any = instruction.expr
    operands = rewriter.operands(instruction) if instruction.is_a(Norm) else []
    if not operands or operands[BIAS].ref or operands[SKIP].ref or norm.total_dtype:
        return False
    total = operands[0]
    addition = total.producer(ADD)
    # The sum will be ready no sooner than the norm.
    if not addition or rewriter.users[total.ref.value][0] is not instruction:
        return False
    terms = rewriter.operands(addition)
    if not all(term.ref and term.meta.shape == total.meta.shape for term in terms):
        return False
    branches = [pair for pair in either_order(terms) if pair[0].producer(*_BRANCH_ENDS)]
    x, skip = (branches or either_order(terms))[0]
    dropout = None
    if (dropped := x.made_by(Dropout)) and x.is_only_use:
        x, dropout = dropped[0], [use.operand for use in dropped[1:]]
    gamma, beta = operands[GAMMA], operands[BETA]
    allowed = (x.meta.dtype, dtypes.compute_type(total.meta.dtype))
    floats = x.meta.dtype.is_floating_point and skip.meta.dtype.is_floating_point
    if not floats or any(row.ref and row.meta.dtype not in allowed for row in (gamma, beta)):
        return False
    branch, bias = _without_bias(x, allowed) if norm.axes == 1 else (x.tensor(), None)
    y, new_total = normalize(
        branch,
        gamma.tensor(),
        beta.tensor(),
        axes=norm.axes,
        epsilon=operands[EPSILON].operand,
        centered=norm.centered,
        dtype=norm.dtype,
        bias=bias,
        skip=skip.tensor(),
        dropout=dropout,
    )
    assert new_total is not None
    return rewriter.replace(addition, new_total) and rewriter.replace(instruction, y)


def _without_bias(x: Use, allowed: tuple[dtypes.dtype, ...]) -> tuple[Any, Any]:
    """x as a tensor and a row to add to it, which may be None."""
    product = x.producer(Linear) if x.is_only_use else None
    if product and product.expr is Linear():
        a, b, bias, addend = x.made_by(Linear)
        if bias.ref and not addend.ref and bias.uncast().meta.dtype in allowed:
            return Linear()(a.tensor(), b.tensor(), None, None), bias.uncast().tensor()
    for rest, given in either_order(x.made_by(ADD, BiasAdd) if x.is_only_use else []):
        row = given.uncast()
        is_row = row.ref and row.meta.shape == x.meta.shape[-1:] and row.meta.dtype in allowed
        if is_row and rest.ref and rest.meta.new() is x.meta.new():
            return rest.tensor(), row.tensor()
    return x.tensor(), None


def narrow_result(rewriter: Rewriter, instruction: Instruction) -> bool:
    """A float32 norm that is only ever cast to 16 bits writes them itself."""
    norm: Any = instruction.expr
    if not instruction.is_a(Norm) or norm.dtype is not dtypes.float32:
        return False
    wide, total = instruction.outputs[:2]
    casts: list[Any] = rewriter.users.get(wide.value, [])
    targets = {cast.expr.dtype if isinstance(cast.expr, Copy) else None for cast in casts}
    if len(targets) != 1 or not targets <= set(dtypes.HALF_FLOATS):
        return False
    if not all(cast.operands[0].is_whole and _keeps_layout(cast) for cast in casts):
        return False
    rewriter.tracer.program.instructions.append(instruction)  # dead, unless later code reads it
    operands = [use.tensor() for use in rewriter.operands(instruction)]
    y, new_total, *_ = norm.replace(dtype=targets.pop())(*operands)
    rewriter.redirect(instruction, y)
    for cast in casts:
        cast.outputs[0].value.successor = rewriter.tracer.ref_of(y).value
    return not total or rewriter.replace(instruction, new_total, index=1)


def _keeps_layout(cast: Instruction) -> bool:
    return cast.operands[0].meta.same_layout(cast.outputs[0].meta)
