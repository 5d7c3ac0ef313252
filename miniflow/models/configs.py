"""The sizes and options of each model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

ARCHITECTURES = ("rope", "gpt2", "llama", "modern")
ROPE_SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Stretches rotary position embeddings over a longer context, by lowering their frequencies.

    The kind "linear" divides every frequency by `factor`. "llama3" and "yarn" do so only for the
    channels that rotate fewer than `slow_turns` times within `original_context`. They keep the
    channels that rotate more than `fast_turns` times, and interpolate for the channels in between.
    """

    kind: str
    factor: float
    original_context: int = 2048
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    gain: float = 1.0  # multiplies the queries and keys
    whole_channels: bool = True  # whether yarn's blend starts and ends exactly on a channel

    def __post_init__(self) -> None:
        if self.kind not in ROPE_SCALINGS:
            raise ValueError(f"kind must be one of {ROPE_SCALINGS}, got {self.kind!r}")
        for name in ("factor", "original_context", "slow_turns", "fast_turns", "gain"):
            check_positive(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The sizes and options of a `Decoder`. `DecoderConfig.standard` fills in the usual values.

    `arch` chooses the kind of layers:

    arch      positions  norm       feed-forward
    "rope"    rotary     LayerNorm  gated
    "gpt2"    learned    LayerNorm  plain
    "llama"   rotary     RMSNorm    gated
    "modern"  rotary     RMSNorm    plain
    """

    arch: str
    vocab_size: int
    context: int  # the most tokens that the model sees at once
    layers: int
    width: int
    heads: int
    kv_heads: int  # key-value heads; each serves heads / kv_heads query heads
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
    pad_token: int | None = None  # its embedding gets no gradient from lookups, except in "gpt2"

    qkv_bias_only: bool = False  # `attention_bias` applies to q, k and v, but not the output
    qk_norm: bool = False  # normalises each head's query and key
    post_norms: bool = False  # normalises each branch's result before it is added
    norm_offset: bool = False  # an RMSNorm multiplies by 1 + its weight
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # by default 1 / sqrt(head_size)
    scale_by_depth: bool = False  # divides the scores of the n-th layer by n
    logit_cap: float | None = None  # a logit x becomes cap * tanh(x / cap)
    rope_scaling: RopeScaling | None = None
    unrotated_layers: tuple[int, ...] = ()  # these layers apply no rotary embedding
    window: int | None = None  # in `windowed_layers`, a token sees this many, itself included
    windowed_layers: tuple[int, ...] = ()
    window_rope_base: float | None = None  # if given, replaces `rope_base` in `windowed_layers`
    window_rope_scaling: RopeScaling | None = None
    # The `model_type` of transformers to save the model as, if that type can express this config.
    model_type: str | None = field(default=None, compare=False)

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
        for name in ("logit_cap", "attention_scale", "window", "window_rope_base"):
            check_positive(name, getattr(self, name))
        for name in ("windowed_layers", "unrotated_layers"):
            object.__setattr__(self, name, chosen := tuple(sorted(set(getattr(self, name)))))
            if not all(0 <= layer < self.layers for layer in chosen):
                raise ValueError(f"{name} must be from 0 to {self.layers - 1}, got {chosen}")
        if bool(self.window) != bool(self.windowed_layers):
            raise ValueError("give both window and windowed_layers, or neither")
        if self.window_rope_scaling and not self.window_rope_base:
            raise ValueError("window_rope_scaling needs a window_rope_base")
        if self.arch == "gpt2" and (self.rope_scaling or self.window_rope_base):
            raise ValueError("gpt2 has no rotary positions to scale")
        if self.norm_offset and not self._has_rms_norms:
            raise ValueError(f"norm_offset is for RMSNorm, and {self.arch} has LayerNorm")

    @property
    def _has_rms_norms(self) -> bool:
        return self.arch in ("llama", "modern")

    @property
    def _is_gated(self) -> bool:
        return self.arch in ("rope", "llama")

    @property
    def _least_parameters(self) -> int:
        """A lower bound on the parameter count: the embeddings and the blocks' matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        block = attention + (2 + self._is_gated) * self.hidden
        tables = self.vocab_size + self.context * (self.arch == "gpt2")
        return self.width * (tables + self.layers * block)

    @classmethod
    def standard(
        cls, arch: str, *, width: int, heads: int, dropout: float = 0.0, **others: Any
    ) -> DecoderConfig:
        """A config with the usual values for `arch`, such as its activation and hidden size.

        Also pass `vocab_size`, `context` and `layers`. Any other field can be passed to override
        its usual value.
        """
        if "head_size" not in others:
            check_multiple("width", width, "heads", heads)
        is_plain = arch in ("gpt2", "modern")
        activations = {"gpt2": "gelu", "llama": "silu", "modern": "relu2"}
        # A gated layer has three matrices, so 8/3 of the width matches a plain layer's size.
        usual: dict[str, Any] = {
            "hidden": 4 * width if is_plain else 32 * math.ceil(8 / 3 * width / 32),
            "activation": activations.get(arch, "gelu_tanh"),
            "kv_heads": heads,
            "head_size": width // heads,
            **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), arch == "rope"),
            **dict.fromkeys(("dropout", "attention_dropout", "embedding_dropout"), dropout),
        }
        if arch == "modern":
            usual |= {"qk_norm": True, "logit_cap": 15.0}
        return cls(arch=arch, width=width, heads=heads, **usual | others)


@dataclass(frozen=True, kw_only=True)
class T5Config:
    """The sizes and options of a `T5` model. The defaults are those of flan-t5-small."""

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
    scale_outputs: bool = False  # multiplies the output layer's input by 1 / sqrt(width)
    buckets: int = 32  # the number of buckets that relative positions are grouped into
    max_distance: int = 128  # all distances from this one up share a bucket
    eps: float = 1e-6
    dropout: float = 0.1
    start_token: int = 0
    end_tokens: tuple[int, ...] = (1,)
    pad_token: int | None = 0


def check_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value}")


def check_multiple(name: str, value: int, divisor_name: str, divisor: int) -> None:
    if divisor < 1 or value % divisor:
        raise ValueError(f"{name} ({value}) must be a multiple of {divisor_name} ({divisor})")
