"""A decoder-only transformer: GPT-2, Llama and our own "rope" are three settings of it."""

from __future__ import annotations

import functools
import math
from typing import Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.cache import Cache
from miniflow.models.configs import DecoderConfig
from miniflow.models.language_model import LanguageModel, check_inputs
from miniflow.models.layers import Attend, FeedForward, Projection, attention


def make_norm(config: DecoderConfig, **place: Any) -> nn.Module:
    if config.arch == "llama":
        return nn.RMSNorm(config.width, config.eps, **place)
    return nn.LayerNorm(config.width, config.eps, bias=config.norm_bias, **place)


class SelfAttention(nn.Module):
    def __init__(self, config: DecoderConfig, **place: Any) -> None:
        super().__init__()
        self.config = c = config
        self.widths = [heads * c.head_size for heads in (c.heads, c.kv_heads, c.kv_heads)]
        self.qkv = nn.Linear(c.width, sum(self.widths), c.attention_bias, **place)
        self.out = Projection(self.widths[0], c.width, c.attention_bias, **place)

    def forward(self, x: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
        parts = self.qkv(x).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.config.head_size)) for part in parts)
        if self.config.arch != "gpt2":
            q, k = self.rotate(q, positions), self.rotate(k, positions)
        return self.out(attend(q, k, v))

    def rotate(self, x: Tensor, positions: Tensor | None) -> Tensor:
        ids = None if positions is None else positions.unsqueeze(1)
        return flow._C.fused_apply_rotary_emb(
            x, position_ids=ids, x_layout="BMHK", mode="plane", base=self.config.rope_base
        )


class Block(nn.Module):
    def __init__(self, config: DecoderConfig, **place: Any) -> None:
        super().__init__()
        c, gated = config, config.arch != "gpt2"
        self.attention_norm = make_norm(c, **place)
        self.attention = SelfAttention(c, **place)
        self.mlp_norm = make_norm(c, **place)
        self.mlp = FeedForward(c.width, c.hidden, c.activation, gated, c.mlp_bias, **place)
        self.dropout = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), positions, attend))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Decoder(LanguageModel):
    """Predicts each token's successor. `place` is the weights' `device=` and `dtype=`."""

    config: DecoderConfig

    def __init__(self, config: DecoderConfig, *, initialize: bool = True, **place: Any) -> None:
        super().__init__(config, config.context)
        self.tokens = nn.Embedding(config.vocab_size, config.width, **place)
        learned = config.arch == "gpt2"
        self.positions = nn.Embedding(config.context, config.width, **place) if learned else None
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.blocks = nn.ModuleList([Block(config, **place) for _ in range(config.layers)])
        self.norm = make_norm(config, **place)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False, **place)
        if config.tied:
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

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits, [batch, time, vocabulary]. `attention_mask` is 0 on padding."""
        check_inputs("input_ids", input_ids, attention_mask)
        time = input_ids.shape[1]
        if self.positions is not None and time > self.config.context:
            raise ValueError(f"the model has {self.config.context} positions, got {time} tokens")
        mask = None
        if attention_mask is not None:
            causal = flow.ones(time, time, dtype=flow.bool, device=input_ids.device).tril()
            mask = causal & attention_mask.bool()[:, None, None, :]
        dropout = self.config.attention_dropout if self.training else 0.0
        attend = functools.partial(
            attention, attn_mask=mask, is_causal=mask is None, dropout_p=dropout
        )
        return self.head(self._features(input_ids, None, [attend] * len(self.blocks)))

    def _features(self, ids: Tensor, positions: Tensor | None, attends: list[Attend]) -> Tensor:
        x = self.tokens(ids)
        if self.positions is not None:
            in_order = flow.arange(ids.shape[1], device=ids.device)
            x = x + self.positions(in_order if positions is None else positions)
        x = self.dropout(x)
        for block, attend in zip(self.blocks, attends):
            x = block(x, positions, attend)
        return self.norm(x)

    def _new_cache(self, batch: int, capacity: int) -> Cache:
        c = self.config
        return Cache(c.layers, batch, capacity, c.kv_heads, c.head_size, self.tokens.weight)

    def _cached_features(self, ids: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        return self._features(ids, positions, cache.at(positions))
