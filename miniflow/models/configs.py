"""The sizes and options of each model."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

ARCHITECTURES = ("rope", "gpt2", "llama")


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder-only transformer. `DecoderConfig.standard` fills in the usual values.

    arch     positions  norm       feed-forward
    "rope"   rotary     LayerNorm  gated
    "gpt2"   learned    LayerNorm  plain
    "llama"  rotary     RMSNorm    gated
    """

    arch: str
    vocab_size: int
    context: int  # the most tokens that the model sees at once
    layers: int
    width: int
    heads: int
    kv_heads: int  # each serves heads / kv_heads query heads
    head_size: int
    hidden: int  # the feed-forward layer's width
    activation: str
    attention_bias: bool = False
    mlp_bias: bool = False
    norm_bias: bool = False
    tied: bool = True  # whether the output layer shares the embedding's weights
    eps: float = 1e-5
    rope_base: float = 1e4
    dropout: float = 0.0  # on the residual branches
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    start_token: int | None = None
    end_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.arch not in ARCHITECTURES:
            raise ValueError(f"arch must be one of {ARCHITECTURES}, got {self.arch!r}")
        check_multiple("heads", self.heads, "kv_heads", self.kv_heads)
        if self.arch != "gpt2" and self.head_size % 2:
            raise ValueError(f"rotary positions need an even head size, got {self.head_size}")
        if self.arch == "gpt2" and self.kv_heads * self.head_size != self.width:
            raise ValueError(
                f"gpt2 needs kv_heads * head size to be the width ({self.width}), "
                f"got {self.kv_heads} * {self.head_size}"
            )

    @classmethod
    def standard(
        cls, arch: str, *, width: int, heads: int, dropout: float = 0.0, **others: Any
    ) -> DecoderConfig:
        """Takes `vocab_size`, `context`, `layers` and any other field as well."""
        if "head_size" not in others:
            check_multiple("width", width, "heads", heads)
        # A gated layer has three matrices, so 8/3 of the width matches a plain layer's size.
        usual: dict[str, Any] = {
            "hidden": 4 * width if arch == "gpt2" else 32 * math.ceil(8 / 3 * width / 32),
            "activation": {"gpt2": "gelu", "llama": "silu"}.get(arch, "gelu_tanh"),
            "kv_heads": heads,
            "head_size": width // heads,
            **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), arch == "rope"),
            **dict.fromkeys(("dropout", "attention_dropout", "embedding_dropout"), dropout),
        }
        return cls(arch=arch, width=width, heads=heads, **usual | others)


@dataclass(frozen=True, kw_only=True)
class T5Config:
    """An encoder-decoder transformer. The defaults are flan-t5-small's."""

    vocab_size: int = 32128
    layers: int = 8
    decoder_layers: int = 8
    width: int = 512
    heads: int = 6
    head_size: int = 64
    hidden: int = 1024
    activation: str = "gelu_tanh"
    gated: bool = True
    tied: bool = False
    scale_outputs: bool = False  # by 1 / sqrt(width), before the output layer
    buckets: int = 32  # of relative positions
    max_distance: int = 128  # from which on all positions share a bucket
    eps: float = 1e-6
    dropout: float = 0.1
    start_token: int = 0
    end_tokens: tuple[int, ...] = (1,)


def check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if divisor < 1 or value % divisor:
        raise ValueError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})")
