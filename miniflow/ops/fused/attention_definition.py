"""Attention in plain functors: the op's `decompose`. It holds every score in memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange
from miniflow.ops.fused.elements import widened
from miniflow.primitives.attention.problem import dropout_factors
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan


class Operands(NamedTuple):
    """The attention op's operands, as tensors, metas or buffers. Problem has these fields too."""

    q: Any
    k: Any
    v: Any
    bias: Any
    sinks: Any
    block_kinds: Any
    block_bits: Any
    query_starts: Any
    key_starts: Any
    key_lengths: Any
    scale: Any
    cap: Any
    diagonal_offset: Any
    window: Any
    dropout_key: Any
    dropout_p: Any


def plain_attention(given: Operands, mask_type: str, queries: int, keys: int) -> Tensor:
    """`queries` and `keys` are the largest numbers of queries and of keys in one sequence."""
    q, k, v, bias = given[:4]
    query_count: Any = queries
    key_count: Any = keys
    if given.query_starts is not None:
        q, query_count = _padded(q, given.query_starts, queries)
        k, key_count = _padded(k, given.key_starts, keys)
        v, _ = _padded(v, given.key_starts, keys)
    if given.key_lengths is not None:
        key_count = given.key_lengths.view(-1, 1, 1, 1)
    i, j = arange(queries, device=q.device).view(-1, 1), arange(keys, device=q.device)
    ahead = j - i - (key_count - query_count if mask_type == "causal_from_bottom_right" else 0)
    visible = j < key_count
    if mask_type != "none":
        visible = visible & (ahead <= given.diagonal_offset)
    if given.window is not None:
        visible = visible & (ahead.abs() < given.window)
    if bias is not None:
        visible = visible & (bias if bias.dtype is dtypes.bool_ else bias != -math.inf)
    q, k, v = (_by_head(x, q.shape[2]) for x in (q, k, v))
    seen = (visible & (i < query_count)).any(-2, keepdim=True).mT
    k, v = (where(seen, x, 0) for x in (k, v))  # padding, or a cache, may hold NaN

    scores = q @ k.mT * given.scale
    if given.cap is not None:
        scores = (scores / given.cap).tanh() * given.cap
    if bias is not None and bias.dtype is not dtypes.bool_:
        scores = scores + bias
    weights = _softmax_or_zeros(where(visible, scores, -math.inf), given.sinks)
    if given.dropout_key is not None:
        weights = weights * DropoutFactors(weights._meta.new())(given.dropout_key, given.dropout_p)
    out = (weights @ v).transpose(1, 2).to(given.q.dtype)
    return out if given.query_starts is None else _packed(out, given.query_starts, given.q.shape[1])


class DropoutFactors(OpExpr):
    """The factors by which attention's dropout multiplies the probabilities, laid out as `meta`.

    Operands: the numbers (key, p). With it, `decompose` drops the same elements as the kernels do.
    """

    meta: Meta

    def infer(self, key: Meta, p: Meta) -> Meta:
        return self.meta

    def plan(self, plan: Plan, key: Buffer, p: Buffer, factors: Buffer) -> None:
        dropout_factors(plan, factors, key, p)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[batch, head, row, column] in the compute type, with each key head repeated for its group."""
    batch, rows, own_heads, columns = x.shape
    x = widened(x).transpose(1, 2).unsqueeze(2)
    return x.expand(-1, -1, heads // max(own_heads, 1), -1, -1).reshape(batch, heads, rows, columns)


def _softmax_or_zeros(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if not scores.shape[-1]:
        return scores
    top = scores.detach().amax(-1, keepdim=True)
    top = top if sinks is None else top.maximum(sinks.detach())
    top = where(top == -math.inf, 0, top)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    total = total if sinks is None else total + (sinks - top).exp()
    return weights / where(total == 0, 1, total)


def _padded(x: Tensor, starts: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Turn sequences that lie end to end into a batch of `most` rows each, and their lengths."""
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
