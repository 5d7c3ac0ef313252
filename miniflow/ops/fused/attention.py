"""Attention as one trainable op, whose memory use is linear in the length of the sequence.

The op takes [batch, row, head, column] views with any strides, so no layout costs a copy. A row is
a position in the sequence, and a column is a channel of a head.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, dense_strides
from miniflow.core.call import prepare
from miniflow.core.live import as_float
from miniflow.core.modes import are_deterministic_algorithms_enabled, switched, thread
from miniflow.core.node import Context
from miniflow.core.op import OpExpr, Policy
from miniflow.core.tensor import Tensor
from miniflow.ops.fused.attention_definition import Operands, plain_attention
from miniflow.ops.generator import draw_key
from miniflow.primitives.attention import cpu, cuda
from miniflow.primitives.attention.block_map import map_blocks, map_metas
from miniflow.primitives.attention.problem import (
    MASK_TYPES,
    Gradients,
    Problem,
    widest_head,
)
from miniflow.primitives.elementwise import contiguous, fill
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

_OPERANDS = len(Operands._fields)
_BIAS, _SINKS = Operands._fields.index("bias"), Operands._fields.index("sinks")


class BlockMap(OpExpr):
    """Summarises an attention mask in blocks of 64 x 64, so that kernels can skip hidden blocks.

    Its one operand is the mask. Outputs: (each block's kind, a bit for each visible pair), as
    csrc/common/block_map.h describes. It is a separate op so that layers with one mask can share
    it.
    """

    is_only_mask: bool

    def infer(self, mask: Meta) -> tuple[Meta, Meta]:
        return map_metas(mask)

    def plan(self, plan: Plan, mask: Buffer, kinds: Buffer, bits: Buffer) -> None:
        map_blocks(plan, mask, kinds, bits, self.is_only_mask)


class _AttentionOp(OpExpr):
    mask_type: str
    max_lengths: tuple[int, int] | None  # (queries, keys), if the sequences lie end to end

    def sizes(self, given: Operands) -> tuple[int, int, int]:
        """The number of sequences, and the most queries and keys in one."""
        if self.max_lengths is None:
            return given.q.shape[0], given.q.shape[1], given.k.shape[1]
        return given.query_starts.shape[0] - 1, *self.max_lengths

    def problem(self, plan: Plan, *buffers: Any) -> Problem | None:
        """The kernels' arguments, from the operands, out and lse. None if a size is zero."""
        given, (out, lse) = Operands(*buffers[:_OPERANDS]), buffers[_OPERANDS:]
        if 0 in (*given.q.shape[:3], *given.v.shape):
            return None
        named = given._asdict()
        for name in ("query_starts", "key_starts", "key_lengths"):
            named[name] = named[name] and contiguous(plan, named[name])
        named |= zip(("batch", "queries", "keys"), self.sizes(given))
        return Problem(**named, out=out, lse=lse, mask_type=self.mask_type)


class Attention(_AttentionOp):
    """softmax(scale * q @ k.T + bias) @ v for each head, without storing the scores.

    Operands: (q, k, v, bias, sinks, ...), as `Operands` in attention_definition.py lists them. q, k
    and v are [batch, row, head, column]. Outputs: (out, lse), where lse is each query's
    log-sum-exp, from which the backward pass recomputes the softmax.
    """

    output_order: Shape = (0, 1, 2, 3)  # of the result's axes in memory, outermost first
    policy = Policy.HALF
    any_output_strides = True
    differentiable_outputs = 1
    saved_inputs = tuple(range(_OPERANDS))
    saved_outputs = (0, 1)

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        wanted = super().operand_dtypes(autocast, *metas)
        if metas[_BIAS] and metas[_BIAS].dtype is dtypes.float32:
            wanted[_BIAS] = None  # the kernels add the bias in float32 anyway
        wanted[_SINKS] = dtypes.compute_type(metas[0].dtype)
        return wanted

    def infer(self, *metas: Any) -> tuple[Meta, Meta]:
        given, (q, k, v, bias, sinks) = Operands(*metas), metas[:5]
        require(self.mask_type in MASK_TYPES, f"expected one of {MASK_TYPES}, got {self.mask_type}")
        _check_operands(q, k, v)
        if self.max_lengths is not None:
            _check_starts(q, given.query_starts, given.key_starts)
        batch, queries, keys = self.sizes(given)
        if (key_lengths := given.key_lengths) is not None:
            fits = key_lengths.dtype is dtypes.int32 and key_lengths.shape == (batch,)
            require(fits, f"the key lengths must be int32[{batch}], got {key_lengths}")
        if bias is not None:
            _check_bias(bias, q.dtype, (batch, q.shape[2], queries, keys))
        if sinks is not None:
            fits = sinks.numel == q.shape[2]
            require(fits, f"expected a sink for each of {q.shape[2]} heads, got {sinks.numel}")
        parts = 2 if bias and bias.dtype.is_floating_point else 1  # see csrc/common/attention.h
        lse = q.new((q.shape[0], q.shape[2], q.shape[1], parts), dtypes.compute_type(q.dtype))
        shape = (*q.shape[:3], v.shape[3])
        return Meta(shape, q.dtype, q.device, dense_strides(shape, self.output_order)), lse

    def plan(self, plan: Plan, *buffers: Any) -> None:
        problem, (out, lse) = self.problem(plan, *buffers), buffers[_OPERANDS:]
        if problem is None:
            fill(plan, out, 0)
            fill(plan, lse, -math.inf)
        else:
            (cuda if plan.is_cuda else cpu).forward(plan, problem)

    def gradient(self, ctx: Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        options = ctx.needs[_BIAS], ctx.needs[_SINKS], are_deterministic_algorithms_enabled()
        backward = AttentionGrad(self.mask_type, self.max_lengths, *options)
        return backward(*ctx.inputs, *ctx.outputs, dout)

    def decompose(self, *operands: Any) -> Tensor:
        given = Operands(*operands)
        return plain_attention(given, self.mask_type, *self.sizes(given)[1:])


class AttentionGrad(_AttentionOp):
    """The gradients of attention.

    Operands: those of the attention op, then its outputs (out, lse), then dout. Outputs: (dq, dk,
    dv, dbias, dsinks), of which the last two are None unless `with_bias` and `with_sinks` ask for
    them.
    """

    with_bias: bool
    with_sinks: bool
    deterministic: bool
    any_output_strides = True

    def infer(self, q: Meta, k: Meta, v: Meta, bias: Any, *rest: Any) -> tuple[Meta | None, ...]:
        (batch, rows, heads, _), wide = q.shape, dtypes.compute_type(q.dtype)
        dbias = bias.new(dtype=wide) if self.with_bias else None
        dsinks = q.new((batch, heads, rows, 1), wide) if self.with_sinks else None
        return *map(_gradient_layout, (q, k, v)), dbias, dsinks

    def plan(self, plan: Plan, *buffers: Any) -> None:
        problem = self.problem(plan, *buffers[: _OPERANDS + 2])
        _, dq, dk, dv, dbias, dsinks = gradients = Gradients(*buffers[_OPERANDS + 2 :])
        unwritten: tuple[Buffer | None, ...] = (dbias,)
        if problem is None or problem.query_starts:
            unwritten += (dq, dk, dv, dsinks)
        elif problem.key_lengths:
            unwritten += (dk, dv)
        for buffer in filter(None, unwritten):
            fill(plan, buffer, 0)
        if problem is None:
            return
        if dbias and dbias.shape[3] == 1 and not problem.sinks:
            gradients = gradients._replace(dbias=None)  # softmax ignores a shift of a whole row
        if plan.is_cuda:
            cuda.backward(plan, problem, gradients, self.deterministic)
        else:
            cpu.backward(plan, problem, gradients)


def _check_operands(q: Meta, k: Meta, v: Meta) -> None:
    got = f"got query {q.new()}, key {k.new()} and value {v.new()}"
    require(q.ndim == k.ndim == v.ndim == 4, f"expected [batch, row, head, column] tensors, {got}")
    got += ", each seen as [batch, length, heads, head size]"
    same_floats = q.dtype is k.dtype is v.dtype and q.dtype.is_floating_point
    require(same_floats, f"expected one floating dtype, {got}")
    require(q.shape[0] == k.shape[0] == v.shape[0], f"the batch sizes must be equal, {got}")
    require(q.shape[3] == k.shape[3], f"query and key must have one head size, {got}")
    require(k.shape[1:3] == v.shape[1:3], f"key and value must agree in length and heads, {got}")
    divides = q.shape[2] % k.shape[2] == 0 if k.shape[2] else q.shape[2] == 0
    require(divides, f"the number of key heads must divide that of query heads, {got}")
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
    require(
        allowed,
        f"the bias (or mask) must be bool, float32 or the query's {dtype}, got {bias.dtype}",
    )
    fits = bias.ndim == 4 and all(size in (1, full) for size, full in zip(bias.shape, shape))
    require(fits, f"the bias must broadcast to {shape}, got {tuple(bias.shape)}")


def _gradient_layout(x: Meta) -> Meta:
    """The operand's order in memory, provided that it keeps each head's columns together."""
    dense = x.dense()
    return dense if dense.strides[3] == 1 else x.new()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    mask_type: str = "none",
    diagonal_offset: int = 0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_lengths: Tensor | None = None,
    max_query_length: int | None = None,
    max_key_length: int | None = None,
    output_order: Shape = (0, 1, 2, 3),
) -> Tensor:
    """Attention on [batch, row, head, column] tensors. The result is dense, in `output_order`.

    `bias` broadcasts to [batch, head, query, key]. A floating bias is added to the scores, and a
    boolean one is True where a query may attend. With `query_starts` and `key_starts`, the batch
    axis has size 1 and the sequences lie end to end along the rows. `key_lengths` keeps only the
    first keys of each sequence, and the bottom-right causal mask aligns to that length.
    docs/fused-ops.md defines `window`, `softcap` and `sinks`.
    """
    sequences = (query_starts, key_starts, key_lengths)
    for position, x in enumerate((query, key, value, bias, sinks, *sequences)):
        if not isinstance(x, Tensor) and (x is not None or position < 3):
            raise TypeError(f"attention: expected a tensor, got {type_name(x)}")
    _check_count("the diagonal offset", diagonal_offset, least=0)
    if window is not None:
        _check_count("the window", window, least=1)
    if softcap is not None:
        require(0 < softcap < math.inf, f"attention: softcap must be above 0, got {softcap}")
        softcap = as_float(softcap)
    if sinks is not None:
        fits = sinks.ndim == 1 and sinks.is_floating_point()
        require(fits, f"attention: the sinks must be a floating vector, got {sinks._meta}")
        sinks = sinks[None, :, None, None]
    max_lengths = None
    if query_starts is not None or key_starts is not None:
        max_lengths = _max_lengths(query_starts, key_starts, max_query_length, max_key_length)
    dropout: tuple[Any, Any] = (None, None)
    if dropout_p != 0:
        require(0 <= dropout_p <= 1, f"attention: dropout_p must be in [0, 1], got {dropout_p}")
        dropout = (draw_key(), as_float(dropout_p))
    if scale is None:
        scale = max(query.shape[-1], 1) ** -0.5 if query.ndim else 1.0
    blocks = (None, None)
    if bias is not None and bias.ndim == 4:  # the op raises for any other number of dims
        is_only_mask = mask_type == "none" and all(x is None for x in (window, *sequences))
        blocks = BlockMap(is_only_mask and bias.is_floating_point())(_without_repeats(bias))
    expr = _attention_expr(mask_type, max_lengths, output_order)
    numbers = (as_float(scale), softcap, diagonal_offset, window, *dropout)
    operands = (query, key, value, bias, sinks, *blocks, *sequences, *numbers)
    if max(query.shape[3:] + value.shape[3:], default=0) > widest_head(query._meta):
        return _with_wide_heads(expr, Operands(*operands))
    return expr(*operands)[0]


def _check_count(what: str, count: Any, least: int) -> None:
    if isinstance(getattr(count, "value", count), float) or count < least:
        raise ArgumentError(f"attention: {what} must be an int >= {least}, got {count}")


def _without_repeats(mask: Tensor) -> Tensor:
    if not mask._meta.has_repeats:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def _with_wide_heads(expr: Attention, given: Operands) -> Tensor:
    """Attention for heads too wide for any kernel: the op's checks and casts, then `decompose`."""
    metas = [x._meta if isinstance(x, Tensor) else None for x in given]
    _, conversions = prepare(expr, thread.modes.autocast, *metas)
    operands = list(given)
    for index, dtype, _ in conversions:
        operands[index] = operands[index].to(dtype)
    with switched(autocast=()):
        out = expr.decompose(*operands)
        if given.query_starts is not None or given.key_lengths is not None:
            # Only a kernel can check the values of the starts and lengths. Run one on heads that
            # are a single column of zeros, which adds nothing to the result.
            q, k, v = (x.detach().new_zeros(*x.shape[:3], 1) for x in operands[:3])
            out = out + expr(q, k, v, *operands[3:])[0].detach()
    order = expr.output_order
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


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
