"""A decoder-only transformer. GPT-2, Llama, Qwen and Gemma are all configurations of it."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models import lora
from miniflow.models.cache import Cache
from miniflow.models.configs import DecoderConfig
from miniflow.models.language_model import LanguageModel, check_inputs
from miniflow.models.layers import Attend, FeedForward, Head, OffsetRMSNorm, Projection, attention
from miniflow.models.quantized import Embedding, Linear, check_not_quantized, floats_of
from miniflow.models.rotary import Rotate, rotations


def make_norm(config: DecoderConfig, size: int, wanted: bool = True, **place: Any) -> nn.Module:
    if not wanted:
        return nn.Identity()
    if config._has_rms_norms:
        return (OffsetRMSNorm if config.norm_offset else nn.RMSNorm)(size, config.eps, **place)
    return nn.LayerNorm(size, config.eps, bias=config.norm_bias, **place)


class SelfAttention(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int, **place: Any) -> None:
        super().__init__()
        self.config = c = config
        self.widths = [heads * c.head_size for heads in (c.heads, c.kv_heads, c.kv_heads)]
        self.qkv = Linear(c.width, sum(self.widths), c.attention_bias, **place)
        self.q_norm = make_norm(c, c.head_size, c.qk_norm, **place)
        self.k_norm = make_norm(c, c.head_size, c.qk_norm, **place)
        out_bias = c.attention_bias and not c.qkv_bias_only
        self.out = Projection(self.widths[0], c.width, out_bias, **place)
        self.window = c.window if layer in c.windowed_layers else None
        self.scale = c.attention_scale
        if c.scale_by_depth:
            self.scale = (c.attention_scale or c.head_size**-0.5) / (layer + 1)

    def forward(self, x: Tensor, rotate: Rotate | None, attend: Attend) -> Tensor:
        parts = self.qkv(x).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.config.head_size)) for part in parts)
        q, k = self.q_norm(q), self.k_norm(k)
        if rotate is not None:
            q, k = rotate(q), rotate(k)
        return self.out(attend(q, k, v, scale=self.scale, window=self.window))


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, layer: int, **place: Any) -> None:
        super().__init__()
        c = config
        self.attention_norm = make_norm(c, c.width, **place)
        self.attention = SelfAttention(c, layer, **place)
        self.attention_post_norm = make_norm(c, c.width, c.post_norms, **place)
        self.mlp_norm = make_norm(c, c.width, **place)
        self.mlp = FeedForward(c.width, c.hidden, c.activation, c._is_gated, c.mlp_bias, **place)
        self.mlp_post_norm = make_norm(c, c.width, c.post_norms, **place)
        self.dropout = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, rotate: Rotate | None, attend: Attend) -> Tensor:
        attended = self.attention(self.attention_norm(x), rotate, attend)
        x = x + self.dropout(self.attention_post_norm(attended))
        return x + self.dropout(self.mlp_post_norm(self.mlp(self.mlp_norm(x))))


class Decoder(LanguageModel):
    """A decoder-only transformer, which predicts the next token at each position.

    `place` takes the `device=` and `dtype=` of the weights. `initialize=False` skips the model's
    own initialisation, for weights that are about to be loaded.
    """

    config: DecoderConfig

    def __init__(self, config: DecoderConfig, *, initialize: bool = True, **place: Any) -> None:
        super().__init__(config, config.context)
        c, learned = config, config.arch == "gpt2"
        has_padding_row = not learned and c.pad_token is not None and c.pad_token < c.vocab_size
        padding = c.pad_token if has_padding_row else None
        self.tokens = Embedding(c.vocab_size, c.width, padding, **place)
        self.positions = nn.Embedding(c.context, c.width, **place) if learned else None
        self.dropout = nn.Dropout(c.embedding_dropout)
        self.blocks = nn.ModuleList([Block(c, layer, **place) for layer in range(c.layers)])
        self.norm = make_norm(c, c.width, **place)
        self.head = Head(c.width, c.vocab_size, c.logit_cap, **place)
        if c.tied:
            self.head.weight = self.tokens.weight
        if initialize:
            self._initialize()

    def _initialize(self) -> None:
        # Smaller residual branches keep the sum of all 2 * layers of them at the same scale.
        branch_std = 0.02 / math.sqrt(2 * self.config.layers)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                std = branch_std if isinstance(module, Projection) else 0.02
                nn.init.normal_(module.weight, std=std)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        logits_to_keep: int | Tensor = 0,
    ) -> Tensor:
        """Return the logits for [batch, time] token ids, shaped [batch, time, vocabulary].

        `attention_mask` is either [batch, time] with 0 on padding, or a boolean [batch, 1, time,
        time] that says which earlier tokens each token sees. `position_ids` is [batch or 1, time].
        `logits_to_keep` limits the result to the last n positions if it is an integer n, or to the
        given positions if it is a tensor.
        """
        check_inputs("input_ids", input_ids)
        positions = self._checked_positions(input_ids, position_ids)
        if attention_mask is not None and attention_mask.ndim != 4:
            check_inputs("input_ids", input_ids, attention_mask)
            attention_mask = attention_mask.bool()[:, None, None, :]
        dropout = self.config.attention_dropout if self.training else 0.0
        attend = functools.partial(
            attention, attn_mask=attention_mask, is_causal=True, dropout_p=dropout
        )
        x = self._features(input_ids, positions, [attend] * len(self.blocks))
        if isinstance(logits_to_keep, Tensor):
            return self.head(x.index_select(1, logits_to_keep))
        return self.head(x[:, -logits_to_keep:] if logits_to_keep else x)

    def add_lora(self, rank: int, alpha: float | None = None) -> Self:
        """Freeze the weights, and give each linear layer of the blocks a trainable LoRA adapter.

        An adapter's result is multiplied by alpha / rank, which is 2 by default.
        """
        check_not_quantized("add_lora", self)
        lora.add_adapters(self, rank, 2 * rank if alpha is None else alpha)
        return self

    def merge_lora(self) -> Self:
        """Add the adapters into the weights, remove them, and make the weights trainable again."""
        lora.merge_adapters(self)
        return self

    def _checked_positions(self, ids: Tensor, positions: Tensor | None) -> Tensor | None:
        batch, time = ids.shape
        if positions is None:
            if self.positions is not None and time > (context := self.config.context):
                raise ValueError(f"the model has {context} positions, got {time} tokens")
            return None
        check_inputs("position_ids", positions)
        is_index = positions.dtype in (flow.int32, flow.int64)
        if not is_index or positions.shape not in ((batch, time), (1, time)):
            got = f"{positions.dtype} of shape {tuple(positions.shape)}"
            raise ValueError(f"position_ids must be integers of shape {(batch, time)}, got {got}")
        return positions.expand(batch, time)

    def _features(self, ids: Tensor, positions: Tensor | None, attends: list[Attend]) -> Tensor:
        x = self.tokens(ids)
        if self.config.embedding_scale != 1:
            x = x * self.config.embedding_scale
        if self.positions is not None:
            in_order = flow.arange(ids.shape[1], device=ids.device)
            x = x + self.positions(in_order if positions is None else positions)
        x = self.dropout(x)
        rotates = rotations(self.config, len(self.blocks), x, positions)
        for block, rotate, attend in zip(self.blocks, rotates, attends):
            x = block(x, rotate, attend)
        return self.norm(x)

    def _new_cache(self, batch: int, capacity: int) -> Cache:
        c = self.config
        return Cache(c.layers, batch, capacity, c.kv_heads, c.head_size, floats_of(self.tokens))

    def _cached_features(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        return self._features(ids, positions, cache.at(positions))
