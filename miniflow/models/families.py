"""How each family of Hugging Face checkpoints spells our configs and tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from miniflow.models.configs import DecoderConfig, T5Config, check_multiple
from miniflow.models.files import Settings

# Theirs to ours. On writing, the first spelling is used.
_ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in reversed(_ACTIVATIONS.items())}
HEAD = "lm_head.weight"


class Size(NamedTuple):
    key: str  # of config.json, for error messages
    value: int


class Stored(NamedTuple):
    """A tensor of the checkpoint, and the rows of our tensor that it fills."""

    theirs: str
    ours: str
    shape: tuple[Size, ...]  # as we hold it
    first_row: int = 0
    transposed: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + self.shape[0].value)


def _layer(
    theirs: str, ours: str, *shape: Size, bias: bool = False, row: int = 0, transposed: bool = False
) -> Iterator[Stored]:
    yield Stored(f"{theirs}.weight", f"{ours}.weight", shape, row, transposed)
    if bias:
        yield Stored(f"{theirs}.bias", f"{ours}.bias", shape[:1], row)


def _stacked(parts: dict[str, Size], ours: str, columns: Size, bias: bool) -> Iterator[Stored]:
    """Layers that read the same input are one layer here."""
    row = 0
    for theirs, rows in parts.items():
        yield from _layer(theirs, ours, rows, columns, bias=bias, row=row)
        row += rows.value


class Family:
    model_type: str
    architecture: str  # the class in transformers
    prefix = ""  # of all names but the head's; a checkpoint may leave it out
    ignored: str  # a pattern for stored buffers and copies

    def read(self, settings: Settings) -> Any:
        raise NotImplementedError

    def write(self, config: Any) -> dict[str, Any]:
        raise NotImplementedError

    def tensors(self, config: Any) -> Iterator[Stored]:
        """All but the head, and the token embedding first."""
        raise NotImplementedError


class Gpt2(Family):
    model_type, architecture, prefix = "gpt2", "GPT2LMHeadModel", "transformer."
    ignored = r".*\.attn\.(bias|masked_bias)"

    def read(self, s: Settings) -> DecoderConfig:
        s.only("scale_attn_weights", True)
        s.only("scale_attn_by_inverse_layer_idx", False)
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
            activation=s.choice("activation_function", "gelu_new", _ACTIVATIONS),
            attention_bias=True,
            mlp_bias=True,
            norm_bias=True,
            tied=s.flag("tie_word_embeddings", True),
            eps=s.positive("layer_norm_epsilon", 1e-5),
            dropout=s.chance("resid_pdrop", 0.1),
            attention_dropout=s.chance("attn_pdrop", 0.1),
            embedding_dropout=s.chance("embd_pdrop", 0.1),
            start_token=next(iter(s.tokens("bos_token_id", 50256)), None),
            end_tokens=s.tokens("eos_token_id", 50256),
        )

    def write(self, c: DecoderConfig) -> dict[str, Any]:
        return {
            "n_positions": c.context,
            "n_layer": c.layers,
            "n_embd": c.width,
            "n_head": c.heads,
            "n_inner": c.hidden,
            "activation_function": _THEIR_ACTIVATIONS[c.activation],
            "layer_norm_epsilon": c.eps,
            "resid_pdrop": c.dropout,
            "attn_pdrop": c.attention_dropout,
            "embd_pdrop": c.embedding_dropout,
            "bos_token_id": c.start_token,
        }

    def tensors(self, c: DecoderConfig) -> Iterator[Stored]:
        width, hidden = Size("n_embd", c.width), Size("n_inner", c.hidden)
        yield from _layer("wte", "tokens", Size("vocab_size", c.vocab_size), width)
        yield from _layer("wpe", "positions", Size("n_positions", c.context), width)
        yield from _layer("ln_f", "norm", width, bias=True)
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
                yield from _layer(*names, *shape, bias=True, transposed=len(shape) == 2)


class Llama(Family):
    model_type, architecture, prefix = "llama", "LlamaForCausalLM", "model."
    ignored = r".*rotary_emb\.inv_freq"
    arch = "llama"

    def read(self, s: Settings) -> DecoderConfig:
        rope = s.section("rope_parameters")
        for section in ("rope_scaling", "rope_parameters"):
            scaling = s.section(section)
            if scaling.get("rope_type", scaling.get("type", "default")) != "default":
                raise s.error(section, 'is supported only with the rope_type "default"')
        for holder in (s, rope):
            holder.only("partial_rotary_factor", 1.0)
        base = s.section("rope_scaling").positive("rope_theta", s.positive("rope_theta", 1e4))
        width, heads = s.size("hidden_size", 4096), s.size("num_attention_heads", 32)
        kv_heads = s.size("num_key_value_heads", heads)
        check_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
        if s.get("head_dim", None) is None:
            check_multiple("hidden_size", width, "num_attention_heads", heads)
        return DecoderConfig(
            arch=self.arch,
            vocab_size=s.size("vocab_size", 32000),
            context=s.size("max_position_embeddings", 2048),
            layers=s.size("num_hidden_layers", 32),
            width=width,
            heads=heads,
            kv_heads=kv_heads,
            head_size=s.size("head_dim", width // heads),
            hidden=s.size("intermediate_size", 11008),
            activation=s.choice("hidden_act", "silu", _ACTIVATIONS),
            attention_bias=s.flag("attention_bias", False),
            mlp_bias=s.flag("mlp_bias", False),
            norm_bias=self.arch != "llama",
            tied=s.flag("tie_word_embeddings", False),
            eps=s.positive("rms_norm_eps", 1e-6),
            rope_base=rope.positive("rope_theta", base),
            attention_dropout=s.chance("attention_dropout", 0.0),
            start_token=next(iter(s.tokens("bos_token_id", 1)), None),
            end_tokens=s.tokens("eos_token_id", 2),
        )

    def write(self, c: DecoderConfig) -> dict[str, Any]:
        return {
            "max_position_embeddings": c.context,
            "num_hidden_layers": c.layers,
            "hidden_size": c.width,
            "num_attention_heads": c.heads,
            "num_key_value_heads": c.kv_heads,
            "head_dim": c.head_size,
            "intermediate_size": c.hidden,
            "hidden_act": _THEIR_ACTIVATIONS[c.activation],
            "attention_bias": c.attention_bias,
            "mlp_bias": c.mlp_bias,
            "rms_norm_eps": c.eps,
            "rope_theta": c.rope_base,
            "attention_dropout": c.attention_dropout,
            "bos_token_id": c.start_token,
        }

    def tensors(self, c: DecoderConfig) -> Iterator[Stored]:
        width, hidden = Size("hidden_size", c.width), Size("intermediate_size", c.hidden)
        q = Size("num_attention_heads * head_dim", c.heads * c.head_size)
        kv = Size("num_key_value_heads * head_dim", c.kv_heads * c.head_size)
        shift = self.arch != "llama"
        yield from _layer("embed_tokens", "tokens", Size("vocab_size", c.vocab_size), width)
        yield from _layer("norm", "norm", width, bias=shift)
        qkv = {"self_attn.q_proj": q, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        up = {"mlp.gate_proj": hidden, "mlp.up_proj": hidden}
        block = [
            *_layer("input_layernorm", "attention_norm", width, bias=shift),
            *_stacked(qkv, "attention.qkv", width, c.attention_bias),
            *_layer("self_attn.o_proj", "attention.out", width, q, bias=c.attention_bias),
            *_layer("post_attention_layernorm", "mlp_norm", width, bias=shift),
            *_stacked(up, "mlp.up", width, c.mlp_bias),
            *_layer("mlp.down_proj", "mlp.down", width, hidden, bias=c.mlp_bias),
        ]
        for i in range(c.layers):
            yield from _under(f"layers.{i}.", f"blocks.{i}.", block)


class Rope(Llama):
    """Llama's layout with LayerNorm. transformers has no such model, so only miniflow reads it."""

    model_type, architecture, arch = "miniflow-rope", "Decoder", "rope"


class T5Family(Family):
    model_type, architecture = "t5", "T5ForConditionalGeneration"
    ignored = r"(en|de)coder\.embed_tokens\.weight|.*EncDecAttention\.relative_attention_bias\..*"

    def read(self, s: Settings) -> T5Config:
        kinds = {name: (False, ours) for name, ours in _ACTIVATIONS.items()}
        kinds |= {f"gated-{name}": (True, ours) for name, ours in _ACTIVATIONS.items()}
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
            activation=s.choice("dense_act_fn", _THEIR_ACTIVATIONS[activation], _ACTIVATIONS),
            gated=gated,
            tied=tied,
            scale_outputs=s.flag("scale_decoder_outputs", tied),
            buckets=buckets,
            max_distance=s.size("relative_attention_max_distance", 128, buckets // 2 + 1, 2**16),
            eps=s.positive("layer_norm_epsilon", 1e-6),
            dropout=s.chance("dropout_rate", 0.1),
            start_token=s.size("decoder_start_token_id", 0, least=0, most=vocab_size - 1),
            end_tokens=s.tokens("eos_token_id", 1),
        )

    def write(self, c: T5Config) -> dict[str, Any]:
        activation = _THEIR_ACTIVATIONS[c.activation]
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
            "pad_token_id": c.start_token,
        }

    def tensors(self, c: T5Config) -> Iterator[Stored]:
        width = Size("d_model", c.width)
        table = Size("relative_attention_num_buckets", c.buckets), Size("num_heads", c.heads)
        yield from _layer("shared", "tokens", Size("vocab_size", c.vocab_size), width)
        for stack, layers in (("encoder", c.layers), ("decoder", c.decoder_layers)):
            relative = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
            yield from _layer(relative, f"{stack}.relative", *table)
            yield from _layer(f"{stack}.final_layer_norm", f"{stack}.norm", width)
            block = list(self._block(c, stack == "decoder"))
            for i in range(layers):
                yield from _under(f"{stack}.block.{i}.layer.", f"{stack}.blocks.{i}.", block)

    def _block(self, c: T5Config, in_decoder: bool) -> Iterator[Stored]:
        width, hidden = Size("d_model", c.width), Size("d_ff", c.hidden)
        inner = Size("num_heads * d_kv", c.heads * c.head_size)
        yield from _layer("0.layer_norm", "attention_norm", width)
        yield from _stacked({f"0.SelfAttention.{x}": inner for x in "qkv"}, "qkv", width, False)
        yield from _layer("0.SelfAttention.o", "out", width, inner)
        if in_decoder:
            cross_kv = {f"1.EncDecAttention.{x}": inner for x in "kv"}
            yield from _layer("1.layer_norm", "cross_norm", width)
            yield from _layer("1.EncDecAttention.q", "cross_q", inner, width)
            yield from _stacked(cross_kv, "cross_kv", width, False)
            yield from _layer("1.EncDecAttention.o", "cross_out", width, inner)
        mlp = 2 if in_decoder else 1
        up = {
            f"{mlp}.DenseReluDense.{x}": hidden for x in (["wi_0", "wi_1"] if c.gated else ["wi"])
        }
        yield from _layer(f"{mlp}.layer_norm", "mlp_norm", width)
        yield from _stacked(up, "mlp.up", width, False)
        yield from _layer(f"{mlp}.DenseReluDense.wo", "mlp.down", width, hidden)


def _under(theirs: str, ours: str, block: list[Stored]) -> Iterator[Stored]:
    return (x._replace(theirs=theirs + x.theirs, ours=ours + x.ours) for x in block)


FAMILIES = {family.model_type: family for family in (Gpt2(), Llama(), Rope(), T5Family())}


def family_of(config: DecoderConfig | T5Config) -> Family:
    if isinstance(config, T5Config):
        return FAMILIES["t5"]
    return FAMILIES["miniflow-rope" if config.arch == "rope" else config.arch]


def stored_tensors(config: DecoderConfig | T5Config, prefix: str) -> Iterator[Stored]:
    """Every tensor of a checkpoint. Lazy, so that an absurd config fails at its first tensor."""
    family = family_of(config)
    yield from (x._replace(theirs=prefix + x.theirs) for x in family.tensors(config))
    if not config.tied:
        yield Stored(HEAD, "head.weight", next(family.tensors(config)).shape)
