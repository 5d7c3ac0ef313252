"""GPT-2's checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miniflow.models.configs import DecoderConfig, check_multiple
from miniflow.models.families.family import (
    ACTIVATIONS,
    THEIR_ACTIVATIONS,
    Family,
    Size,
    Stored,
    layer,
)
from miniflow.models.files import Settings


class Gpt2(Family):
    model_type, architecture, prefix = "gpt2", "GPT2LMHeadModel", "transformer."
    ignored = r".*\.attn\.(bias|masked_bias)"
    aliases = (
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    )

    def read(self, s: Settings) -> DecoderConfig:
        s.only("sliding_window", None)
        s.only("add_cross_attention", False)
        width, heads = s.size("n_embd", 768), s.size("n_head", 12)
        check_multiple("n_embd", width, "n_head", heads)
        return DecoderConfig.standard(
            "gpt2",
            vocab_size=s.size("vocab_size", 50257),
            context=s.size("n_positions", 1024),
            layers=s.size("n_layer", 12),
            width=width,
            heads=heads,
            hidden=s.size("n_inner", 4 * width),
            activation=s.choice("activation_function", "gelu_new", ACTIVATIONS),
            attention_bias=True,
            mlp_bias=True,
            norm_bias=True,
            tied=s.flag("tie_word_embeddings", True),
            eps=s.positive("layer_norm_epsilon", 1e-5),
            dropout=s.chance("resid_pdrop", 0.1),
            attention_dropout=s.chance("attn_pdrop", 0.1),
            embedding_dropout=s.chance("embd_pdrop", 0.1),
            attention_scale=None if s.flag("scale_attn_weights", True) else 1.0,
            scale_by_depth=s.flag("scale_attn_by_inverse_layer_idx", False),
            start_token=s.token("bos_token_id", 50256),
            end_tokens=s.tokens("eos_token_id", 50256),
            pad_token=s.token("pad_token_id", None),
            model_type=self.model_type,
        )

    def write(self, c: DecoderConfig) -> dict[str, Any]:
        return {
            "n_positions": c.context,
            "n_layer": c.layers,
            "n_embd": c.width,
            "n_head": c.heads,
            "n_inner": c.hidden,
            "activation_function": THEIR_ACTIVATIONS[c.activation],
            "layer_norm_epsilon": c.eps,
            "resid_pdrop": c.dropout,
            "attn_pdrop": c.attention_dropout,
            "embd_pdrop": c.embedding_dropout,
            "scale_attn_weights": c.attention_scale is None,
            "scale_attn_by_inverse_layer_idx": c.scale_by_depth,
            "bos_token_id": c.start_token,
        }

    def tensors(self, c: DecoderConfig) -> Iterator[Stored]:
        width, hidden = Size("n_embd", c.width), Size("n_inner", c.hidden)
        yield from layer("wte", "tokens", Size("vocab_size", c.vocab_size), width)
        yield from layer("wpe", "positions", Size("n_positions", c.context), width)
        yield from layer("ln_f", "norm", width, bias=True)
        block = [
            ("ln_1", "attention_norm", (width,)),
            ("attn.c_attn", "attention.qkv", (Size("3 * n_embd", 3 * c.width), width)),
            ("attn.c_proj", "attention.out", (width, width)),
            ("ln_2", "mlp_norm", (width,)),
            ("mlp.c_fc", "mlp.up", (hidden, width)),
            ("mlp.c_proj", "mlp.down", (width, hidden)),
        ]
        for i in range(c.layers):
            for theirs, ours, shape in block:
                names = f"h.{i}.{theirs}", f"blocks.{i}.{ours}"
                yield from layer(*names, *shape, bias=True, transposed=len(shape) == 2)
