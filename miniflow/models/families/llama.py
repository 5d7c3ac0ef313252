"""Llama's checkpoints. The other rotary families are variations on them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from miniflow.models.configs import DecoderConfig, check_multiple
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
from miniflow.models.families.rope_settings import read_rope, write_scaling
from miniflow.models.files import Settings


class Llama(Family):
    model_type, architecture, prefix = "llama", "LlamaForCausalLM", "model."
    ignored = r".*rotary_emb\.inv_freq"
    activation_key = "hidden_act"
    # The values that transformers uses for keys that config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "intermediate_size": 11008,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "rope_theta": 1e4,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }

    def read(self, s: Settings) -> DecoderConfig:
        usual = self.defaults

        def size(key: str) -> int:
            return s.size(key, usual[key])

        s.only("partial_rotary_factor", 1.0)
        width, heads = size("hidden_size"), size("num_attention_heads")
        has_groups = s.nullable("num_key_value_heads", usual["num_key_value_heads"]) is not None
        kv_heads = size("num_key_value_heads") if has_groups else heads
        check_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        if s.get("head_dim", usual["head_dim"]) is None:
            check_multiple("hidden_size", width, "num_attention_heads", heads)
        fields = {
            "arch": "llama",
            "vocab_size": size("vocab_size"),
            "context": size("max_position_embeddings"),
            "layers": size("num_hidden_layers"),
            "width": width,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_size": s.size("head_dim", usual["head_dim"] or width // heads),
            "hidden": size("intermediate_size"),
            "activation": s.choice(self.activation_key, usual["hidden_act"], ACTIVATIONS),
            "tied": s.flag("tie_word_embeddings", usual["tie_word_embeddings"]),
            "eps": s.positive("rms_norm_eps", 1e-6),
            "attention_dropout": s.chance("attention_dropout", 0.0),
            "start_token": s.token("bos_token_id", usual["bos_token_id"]),
            "end_tokens": s.tokens("eos_token_id", usual["eos_token_id"]),
            "pad_token": s.token("pad_token_id", usual["pad_token_id"]),
            "model_type": self.model_type,
        }
        fields |= self.read_rotary(s, fields["context"])
        return DecoderConfig(**fields | self.read_options(s, fields["layers"]))

    def read_rotary(self, s: Settings, context: int) -> dict[str, Any]:
        base, scaling = read_rope(s, self.defaults["rope_theta"], context)
        return {"rope_base": base, "rope_scaling": scaling}

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        """The fields of our config in which the families differ."""
        # transformers' Llama has no sliding windows, but with these keys set its cache would still
        # drop old tokens. Such a config is refused.
        if s.flag("use_sliding_window", True):
            s.only("sliding_window", None)
        s.each_layer("layer_types", layers, ("full_attention",))
        return {key: s.flag(key, False) for key in ("attention_bias", "mlp_bias")}

    def write(self, c: DecoderConfig) -> dict[str, Any]:
        return {
            "max_position_embeddings": c.context,
            "num_hidden_layers": c.layers,
            "hidden_size": c.width,
            "num_attention_heads": c.heads,
            "num_key_value_heads": c.kv_heads,
            "head_dim": c.head_size,
            "intermediate_size": c.hidden,
            self.activation_key: THEIR_ACTIVATIONS[c.activation],
            "rms_norm_eps": c.eps,
            "rope_theta": c.rope_base,
            "rope_scaling": write_scaling(c.rope_scaling),
            "attention_dropout": c.attention_dropout,
            "bos_token_id": c.start_token,
            **self.write_options(c),
        }

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        return {"attention_bias": c.attention_bias, "mlp_bias": c.mlp_bias}

    def tensors(self, c: DecoderConfig) -> Iterator[Stored]:
        width = Size("hidden_size", c.width)
        yield from layer("embed_tokens", "tokens", Size("vocab_size", c.vocab_size), width)
        yield from layer("norm", "norm", width, bias=not c._has_rms_norms)
        block = list(self._block(c))
        for i in range(c.layers):
            yield from under(f"layers.{i}.", f"blocks.{i}.", block)

    def _block(self, c: DecoderConfig) -> Iterator[Stored]:
        width, hidden = Size("hidden_size", c.width), Size("intermediate_size", c.hidden)
        q = Size("num_attention_heads * head_dim", c.heads * c.head_size)
        kv = Size("num_key_value_heads * head_dim", c.kv_heads * c.head_size)
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        up = dict.fromkeys(["mlp.gate_proj"] * c._is_gated + ["mlp.up_proj"], hidden)
        out_bias, shift = c.attention_bias and not c.qkv_bias_only, not c._has_rms_norms
        yield from stacked(qkv, "attention.qkv", width, c.attention_bias)
        yield from layer("self_attn.o_proj", "attention.out", width, q, bias=out_bias)
        yield from stacked(up, "mlp.up", width, c.mlp_bias)
        yield from layer("mlp.down_proj", "mlp.down", width, hidden, bias=c.mlp_bias)
        norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
        if c.post_norms:
            norms["post_attention_layernorm"] = "attention_post_norm"
            norms["pre_feedforward_layernorm"] = "mlp_norm"
            norms["post_feedforward_layernorm"] = "mlp_post_norm"
        for theirs, ours in norms.items():
            yield from layer(theirs, ours, width, bias=shift)
        for name in ("q_norm", "k_norm") if c.qk_norm else ():
            head = Size("head_dim", c.head_size)
            yield from layer(f"self_attn.{name}", f"attention.{name}", head, bias=shift)
