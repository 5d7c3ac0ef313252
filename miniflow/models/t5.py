"""T5 and flan-T5: an encoder and a decoder, with a learned bias for each relative position."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.cache import Cache
from miniflow.models.configs import T5Config
from miniflow.models.language_model import LanguageModel, check_inputs
from miniflow.models.layers import Attend, FeedForward, attention
from miniflow.models.quantized import Embedding, Linear, floats_of
from miniflow.nn import functional as F

AttendToSource = Callable[[Tensor], Tensor]  # takes the queries


def bucket(offset: int, buckets: int, max_distance: int, two_way: bool) -> int:
    """The bucket of a key `offset` places after its query: exact nearby, then logarithmic."""
    first = 0
    if two_way:
        buckets //= 2
        first = buckets if offset > 0 else 0
    distance, exact = abs(offset) if two_way else max(-offset, 0), buckets // 2
    if distance < exact:
        return first + distance
    share = math.log2(distance / exact) / math.log2(max_distance / exact)
    return first + min(exact + int(share * (buckets - exact)), buckets - 1)


class RelativeBias(nn.Embedding):
    """The learned attention bias of each head, looked up by the bucket of a relative position."""

    bucket_of: Tensor

    def __init__(self, config: T5Config, two_way: bool, **place: Any) -> None:
        super().__init__(config.buckets, config.heads, **place)
        self.reach = reach = config.max_distance
        table = [bucket(i, config.buckets, reach, two_way) for i in range(-reach, reach + 1)]
        self.register_buffer("bucket_of", flow.tensor(table, device=self.weight.device), False)

    def between(self, positions: Tensor, keys: int) -> Tensor:
        """The [batch, heads, queries, keys] bias for queries at [batch, queries] `positions`."""
        offsets = flow.arange(keys, device=positions.device) - positions.unsqueeze(-1)
        buckets = self.bucket_of[offsets.clamp(-self.reach, self.reach) + self.reach]
        return self(buckets).permute(0, 3, 1, 2).contiguous()


class Heads(Linear):
    """Projects to `count` tensors of shape [batch, time, heads, head size]."""

    def __init__(self, config: T5Config, count: int, **place: Any) -> None:
        super().__init__(config.width, count * config.heads * config.head_size, False, **place)
        self.sizes = (count, config.heads, config.head_size)

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        return self(x).unflatten(-1, self.sizes).unbind(2)


def widened(x: Tensor) -> Tensor:
    """Cast float16 to float32. T5's residual stream would overflow the range of float16."""
    return x.float() if x.dtype == flow.float16 else x


class WideLinear(Linear):
    """A linear layer that ends a residual branch. It computes in float32 in place of float16."""

    def __init__(self, in_features: int, out_features: int, **place: Any) -> None:
        if place.get("dtype") == flow.float16:
            place["dtype"] = flow.float32
        super().__init__(in_features, out_features, bias=False, **place)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype != flow.float16:
            return super().forward(input)
        with flow.autocast(input.device.type, enabled=False):
            if self.scale is not None:
                return self.product(input.float(), None)
            return F.linear(input.float(), self.weight.float())


class Norm(nn.RMSNorm):
    """An RMSNorm that reads the widened residual stream, and returns the dtype of its weight."""

    def forward(self, x: Tensor) -> Tensor:
        y = F.rms_norm(widened(x), self.normalized_shape, widened(self.weight), self.eps)
        return y.to(self.weight.dtype)


class Block(nn.Module):
    def __init__(self, config: T5Config, in_decoder: bool, **place: Any) -> None:
        super().__init__()
        c, inner = config, config.heads * config.head_size
        self.attention_norm = Norm(c.width, c.eps, **place)
        self.qkv = Heads(c, 3, **place)
        self.out = WideLinear(inner, c.width, **place)
        if in_decoder:
            self.cross_norm = Norm(c.width, c.eps, **place)
            self.cross_q, self.cross_kv = Heads(c, 1, **place), Heads(c, 2, **place)
            self.cross_out = WideLinear(inner, c.width, **place)
        self.mlp_norm = Norm(c.width, c.eps, **place)
        self.mlp = FeedForward(c.width, c.hidden, c.activation, c.gated, False, c.dropout, **place)
        self.mlp.down = WideLinear(c.hidden, c.width, **place)
        self.dropout = nn.Dropout(c.dropout)

    def forward(self, x: Tensor, attend: Attend, cross: AttendToSource | None) -> Tensor:
        x = x + self.dropout(self.out(attend(*self.qkv.split(self.attention_norm(x)))))
        if cross is not None:
            x = x + self.dropout(self.cross_out(cross(*self.cross_q.split(self.cross_norm(x)))))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Stack(nn.Module):
    def __init__(self, config: T5Config, is_decoder: bool, **place: Any) -> None:
        super().__init__()
        layers = config.decoder_layers if is_decoder else config.layers
        self.relative = RelativeBias(config, not is_decoder, **place)
        self.blocks = nn.ModuleList([Block(config, is_decoder, **place) for _ in range(layers)])
        self.norm = Norm(config.width, config.eps, **place)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, attends: list[Attend], crosses: list[AttendToSource] | None = None
    ) -> Tensor:
        x = self.dropout(widened(x))
        for i, block in enumerate(self.blocks):
            x = block(x, attends[i], crosses[i] if crosses else None)
        return self.dropout(self.norm(x))


class T5Cache(NamedTuple):
    target: Cache
    source: Cache
    source_lengths: Tensor


class T5(LanguageModel):
    """An encoder-decoder transformer, which predicts a target text from a source text.

    `place` takes the `device=` and `dtype=` of the weights.
    """

    config: T5Config

    def __init__(self, config: T5Config, **place: Any) -> None:
        super().__init__(config, context=sys.maxsize)  # relative positions set no limit
        self.tokens = Embedding(config.vocab_size, config.width, **place)
        self.encoder, self.decoder = Stack(config, False, **place), Stack(config, True, **place)
        self.head = Linear(config.width, config.vocab_size, bias=False, **place)
        if config.tied:
            self.head.weight = self.tokens.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
    ) -> Tensor:
        """Return the logits, shaped [batch, target time, vocabulary].

        `input_ids` is the source, and `attention_mask` is 0 on its padding. `decoder_input_ids` is
        the start token followed by the target so far.
        """
        if decoder_input_ids is None:
            raise ValueError("T5 needs decoder_input_ids: the start token, then the target so far")
        check_inputs("input_ids", input_ids, attention_mask)
        check_inputs("decoder_input_ids", decoder_input_ids)
        visible = None if attention_mask is None else attention_mask.bool()[:, None, None, :]
        source = self._encode(input_ids, visible)
        crosses: list[AttendToSource] = []
        for block in self.decoder.blocks:
            k, v = block.cross_kv.split(source)
            crosses.append(self._attention(visible, k=k, v=v))
        time = decoder_input_ids.shape[1]
        causal = flow.ones(time, time, dtype=flow.bool, device=source.device).tril()
        attends = self._self_attentions(self.decoder, decoder_input_ids, causal)
        return self.head(self._decode(decoder_input_ids, attends, crosses))

    def _encode(self, ids: Tensor, visible: Tensor | None) -> Tensor:
        return self.encoder(self.tokens(ids), self._self_attentions(self.encoder, ids, visible))

    def _decode(self, ids: Tensor, attends: list[Attend], crosses: list[AttendToSource]) -> Tensor:
        x = self.decoder(self.tokens(ids), attends, crosses)
        return x * self.config.width**-0.5 if self.config.scale_outputs else x

    def _self_attentions(self, stack: Stack, ids: Tensor, visible: Tensor | None) -> list[Attend]:
        time = ids.shape[1]
        bias = stack.relative.between(flow.arange(time, device=ids.device)[None], time)
        if visible is not None:
            bias = flow.where(visible, bias, -math.inf)
        return [self._attention(bias)] * len(stack.blocks)

    def _attention(self, mask: Tensor | None, **operands: Tensor) -> Attend:
        dropout = self.config.dropout if self.training else 0.0
        return functools.partial(attention, attn_mask=mask, scale=1, dropout_p=dropout, **operands)

    def _new_cache(self, batch: int, capacity: int) -> T5Cache:
        c, like = self.config, floats_of(self.tokens)
        sizes = (c.decoder_layers, batch, capacity, c.heads, c.head_size)
        lengths = flow.zeros(batch, dtype=flow.int32, device=like.device)
        return T5Cache(Cache(*sizes, like), Cache(*sizes, like), lengths)

    def _begin(self, prompts: list[list[int]], cache: T5Cache | None) -> list[list[int]]:
        if cache is not None:
            ids, mask = self._pad(prompts)
            source = self._encode(ids, mask[:, None, None, :])
            rows = cache.source.rows(flow.arange(ids.shape[1], device=ids.device))
            for layer, block in enumerate(self.decoder.blocks):
                cache.source.write(layer, rows, *block.cross_kv.split(source))
            cache.source_lengths.copy_(mask.sum(1))
        return [[self.config.start_token] for _ in prompts]

    def _cached_features(self, ids: Tensor, positions: Tensor, cache: T5Cache) -> Tensor:
        bias = self.decoder.relative.between(positions, cache.target.capacity)
        attends: list[Attend] = []
        crosses: list[AttendToSource] = []
        for i, attend in enumerate(cache.target.at(positions)):
            attends.append(functools.partial(attend, attn_bias=bias, scale=1))
            crosses.append(functools.partial(cache.source.read, i, cache.source_lengths, scale=1))
        return self._decode(ids, attends, crosses)

    def _uncached_logits(self, prompts: list[list[int]], ids: Tensor) -> Tensor:
        return self(*self._pad(prompts), ids)
