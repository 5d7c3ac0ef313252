"""Multi-head attention with its projections. Unlike in the fused op, True in a mask blocks."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn import init
from miniflow.nn.modules.linear import Linear
from miniflow.nn.modules.module import Module
from miniflow.nn.modules.utils import Device, Dtype, optional_parameter
from miniflow.ops.arithmetic import where
from miniflow.ops.concatenation import cat
from miniflow.ops.creation import arange

__all__ = ["MultiheadAttention"]


class MultiheadAttention(Module):
    """Takes (length, batch, width), or (batch, length, width) if `batch_first`, or no batch."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        divides = min(embed_dim, num_heads) > 0 and embed_dim % num_heads == 0
        require(divides, f"MultiheadAttention: {num_heads} heads must divide the width {embed_dim}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        for name, wanted, shape in (
            ("in_proj_weight", packed, (3 * embed_dim, embed_dim)),
            ("q_proj_weight", not packed, (embed_dim, embed_dim)),
            ("k_proj_weight", not packed, (embed_dim, self.kdim)),
            ("v_proj_weight", not packed, (embed_dim, self.vdim)),
            ("in_proj_bias", bias, (3 * embed_dim,)),
            ("bias_k", add_bias_kv, (1, 1, embed_dim)),
            ("bias_v", add_bias_kv, (1, 1, embed_dim)),
        ):
            self.register_parameter(name, optional_parameter(wanted, shape, device, dtype))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("_proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and the attention weights. Without `need_weights`, attention is one fused op.

        `is_causal` promises that `attn_mask`, if there is one, is the causal mask.
        """
        self._check_shapes(query, key, value)
        q, k, v = map(self._split_heads, self._project(query, key, value))
        extra_keys = (self.bias_k is not None) + self.add_zero_attn
        is_causal = bool(is_causal)
        mask = _checked_mask(attn_mask, q, k)
        if is_causal and not (need_weights or extra_keys) and key_padding_mask is None:
            mask = None
        else:
            if is_causal and mask is None:
                mask = causal_mask(q.shape[2], k.shape[2], q.device)
            mask, is_causal = _merged(mask, _checked_padding(key_padding_mask, query, k)), False
        if extra_keys:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
            mask = None if mask is None else F.pad(mask, (0, extra_keys))

        dropout_p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(_attention_weights(q, k, mask), dropout_p)
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights.squeeze(0) if query.ndim == 2 else weights
        else:
            if mask is not None:
                mask = mask.to(q.dtype) if mask.is_floating_point() else ~mask
            y = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
        y = y.permute(2, 0, 1, 3) if query.ndim == 3 and not self.batch_first else y.transpose(1, 2)
        return self.out_proj(y.reshape(query.shape)), weights

    def _check_shapes(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        widths, batch_axis = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if not (
            query.ndim == key.ndim == value.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        ):
            raise ArgumentError(
                f"MultiheadAttention: expected widths {widths}, one batch size, and as many keys "
                f"as values, got {[tuple(x.shape) for x in (query, key, value)]}"
            )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        if not self._qkv_same_embed_dim:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(F.linear, (query, key, value), weights, biases))

    def _split_heads(self, x: Tensor) -> Tensor:
        """A view as (batch, heads, length, head size)."""
        heads = x.view(*[1] * (3 - x.ndim), *x.shape[:-1], self.num_heads, self.head_dim)
        is_batch_first = self.batch_first or x.ndim == 2
        return heads.transpose(1, 2) if is_batch_first else heads.permute(1, 2, 0, 3)

    def _extended(self, heads: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, followed by the learned one and the zero one that all queries see."""
        if learned is not None:
            row = learned.to(heads.dtype).view(self.num_heads, 1, self.head_dim)
            heads = cat([heads, row.expand(len(heads), -1, -1, -1)], 2)
        return F.pad(heads, (0, 0, 0, 1)) if self.add_zero_attn else heads


def causal_mask(queries: int, keys: int, device: Device) -> Tensor:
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
    """One mask that hides what either does. It is bool if both are."""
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
        return F.softmax(scores, -1)
    scores = _masked(scores, mask)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return F.softmax(scores.masked_fill(sees_nothing, 0), -1).masked_fill(sees_nothing, 0)
