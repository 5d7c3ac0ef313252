"""The checkpoints of T5 and flan-T5."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from miniflow.models.configs import T5Config
from miniflow.models.families.family import (
    ACTIVATIONS,
    THEIR_ACTIVATIONS,
    Family,
    Size,
    Stored,
    layer,
    stacked,
    under,
)
from miniflow.models.files import Settings


class T5Family(Family):
    model_type, architecture = "t5", "T5ForConditionalGeneration"
    ignored = r"(en|de)coder\.embed_tokens\.weight|.*EncDecAttention\.relative_attention_bias\..*"
    aliases = (
        ("hidden_size", "d_model"),
        ("num_attention_heads", "num_heads"),
        ("num_hidden_layers", "num_layers"),
        ("head_dim", "d_kv"),
    )

    def read(self, s: Settings) -> T5Config:
        s.only("is_encoder_decoder", True)
        kinds = {name: (False, ours) for name, ours in ACTIVATIONS.items()}
        kinds |= {f"gated-{name}": (True, ours) for name, ours in ACTIVATIONS.items()}
        kinds["gated-gelu"] = (True, "gelu_tanh")
        gated, activation = s.choice("feed_forward_proj", "relu", kinds)
        layers, tied = s.size("num_layers", 6), s.flag("tie_word_embeddings", True)
        buckets = s.size("relative_attention_num_buckets", 32, least=4)
        vocab_size = s.size("vocab_size", 32128)
        return T5Config(
            vocab_size=vocab_size,
            layers=layers,
            decoder_layers=s.size("num_decoder_layers", layers),
            width=s.size("d_model", 512),
            heads=s.size("num_heads", 8),
            head_size=s.size("d_kv", 64),
            hidden=s.size("d_ff", 2048),
            activation=s.choice("dense_act_fn", THEIR_ACTIVATIONS[activation], ACTIVATIONS),
            gated=s.flag("is_gated_act", gated),
            tied=tied,
            scale_outputs=s.flag("scale_decoder_outputs", tied),
            buckets=buckets,
            max_distance=s.size("relative_attention_max_distance", 128, buckets // 2 + 1, 2**16),
            eps=s.positive("layer_norm_epsilon", 1e-6),
            dropout=s.chance("dropout_rate", 0.1),
            start_token=s.size("decoder_start_token_id", 0, least=0, most=vocab_size - 1),
            end_tokens=s.tokens("eos_token_id", 1),
            pad_token=s.token("pad_token_id", 0),
        )

    def write(self, c: T5Config) -> dict[str, Any]:
        activation = THEIR_ACTIVATIONS[c.activation]
        return {
            "num_layers": c.layers,
            "num_decoder_layers": c.decoder_layers,
            "d_model": c.width,
            "num_heads": c.heads,
            "d_kv": c.head_size,
            "d_ff": c.hidden,
            "feed_forward_proj": "gated-" * c.gated + activation,
            "dense_act_fn": activation,
            "scale_decoder_outputs": c.scale_outputs,
            "relative_attention_num_buckets": c.buckets,
            "relative_attention_max_distance": c.max_distance,
            "layer_norm_epsilon": c.eps,
            "dropout_rate": c.dropout,
            "decoder_start_token_id": c.start_token,
        }

    def tensors(self, c: T5Config) -> Iterator[Stored]:
        width = Size("d_model", c.width)
        table = Size("relative_attention_num_buckets", c.buckets), Size("num_heads", c.heads)
        yield from layer("shared", "tokens", Size("vocab_size", c.vocab_size), width)
        for stack, layers in (("encoder", c.layers), ("decoder", c.decoder_layers)):
            relative = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
            yield from layer(relative, f"{stack}.relative", *table)
            yield from layer(f"{stack}.final_layer_norm", f"{stack}.norm", width)
            block = list(self._block(c, stack == "decoder"))
            for i in range(layers):
                yield from under(f"{stack}.block.{i}.layer.", f"{stack}.blocks.{i}.", block)

    def _block(self, c: T5Config, in_decoder: bool) -> Iterator[Stored]:
        width, hidden = Size("d_model", c.width), Size("d_ff", c.hidden)
        inner = Size("num_heads * d_kv", c.heads * c.head_size)
        yield from layer("0.layer_norm", "attention_norm", width)
        yield from stacked({f"0.SelfAttention.{x}": inner for x in "qkv"}, "qkv", width, False)
        yield from layer("0.SelfAttention.o", "out", width, inner)
        if in_decoder:
            cross_kv = {f"1.EncDecAttention.{x}": inner for x in "kv"}
            yield from layer("1.layer_norm", "cross_norm", width)
            yield from layer("1.EncDecAttention.q", "cross_q", inner, width)
            yield from stacked(cross_kv, "cross_kv", width, False)
            yield from layer("1.EncDecAttention.o", "cross_out", width, inner)
        mlp = 2 if in_decoder else 1
        up = {
            f"{mlp}.DenseReluDense.{x}": hidden for x in (["wi_0", "wi_1"] if c.gated else ["wi"])
        }
        yield from layer(f"{mlp}.layer_norm", "mlp_norm", width)
        yield from stacked(up, "mlp.up", width, False)
        yield from layer(f"{mlp}.DenseReluDense.wo", "mlp.down", width, hidden)
