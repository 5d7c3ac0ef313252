"""Replaces hand-written attention by the fused attention op, which never stores the scores.

    before:  softmax(scale * q @ k.T + mask) @ v
    after:   attention(q, k, v, bias=mask, scale=scale)

The mask may be added, or filled in with -inf or a very negative number. Before the mask, the scores
may be capped, as in cap * tanh(scores / cap). Dropout between the two products prevents the match,
because the fused op would drop different elements.
"""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.activations import TANH
from miniflow.ops.arithmetic import ADD, DIV, MASKED_FILL, MUL, WHERE, where
from miniflow.ops.fused.attention import attention
from miniflow.ops.matmul import Matmul
from miniflow.ops.softmax import Softmax
from miniflow.primitives.attention.problem import widest_head

_NEARLY_MINUS_INFINITY = -1e4
_LINKS = (Matmul, MUL, DIV, ADD, MASKED_FILL, WHERE, TANH)


def plain_attention(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Start at the second product, and walk back through the softmax to the first product."""
    if instruction.expr is not Matmul() or instruction.operands[2:] != [None, None]:
        return False
    weights, v, *_ = rewriter.operands(instruction)
    softmax: Any = weights.uncast().producer(Softmax)
    if not softmax or softmax.expr.axis != weights.meta.ndim - 1:
        return False

    scores, scale = rewriter.operands(softmax)[0].uncast(), 1.0
    added: list[tuple[Use, float]] = []
    hidden: list[tuple[Use, bool]] = []  # (mask, whether True in it hides a key)
    fills: list[float] = []
    cap = None
    while (link := scores.producer(*_LINKS)) and not link.is_a(Matmul):
        operands = rewriter.operands(link)
        numbers = [x.constant() for x in operands]
        if link.is_a(MUL) and numbers[0] is not None:
            operands, numbers = operands[::-1], numbers[::-1]
        if link.is_a(MUL, DIV) and (numbers[1] or 0) > 0:
            scale *= numbers[1] if link.is_a(MUL) else 1 / numbers[1]
            scores = operands[0]
        elif cap is not None:  # between product and tanh, the fused op can only scale
            return False
        elif link.is_a(TANH):
            scores, cap = operands[0], scale
        elif link.is_a(MASKED_FILL) and numbers[2] is not None:
            scores, hidden = operands[0], [*hidden, (operands[1], True)]
            fills.append(numbers[2] * scale)
        elif link.is_a(WHERE) and numbers[1:] != [None, None]:
            fills_true = numbers[1] is not None
            scores, hidden = operands[1 + fills_true], [*hidden, (operands[0], fills_true)]
            fills.append(numbers[2 - fills_true] * scale)
        elif link.is_a(ADD) and not added and (found := _scores_and_bias(operands)):
            scores, added = found[0], [(found[1], scale)]
        else:
            return False
        scores = scores.uncast()
    if not link or link.expr is not Matmul() or link.operands[2:] != [None, None]:
        return False

    is_finite = any(fill != -math.inf for fill in fills)
    if is_finite and (added or len(fills) > 1 or not fills[0] <= _NEARLY_MINUS_INFINITY):
        return False

    q, k, *_ = rewriter.operands(link)
    alike = {(x.meta.shape[:-2], x.meta.dtype) for x in (q, k, v, weights)}
    fits = all(0 < x.meta.shape[-1] <= widest_head(q.meta) for x in (q, v))
    if len(alike) > 1 or not fits or q.meta.ndim > 4 or scores.meta.shape != weights.meta.shape:
        return False
    queries, bias = q.tensor(), _bias(added, hidden, q.meta.dtype)
    if bias is not None:
        bias = _four_axes(bias).expand(-1, -1, -1, k.meta.shape[-1])
        # With a finite fill, a fully masked row weighs all keys equally. The fused op does the same
        # if that row's query is zero and its keys are all visible.
        if is_finite:
            blind = ~bias.any(-1, keepdim=True)
            queries, bias = _four_axes(queries).masked_fill(blind, 0), bias | blind
    heads = (_four_axes(x).transpose(1, 2) for x in (queries, k.tensor().mT, v.tensor()))
    out = attention(*heads, bias=bias, scale=scale, softcap=cap, output_order=(0, 2, 1, 3))
    return rewriter.replace(instruction, out.transpose(1, 2))


def _scores_and_bias(terms: list[Use]) -> tuple[Use, Use] | None:
    for scores, bias in either_order(terms):
        if bias.ref and scores.ref and _leads_to_matmul(scores):
            return scores, bias
    return None


def _leads_to_matmul(use: Use, depth: int = 6) -> bool:
    use = use.uncast()
    inner = use.made_by(*_LINKS) if depth else []
    return bool(use.producer(Matmul)) or any(_leads_to_matmul(x, depth - 1) for x in inner)


def _bias(
    added: list[tuple[Use, float]], hidden: list[tuple[Use, bool]], dtype: dtypes.dtype
) -> Tensor | None:
    """One mask for the fused op: additive if a mask was added, or else True for a visible key."""
    seen = [~mask.tensor() if hides else mask.tensor() for mask, hides in hidden]
    if not added:
        return math.prod(seen[1:], start=seen[0]) if seen else None
    ((use, scale),) = added
    bias = use.tensor().to(dtypes.compute_type(dtype))
    bias = bias if scale == 1 else bias * scale
    for mask in seen:
        bias = where(mask, bias, -math.inf)
    return bias


def _four_axes(x: Tensor) -> Tensor:
    return x.view(*[1] * (4 - x.ndim), *x.shape)
