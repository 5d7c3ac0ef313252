"""PyTorch's scaled_dot_product_attention, as views around the attention op."""

from __future__ import annotations

import math
from typing import Any

from miniflow.base.errors import ArgumentError, type_name
from miniflow.base.strides import Shape, broadcast_shapes
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import broadcasts_to
from miniflow.ops.fused.attention import attention
from miniflow.ops.views import Permute

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"
_SWAP_HEADS_AND_ROWS = Permute((0, 2, 1, 3))


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """dropout(softmax(scale * query @ key.mT + attn_mask)) @ value, over the last two dims.

    The other dims broadcast, and `scale` defaults to 1 / sqrt(head size). A boolean mask is True
    where a query may attend. With `is_causal`, query i sees the keys up to i. With `enable_gqa`,
    each key head (dim -3) serves a group of consecutive query heads.

    With `window`, query i sees only the keys j with |i - j| < window. With `softcap`, a score s
    becomes softcap * tanh(s / softcap) before the mask is added. `sinks` holds one more score for
    each head (dim -3), which takes part in every softmax but has no value to contribute.

    >>> q = k = flow.zeros(1, 1, 3, 4)  # equal scores, so each query averages the values it sees
    >>> v = flow.tensor([2.0, 4.0, 6.0]).view(1, 1, 3, 1)
    >>> F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten()
    tensor([2., 3., 4.])
    """
    for x in (query, key, value) if attn_mask is None else (query, key, value, attn_mask):
        if not isinstance(x, Tensor):
            raise TypeError(f"{_NAME}: expected tensors, got {type_name(x)}")
    q, k, v = query._meta.shape, key._meta.shape, value._meta.shape
    is_plain = len(q) == len(k) == len(v) == 4 and q[:2] == k[:2] == v[:2]
    leading = q[:2] if is_plain else _leading_shape(q, k, v, enable_gqa)
    if attn_mask is not None:
        _check_mask(attn_mask.shape, (*leading, q[-2], k[-2]))
    if not is_plain or (attn_mask is not None and attn_mask.ndim != 4):
        has_heads = enable_gqa or len(leading) > 1 or (sinks is not None and len(leading) == 1)
        query, key, value, attn_mask = _four_dims(query, key, value, attn_mask, leading, has_heads)
    # As in PyTorch, a 4-D result lies in memory as the query does, and any other is contiguous.
    swap, strides = _SWAP_HEADS_AND_ROWS, query._meta.strides
    rows_outside_heads = len(leading) == 2 and 0 < strides[1] < strides[2]
    out = attention(
        swap(query),
        swap(key),
        swap(value),
        bias=attn_mask,
        scale=scale,
        mask_type="causal_from_top_left" if is_causal else "none",
        window=window,
        softcap=softcap,
        sinks=sinks,
        dropout_p=dropout_p,
        output_order=(0, 1, 2, 3) if rows_outside_heads else swap.order,
    )
    return swap(out) if len(leading) == 2 else swap(out).view(*leading, q[-2], v[-1])


def _leading_shape(q: Shape, k: Shape, v: Shape, grouped: bool) -> Shape:
    """The dims of the result before its last two."""
    least = 3 if grouped else 2
    if min(len(q), len(k), len(v)) < least:
        raise _shape_error(f"expected at least {least} dims", q, k, v)
    if grouped and any(q[-3] % heads if heads else q[-3] for heads in (k[-3], v[-3])):
        raise _shape_error("the key's and value's heads must divide the query's", q, k, v)
    try:
        return (*broadcast_shapes(q[:-least], k[:-least], v[:-least]), *q[-least:-2])
    except ArgumentError:
        hint = "" if grouped else " (fewer key heads need enable_gqa=True)"
        raise _shape_error(f"the leading dims must broadcast{hint}", q, k, v) from None


def _shape_error(requirement: str, *shapes: Shape) -> ArgumentError:
    q, k, v = map(tuple, shapes)
    return ArgumentError(f"{_NAME}: {requirement}, got query {q}, key {k} and value {v}")


def _check_mask(mask: Shape, scores: Shape) -> None:
    if not broadcasts_to(mask, scores):
        wanted = f"{scores}, which is (..., queries, keys)"
        raise ArgumentError(f"{_NAME}: attn_mask must broadcast to {wanted}, got {tuple(mask)}")


def _four_dims(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, leading: Shape, has_heads: bool
) -> tuple[Any, ...]:
    """Each tensor as [batch, head, row, column]. Without heads, a leading dim is the batch."""
    batch, heads = (leading[:-1], leading[-1]) if has_heads else (leading, 1)

    def padded(x: Tensor) -> Tensor:
        shape = (1,) * (len(leading) + 2 - x.ndim) + x.shape
        shape = shape if has_heads else (*shape[:-2], 1, *shape[-2:])
        return x if shape == x.shape else x.view(shape)

    def folded(x: Tensor, batch: Shape, heads: int) -> Tensor:
        own, rest = x.shape[-3], x.shape[-2:]
        if own not in (1, heads):  # keys and values in groups of different sizes
            x = x.unsqueeze(-3).expand(*x.shape[:-2], heads // own, *rest).flatten(-4, -3)
        if x.shape[:-2] != (*batch, heads):
            x = x.expand(*batch, heads, *rest)
        return x if len(batch) == 1 else x.reshape(math.prod(batch), heads, *rest)

    query, key, value = map(padded, (query, key, value))
    key_heads = math.lcm(key.shape[-3], value.shape[-3])  # the op shares these among the queries
    if mask is not None:
        mask = padded(mask)
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = folded(mask, mask.shape[:-3] if is_shared else batch, mask.shape[-3])
    key, value = folded(key, batch, key_heads), folded(value, batch, key_heads)
    return folded(query, batch, heads), key, value, mask
