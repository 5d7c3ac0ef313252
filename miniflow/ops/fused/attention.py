"""softmax(scale * q @ k.T + bias) @ v as one trainable op, in memory linear in the length.

The op sees [batch, row, head, column] views with any strides, so no layout costs a copy.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, dense_strides
from miniflow.core.live import as_float
from miniflow.core.modes import are_deterministic_algorithms_enabled
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange
from miniflow.ops.fused.elements import widened
from miniflow.ops.generator import draw_key
from miniflow.primitives.attention import cpu, cuda
from miniflow.primitives.attention.problem import (
    MASK_TYPES,
    MAX_HEAD_SIZE,
    Gradients,
    Problem,
    dropout_factors,
)
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

_OPERANDS = 11  # the fields of Problem that come before `out`


class _AttentionOp(OpExpr):
    """Operands: q, k, v, bias, query_starts, key_starts, key_lengths, scale, diagonal_offset,
    dropout_key and dropout_p."""

    mask_type: str
    max_lengths: tuple[int, int] | None  # of queries and keys, where sequences lie end to end

    def sizes(self, q: Any, k: Any, query_starts: Any) -> tuple[int, int, int]:
        """The number of sequences, and the most queries and keys in one."""
        if self.max_lengths is None:
            return q.shape[0], q.shape[1], k.shape[1]
        return query_starts.shape[0] - 1, *self.max_lengths

    def problem(self, plan: Plan, *buffers: Any) -> Problem | None:
        """From the operands, out and lse. None if there is nothing to attend with or to."""
        listed: list[Any] = list(buffers)
        listed[4:7] = [x and contiguous(plan, x) for x in buffers[4:7]]
        q, k, v, _, query_starts = buffers[:5]
        if 0 in (*q.shape[:3], *v.shape):
            return None
        batch, queries, keys = self.sizes(q, k, query_starts)
        listed += [self.mask_type, batch, queries, keys]
        return Problem(*listed)


class Attention(_AttentionOp):
    """Gives the result, and each query's log-sum-exp, from which backward redoes the softmax."""

    output_order: Shape = (0, 1, 2, 3)  # of the result's axes in memory, outermost first
    policy = Policy.HALF
    differentiable_outputs = 1
    saved_inputs = tuple(range(_OPERANDS))
    saved_outputs = (0, 1)

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        wanted = super().operand_dtypes(autocast, *metas)
        if metas[3] and metas[3].dtype is dtypes.float32:
            wanted[3] = None  # the kernels add the bias in float32 anyway
        return wanted

    def infer(self, q: Meta, k: Meta, v: Meta, bias: Meta | None, *rest: Any) -> tuple[Meta, Meta]:
        require(self.mask_type in MASK_TYPES, f"expected one of {MASK_TYPES}, got {self.mask_type}")
        _check_operands(q, k, v)
        query_starts, key_starts, key_lengths = rest[:3]
        if self.max_lengths is not None:
            _check_starts(q, query_starts, key_starts)
        batch, queries, keys = self.sizes(q, k, query_starts)
        if key_lengths is not None:
            fits = key_lengths.dtype is dtypes.int32 and key_lengths.shape == (batch,)
            require(fits, f"the key lengths must be int32[{batch}], got {key_lengths}")
        if bias is not None:
            _check_bias(bias, q.dtype, (batch, q.shape[2], queries, keys))
        parts = 1 if bias is None else 2  # see AttentionParams
        lse = q.new((q.shape[0], q.shape[2], q.shape[1], parts), dtypes.compute_type(q.dtype))
        shape = (*q.shape[:3], v.shape[3])
        return Meta(shape, q.dtype, q.device, dense_strides(shape, self.output_order)), lse

    def plan(self, plan: Plan, *buffers: Any) -> None:
        problem, (out, lse) = self.problem(plan, *buffers), buffers[_OPERANDS:]
        if problem is None or problem.query_starts:  # some rows may belong to no sequence
            fill(plan, out, 0)
            fill(plan, lse, -math.inf)
        if problem is not None:
            (cuda if plan.is_cuda else cpu).forward(plan, problem)

    def gradient(self, ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        ordered = are_deterministic_algorithms_enabled()
        backward = AttentionGrad(self.mask_type, self.max_lengths, ctx.needs[3], ordered)
        return backward(*ctx.inputs, *ctx.outputs, dout)

    def decompose(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        query_starts, key_starts, key_lengths, scale, offset, dropout_key, dropout_p = rest
        dtype, rows = q.dtype, q.shape[1]
        _, queries, keys = self.sizes(q, k, query_starts)
        query_count: Any = queries
        key_count: Any = keys
        if self.max_lengths is not None:
            q, query_count = _padded(q, query_starts, queries)
            (k, key_count), (v, _) = _padded(k, key_starts, keys), _padded(v, key_starts, keys)
        if key_lengths is not None:
            key_count = key_lengths.view(-1, 1, 1, 1)
        i, j = arange(queries, device=q.device).view(-1, 1), arange(keys, device=q.device)
        visible = j < key_count
        if self.mask_type != "none":
            corner = key_count - query_count if self.mask_type == "causal_from_bottom_right" else 0
            visible = visible & (j - i - corner <= offset)
        if bias is not None:
            visible = visible & (bias if bias.dtype is dtypes.bool_ else bias != -math.inf)
        q, k, v = (_by_head(x, q.shape[2]) for x in (q, k, v))
        seen = (visible & (i < query_count)).any(-2, keepdim=True).mT
        k, v = (where(seen, x, 0) for x in (k, v))  # padding, or a cache, may hold NaN

        scores = q @ k.mT * scale
        if bias is not None and bias.dtype is not dtypes.bool_:
            scores = scores + bias
        weights = _softmax_or_zeros(where(visible, scores, -math.inf))
        if dropout_key is not None:
            weights = weights * DropoutFactors(weights._meta.new())(dropout_key, dropout_p)
        out = (weights @ v).transpose(1, 2).to(dtype)
        return out if self.max_lengths is None else _packed(out, query_starts, rows)


class AttentionGrad(_AttentionOp):
    """On Attention's operands, its two outputs and dout. Gives dq, dk, dv and perhaps dbias."""

    with_bias: bool
    deterministic: bool
    any_output_strides = True

    def infer(self, q: Meta, k: Meta, v: Meta, bias: Any, *rest: Any) -> tuple[Meta | None, ...]:
        dbias = bias.new(dtype=dtypes.compute_type(q.dtype)) if self.with_bias else None
        return _gradient_layout(q), _gradient_layout(k), _gradient_layout(v), dbias

    def plan(self, plan: Plan, *buffers: Any) -> None:
        problem, gradients = self.problem(plan, *buffers[:-5]), Gradients(*buffers[-5:])
        _, dq, dk, dv, dbias = gradients
        unwritten: tuple[Buffer | None, ...] = (dbias,)
        if problem is None or problem.query_starts:
            unwritten += (dq, dk, dv)
        elif problem.key_lengths:
            unwritten += (dk, dv)
        for buffer in filter(None, unwritten):
            fill(plan, buffer, 0)
        if dbias and dbias.shape[3] == 1:  # a softmax ignores what is added to a whole row
            gradients = gradients._replace(dbias=None)
        if problem is not None and plan.is_cuda:
            cuda.backward(plan, problem, gradients, self.deterministic)
        elif problem is not None:
            cpu.backward(plan, problem, gradients)


class DropoutFactors(OpExpr):
    """On (key, p): what Attention's dropout multiplies each probability by."""

    meta: Meta

    def infer(self, key: Meta, p: Meta) -> Meta:
        return self.meta

    def plan(self, plan: Plan, key: Buffer, p: Buffer, factors: Buffer) -> None:
        dropout_factors(plan, factors, key, p)


def _check_operands(q: Meta, k: Meta, v: Meta) -> None:
    got = f"got query {q}, key {k} and value {v}"
    require(q.ndim == k.ndim == v.ndim == 4, f"expected [batch, row, head, column] tensors, {got}")
    same_floats = q.dtype is k.dtype is v.dtype and q.dtype.is_floating_point
    require(same_floats, f"expected one floating dtype, {got}")
    require(q.shape[0] == k.shape[0] == v.shape[0], f"the batch sizes must be equal, {got}")
    require(q.shape[3] == k.shape[3], f"query and key must have one head size, {got}")
    require(k.shape[1:3] == v.shape[1:3], f"key and value must agree in length and heads, {got}")
    divides = q.shape[2] % k.shape[2] == 0 if k.shape[2] else q.shape[2] == 0
    require(divides, f"the number of key heads must divide that of query heads, {got}")
    largest = max(q.shape[3], v.shape[3])
    require(largest <= MAX_HEAD_SIZE, f"head sizes must be at most {MAX_HEAD_SIZE}, {got}")
    require(max(q.shape[1], k.shape[1]) < 2**29, f"lengths must be less than 2**29, {got}")


def _check_starts(q: Meta, query_starts: Meta, key_starts: Meta) -> None:
    require(q.shape[0] == 1, f"with sequence starts the batch axis must have size 1, got {q}")
    for starts in (query_starts, key_starts):
        fits = starts.dtype is dtypes.int32 and starts.ndim == 1 and starts.numel > 1
        require(fits, f"sequence starts must be int32[batch + 1] with batch >= 1, got {starts}")
    got = f"got {query_starts} and {key_starts}"
    require(query_starts.shape == key_starts.shape, f"expected as many starts of each kind, {got}")


def _check_bias(bias: Meta, dtype: dtypes.dtype, shape: tuple[int, ...]) -> None:
    allowed = bias.dtype in (dtypes.bool_, dtypes.float32, dtype)
    require(allowed, f"the bias must be bool, float32 or the query's {dtype}, got {bias.dtype}")
    fits = bias.ndim == 4 and all(size in (1, full) for size, full in zip(bias.shape, shape))
    require(fits, f"the bias must broadcast to {shape}, got {tuple(bias.shape)}")


def _gradient_layout(x: Meta) -> Meta:
    """The operand's order in memory, provided that it keeps each head's columns together."""
    dense = x.dense()
    return dense if dense.strides[3] == 1 else x.new()


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, head, row, column] in the compute type, with each key head repeated for its group."""
    batch, rows, own_heads, columns = x.shape
    x = widened(x).transpose(1, 2).unsqueeze(2)
    return x.expand(-1, -1, heads // max(own_heads, 1), -1, -1).reshape(batch, heads, rows, columns)


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    if not scores.shape[-1]:
        return scores
    top = scores.detach().amax(-1, keepdim=True)
    weights = (scores - where(top == -math.inf, 0, top)).exp()
    total = weights.sum(-1, keepdim=True)
    return weights / where(total == 0, 1, total)


def _padded(x: Tensor, starts: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Sequences that lie end to end as a batch of `most` rows each, and their lengths."""
    starts = starts.long()
    lengths = (starts[1:] - starts[:-1]).view(-1, 1, 1, 1)
    rows = starts[:-1, None] + arange(most, device=x.device)
    if not x.shape[1]:
        return x.sum(1, keepdim=True).expand(*rows.shape, -1, -1), lengths
    return x[0][where(rows < starts[1:, None], rows, 0)], lengths


def _packed(x: Tensor, starts: Tensor, count: int) -> Tensor:
    """The inverse of `_padded`. Rows that belong to no sequence are zero."""
    starts, rows = starts.long(), arange(count, device=x.device)
    inside = (rows >= starts[0]) & (rows < starts[-1])
    sequence = where(inside, (rows[:, None] >= starts[1:]).sum(1), 0)
    picked = x[sequence, where(inside, rows - starts[sequence], 0)]
    return where(inside.view(-1, 1, 1), picked, 0).unsqueeze(0)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    mask_type: str = "none",
    diagonal_offset: int = 0,
    dropout_p: float = 0.0,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    output_order: Shape = (0, 1, 2, 3),
) -> Tensor:
    """Attention on [batch, row, head, column] tensors. The result is dense, in `output_order`.

    `bias` broadcasts to [batch, head, query, key], and is added, or if boolean says what to attend
    to. With starts, the batch axis has size 1 and the sequences lie end to end along the rows.
    `key_lengths` keeps the first keys of each sequence, and the bottom-right mask aligns to it.
    """
    tensors = (query, key, value, bias, query_starts, key_starts, key_lengths)
    for position, x in enumerate(tensors):
        if not isinstance(x, Tensor) and (x is not None or position < 3):
            raise TypeError(f"attention: expected a tensor, got {type(x).__name__}")
    if isinstance(getattr(diagonal_offset, "value", diagonal_offset), float) or diagonal_offset < 0:
        require(False, f"attention: the diagonal offset must be an int >= 0, got {diagonal_offset}")
    max_lengths = None
    if query_starts is not None or key_starts is not None:
        max_lengths = _max_lengths(query_starts, key_starts, max_query_length, max_key_length)
    dropout: tuple[Any, Any] = (None, None)
    if dropout_p != 0:
        require(0 <= dropout_p <= 1, f"attention: dropout_p must be in [0, 1], got {dropout_p}")
        dropout = (draw_key(), as_float(dropout_p))
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5 if query.ndim else 1.0
    expr = _attention_expr(mask_type, max_lengths, output_order)
    return expr(*tensors, as_float(scale), diagonal_offset, *dropout)[0]


@functools.lru_cache(256)
def _attention_expr(*attrs: Any) -> Attention:
    return Attention(*attrs)


def _max_lengths(query_starts: Any, key_starts: Any, queries: Any, keys: Any) -> tuple[int, int]:
    given = all(x is not None for x in (query_starts, key_starts, queries, keys))
    require(given, "attention: variable lengths need both starts and both maximum lengths")
    lengths = operator.index(queries), operator.index(keys)
    in_range = all(0 <= length < 2**29 for length in lengths)
    require(in_range, f"attention: maximum lengths must be in [0, 2**29), got {lengths}")
    return lengths
