"""The families that are laid out like Llama, each with the options that set it apart."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from miniflow.models.configs import DecoderConfig
from miniflow.models.families.llama import Llama
from miniflow.models.families.rope_settings import read_section, write_scaling
from miniflow.models.files import Settings, from_fields

_FULL, _SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS = 10_000  # so that an absurd config fails before its layers are listed


def _read_windows(
    s: Settings, layers: int, size: int | None, slides: Callable[[int], bool]
) -> dict[str, Any]:
    """The sliding window and its layers. Without `layer_types`, `slides(layer)` decides."""
    s.size("num_hidden_layers", layers, most=_MOST_LAYERS)
    if types := s.each_layer("layer_types", layers, (_FULL, _SLIDING)):
        chosen = tuple(i for i in range(layers) if types[i] == _SLIDING)
    else:
        chosen = tuple(i for i in range(layers) if size and slides(i))
    if chosen and not size:
        raise s.error("layer_types", "has sliding layers, but no sliding_window is in use")
    return {"window": size if chosen else None, "windowed_layers": chosen}


def _window_size(s: Settings, default: int | None) -> int | None:
    is_off = s.nullable("sliding_window", default) is None
    return None if is_off else s.size("sliding_window", default)


def _write_windows(c: DecoderConfig) -> dict[str, Any]:
    types = [_SLIDING if i in c.windowed_layers else _FULL for i in range(c.layers)]
    return {"sliding_window": c.window, "layer_types": types}


class Mistral(Llama):
    """Llama with a sliding window in every layer."""

    model_type, architecture = "mistral", "MistralForCausalLM"
    defaults = Llama.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "intermediate_size": 14336,
    }

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        return _read_windows(s, layers, _window_size(s, 4096), lambda i: True)

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        # transformers loads a config that has `layer_types` as another class, Ministral.
        is_mixed = 0 < len(c.windowed_layers) < c.layers
        return _write_windows(c) if is_mixed else {"sliding_window": c.window}


class Qwen2(Llama):
    """Llama with biases on the queries, keys and values. Later layers may have a sliding window."""

    model_type, architecture = "qwen2", "Qwen2ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "intermediate_size": 22016,
        "bos_token_id": None,
        "eos_token_id": None,
    }

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        size = _window_size(s, 4096) if s.flag("use_sliding_window", False) else None
        first = s.size("max_window_layers", 28, least=0)
        return _read_windows(s, layers, size, lambda i: i >= first) | self.read_attention(s)

    def read_attention(self, s: Settings) -> dict[str, Any]:
        return {"attention_bias": True, "qkv_bias_only": True}

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        return _write_windows(c) | {"use_sliding_window": bool(c.window)}


class Qwen3(Qwen2):
    """Qwen2 with normalised queries and keys (QK-norm) in place of the biases."""

    model_type, architecture = "qwen3", "Qwen3ForCausalLM"
    defaults = Qwen2.defaults | {"head_dim": 128}

    def read_attention(self, s: Settings) -> dict[str, Any]:
        return {"attention_bias": s.flag("attention_bias", False), "qk_norm": True}

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        return super().write_options(c) | {"attention_bias": c.attention_bias}


class SmolLM3(Llama):
    """Llama without rotary positions in every fourth layer. Those layers may have a window."""

    model_type, architecture = "smollm3", "SmolLM3ForCausalLM"
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "num_hidden_layers": 36,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
        "pad_token_id": 128004,
    }

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        s.size("num_hidden_layers", layers, most=_MOST_LAYERS)
        every = s.size("no_rope_layer_interval", 4)
        # Despite the key's name, 1 marks a layer that has rotary positions.
        rotates = s.each_layer("no_rope_layers", layers, (0, 1))
        rotates = rotates or [(i + 1) % every for i in range(layers)]
        slides = s.flag("use_sliding_window", False)
        return {
            "unrotated_layers": tuple(i for i in range(layers) if not rotates[i]),
            **_read_windows(s, layers, _window_size(s, None), lambda i: slides and not rotates[i]),
            **{key: s.flag(key, False) for key in ("attention_bias", "mlp_bias")},
        }

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        return {
            "no_rope_layers": [int(i not in c.unrotated_layers) for i in range(c.layers)],
            "use_sliding_window": bool(c.window),
            **_write_windows(c),
            **super().write_options(c),
        }


class Gemma3(Llama):
    """Llama with QK-norm, and with a norm after each residual branch.

    Most layers have a sliding window, and those layers have their own rotary settings.
    """

    model_type, architecture = "gemma3_text", "Gemma3ForCausalLM"
    activation_key = "hidden_activation"
    defaults = Llama.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 9216,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "pad_token_id": 0,
    }

    def read_rotary(self, s: Settings, context: int) -> dict[str, Any]:
        by_type = s.section("rope_parameters")
        if by_type.values.keys() - {_FULL, _SLIDING}:
            raise s.error("rope_parameters", f"must have only the keys {_FULL} and {_SLIDING}")
        full, sliding = by_type.section(_FULL), by_type.section(_SLIDING)
        # As in transformers, `rope_scaling` adds to this section, and `rope_type` beats `type`.
        given = full.values or {"rope_type": "default"}
        full.values = given | s.section("rope_scaling").values
        ropes = (
            *read_section(full, s.positive("rope_theta", 1e6), context),
            *read_section(sliding, s.positive("rope_local_base_freq", 1e4), context),
        )
        names = ("rope_base", "rope_scaling", "window_rope_base", "window_rope_scaling")
        for scaling in (full, sliding):  # transformers ignores `truncate` in these sections
            scaling.only("truncate", True)
        return dict(zip(names, ropes))

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        # transformers never applies this family's `attn_logit_softcapping`, so neither do we.
        s.only("use_bidirectional_attention", False)
        every, cap = s.size("sliding_window_pattern", 6), "final_logit_softcapping"
        return {
            "attention_bias": s.flag("attention_bias", False),
            "qk_norm": True,
            "post_norms": True,
            "norm_offset": True,
            "embedding_scale": math.sqrt(s.size("hidden_size", self.defaults["hidden_size"])),
            "attention_scale": s.positive("query_pre_attn_scalar", 256) ** -0.5,
            "logit_cap": None if s.get(cap, None) is None else s.positive(cap, None),
            **_read_windows(s, layers, _window_size(s, 4096), lambda i: (i + 1) % every > 0),
        }

    def write_options(self, c: DecoderConfig) -> dict[str, Any]:
        options = {
            "attention_bias": c.attention_bias,
            "query_pre_attn_scalar": round((c.attention_scale or 1) ** -2),
            "final_logit_softcapping": c.logit_cap,
            "rope_local_base_freq": c.window_rope_base,
            **_write_windows(c),
            "sliding_window": c.window or c.context,  # transformers wants one even if it is unused
        }
        if scaling := write_scaling(c.window_rope_scaling):
            options["rope_parameters"] = {_FULL: {"rope_type": "default"}, _SLIDING: scaling}
        return options


class Rope(Llama):
    """Llama's layout with LayerNorm. transformers has no such model, so only miniflow reads it."""

    model_type, architecture = "miniflow-rope", "Decoder"

    def read_options(self, s: Settings, layers: int) -> dict[str, Any]:
        return super().read_options(s, layers) | {"arch": "rope", "norm_bias": True}


class Own(Llama):
    """Any other rotary decoder, such as "modern".

    config.json holds our `DecoderConfig` field by field, so only miniflow can read the checkpoint.
    """

    model_type, architecture = "miniflow", "Decoder"

    def read(self, s: Settings) -> DecoderConfig:
        config = from_fields(DecoderConfig, s.section("decoder").values)
        if config.arch == "gpt2":
            raise s.error("decoder", "must have rotary positions")
        return config

    def write(self, c: DecoderConfig) -> dict[str, Any]:
        return {"decoder": dataclasses.asdict(c), "bos_token_id": c.start_token}
