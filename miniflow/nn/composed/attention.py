"""Multi-head attention with its projections.

In a bool mask here, True hides a key. `scaled_dot_product_attention` has the opposite convention.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.composed.padding import pad
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import arange
from miniflow.ops.fused.scaled_dot_product import scaled_dot_product_attention
from miniflow.ops.matmul import linear
from miniflow.ops.random import dropout

__all__ = ["multi_head_attention_forward"]


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` as a function, on (length, batch, width) or (length, width).

    `static_k` and `static_v`, shaped (batch * heads, length, head size), replace the projected
    keys and values.
    """
    name, width = "multi_head_attention_forward", query.shape[-1]
    fits, divides = width == embed_dim_to_check, num_heads > 0 and width % num_heads == 0
    require(fits, f"{name}: the query's last dim must be {embed_dim_to_check}, got {width}")
    require(divides, f"{name}: num_heads must divide the width {width}, got {num_heads}")
    require((bias_k is None) == (bias_v is None), f"{name}: give both bias_k and bias_v, or none")
    is_static = static_k is not None or static_v is not None
    require(bias_k is None or not is_static, f"{name}: static keys and values take no bias_k")
    separate = [x for x in (q_proj_weight, k_proj_weight, v_proj_weight) if x is not None]
    projection = separate if use_separate_proj_weight else in_proj_weight
    if projection is None or (use_separate_proj_weight and len(separate) < 3):
        raise ArgumentError(f"{name}: a weight of the input projection is missing")
    heads = Heads(num_heads, False, bias_k, bias_v, add_zero_attn)
    q, k, v = heads.project(query, key, value, projection, in_proj_bias)

    def joined(static: Tensor) -> Tensor:
        by_batch = static.unflatten(0, (-1, num_heads)).permute(2, 0, 1, 3).flatten(2)
        return by_batch if query.ndim == 3 else by_batch.squeeze(1)

    k, v = k if static_k is None else joined(static_k), v if static_v is None else joined(static_v)
    masks = Masks(attn_mask, key_padding_mask, bool(is_causal))
    dropout_p = dropout_p if training else 0.0
    y, weights = heads.attend(q, k, v, masks, dropout_p, need_weights, average_attn_weights)
    return linear(y, out_proj_weight, out_proj_bias), weights


class Masks(NamedTuple):
    attention: Tensor | None
    padding: Tensor | None
    is_causal: bool  # a promise that `attention`, if there is one, is the causal mask


class Heads(NamedTuple):
    """An attention layer's settings: its heads, its layout, and any extra keys that it appends."""

    number: int
    batch_first: bool
    learned_key: Tensor | None
    learned_value: Tensor | None
    has_zero_key: bool

    def project(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        weight: Tensor | Sequence[Tensor],
        bias: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """Project the query, key and value. `weight` is three matrices, or their concatenation."""
        widths = [x.shape[1] for x in ([weight] * 3 if isinstance(weight, Tensor) else weight)]
        self._check_shapes(query, key, value, tuple(widths))
        if isinstance(weight, Tensor) and query is key is value:
            return linear(query, weight, bias).chunk(3, -1)
        weights = weight.chunk(3) if isinstance(weight, Tensor) else weight
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return tuple(map(linear, (query, key, value), weights, biases))

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        masks: Masks,
        dropout_p: float,
        need_weights: bool,
        average_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the attention output, shaped like the query, and the weights if needed."""
        q, k, v = map(self._split, (query, key, value))
        extra_keys = (self.learned_key is not None) + self.has_zero_key
        mask, is_causal = _checked_mask(masks.attention, q, k), masks.is_causal
        if is_causal and not (need_weights or extra_keys) and masks.padding is None:
            mask = None
        else:
            if is_causal and mask is None:
                mask = causal_mask(q.shape[2], k.shape[2], q.device)
            mask, is_causal = _merged(mask, _checked_padding(masks.padding, query, k)), False
        if extra_keys:
            k, v = self._extended(k, self.learned_key), self._extended(v, self.learned_value)
            mask = None if mask is None else pad(mask, (0, extra_keys))

        weights = None
        if need_weights:
            weights = dropout(_attention_weights(q, k, mask), dropout_p)
            y = weights @ v
            weights = weights.mean(1) if average_weights else weights
            weights = weights.squeeze(0) if query.ndim == 2 else weights
        else:
            if mask is not None:
                mask = mask.to(q.dtype) if mask.is_floating_point() else ~mask
            y = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        y = y.permute(2, 0, 1, 3) if query.ndim == 3 and not self.batch_first else y.transpose(1, 2)
        return y.reshape(query.shape), weights

    def _check_shapes(
        self, query: Tensor, key: Tensor, value: Tensor, widths: tuple[int, ...]
    ) -> None:
        batch_axis = 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim == value.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        ):
            layout = "(batch, length, width)" if self.batch_first else "(length, batch, width)"
            raise ArgumentError(
                f"MultiheadAttention: query, key and value must be shaped {layout} with widths "
                f"{widths}, one batch size, and as many keys as values; got query "
                f"{tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
            )

    def _split(self, x: Tensor) -> Tensor:
        """View `x` as (batch, heads, length, head size)."""
        size = x.shape[-1] // self.number
        heads = x.view(*[1] * (3 - x.ndim), *x.shape[:-1], self.number, size)
        is_batch_first = self.batch_first or x.ndim == 2
        return heads.transpose(1, 2) if is_batch_first else heads.permute(1, 2, 0, 3)

    def _extended(self, heads: Tensor, learned: Tensor | None) -> Tensor:
        """Append the learned row (`add_bias_kv`) and the zero row (`add_zero_attn`), if any."""
        if learned is not None:
            row = learned.to(heads.dtype).view(self.number, 1, -1)
            heads = cat([heads, row.expand(len(heads), -1, -1, -1)], 2)
        return pad(heads, (0, 0, 0, 1)) if self.has_zero_key else heads


def causal_mask(queries: int, keys: int, device: devices.DeviceLike | None) -> Tensor:
    """True where a key comes after the query."""
    return arange(queries, device=device).unsqueeze(1) < arange(keys, device=device)


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if mask.shape not in shapes or not (mask.dtype is dtypes.bool_ or mask.is_floating_point()):
        wanted = f"bool or floating, with shape {' or '.join(map(str, shapes))}"
        raise ArgumentError(f"MultiheadAttention: {name} must be {wanted}, got {mask._meta}")


def _checked_mask(mask: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    _check_mask("attn_mask", mask, (queries, keys), (batch * heads, queries, keys))
    return mask if mask.ndim == 2 else mask.reshape(batch, heads, queries, keys)


def _checked_padding(mask: Tensor | None, query: Tensor, k: Tensor) -> Tensor | None:
    if mask is None:
        return None
    batch, _, keys, _ = k.shape
    _check_mask("key_padding_mask", mask, (batch, keys) if query.ndim == 3 else (keys,))
    return mask.reshape(batch, 1, 1, keys)


def _merged(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Combine two masks into one that hides a key if either does. It is bool if both are."""
    if first is None or second is None:
        return second if first is None else first
    if first.is_floating_point():
        return _masked(first, second)
    return _masked(second, first) if second.is_floating_point() else first | second


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    if mask.is_floating_point():
        return scores + mask.to(scores.dtype)
    return where(mask, -math.inf, scores)


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return scores.softmax(-1)
    scores = _masked(scores, mask)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
