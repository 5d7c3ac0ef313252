"""Translates configs and tensor names between miniflow and each family of Hugging Face models."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.families.family import HEAD, Family, Stored
from miniflow.models.families.gpt2 import Gpt2
from miniflow.models.families.llama import Llama
from miniflow.models.families.t5 import T5Family
from miniflow.models.families.variants import Gemma3, Mistral, Own, Qwen2, Qwen3, Rope, SmolLM3
from miniflow.models.files import CONFIG, FileError, Settings

_ROTARY = (Llama(), Mistral(), Qwen2(), Qwen3(), SmolLM3(), Gemma3(), Rope(), Own())
FAMILIES = {family.model_type: family for family in (Gpt2(), *_ROTARY, T5Family())}
# Keys that transformers acts on in every family, with the one value of each that we support.
_FIXED: dict[str, Any] = {
    "quantization_config": None,
    "is_causal": True,
    "per_layer_config": {},
    "attention_chunk_size": None,
    "pruned_heads": {},
    "transformers_weights": None,
}
# A checkpoint need not keep these fields, because they do not affect a trained model's results.
_NOT_KEPT = ("dropout", "embedding_dropout", "model_type")


def config_from(settings: Settings) -> DecoderConfig | T5Config:
    """Our config for the contents of a config.json."""
    family = settings.choice("model_type", None, FAMILIES)
    for key, supported in _FIXED.items():
        settings.only(key, supported)
    given = settings.values
    renamed = {key: given[alias] for alias, key in family.aliases if given.get(alias) is not None}
    try:
        return family.read(Settings(given | renamed, settings.path))
    except FileError:
        raise
    except ValueError as error:  # sizes that contradict each other
        raise FileError(f"{settings.path}: {error}") from None


def settings_of(config: DecoderConfig | T5Config, family: Family) -> dict[str, Any]:
    """The contents of the config.json that describes `config` as a model of `family`."""
    ends = config.end_tokens
    return {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "eos_token_id": ends[0] if len(ends) == 1 else list(ends) or None,
        "pad_token_id": config.pad_token,
        **family.write(config),
    }


def family_of(config: DecoderConfig | T5Config) -> Family:
    """The family to save a config as, which must be able to express all of the config.

    The family that the config came from is preferred, and then the first family that fits.
    """
    if isinstance(config, T5Config):
        return FAMILIES["t5"]
    if config.arch == "gpt2":
        if lost := _lost_fields(config, FAMILIES["gpt2"]):
            raise ValueError(f"a checkpoint of gpt2 has no place for {', '.join(lost)}")
        return FAMILIES["gpt2"]
    *candidates, own = _ROTARY
    candidates.sort(key=lambda family: family.model_type != config.model_type)
    return next((family for family in candidates if not _lost_fields(config, family)), own)


def _lost_fields(config: DecoderConfig, family: Family) -> list[str]:
    """The config's fields that would change if it were saved as `family` and loaded again.

    Gaining a bias does not count as a change, because the new bias is saved as zeros.
    """
    try:
        again = family.read(Settings(settings_of(config, family), Path(CONFIG)))
    except FileError as error:
        return [str(error)]
    ours = dataclasses.asdict(config) | {"end_tokens": tuple(config.end_tokens)}
    unused = ["rope_base"] * (config.arch == "gpt2") + ["norm_bias"] * config._has_rms_norms
    return [
        name
        for name, value in dataclasses.asdict(again).items()
        if value != ours[name]
        and name not in (*_NOT_KEPT, *unused)
        and not (name.endswith("_bias") and value)
    ]


def stored_tensors(config: DecoderConfig | T5Config, prefix: str) -> Iterator[Stored]:
    """Yield a `Stored` for every tensor that the config's checkpoint has.

    This is a generator, so that a config with an absurd number of layers fails at its first bad
    tensor, before all the tensors are listed.
    """
    family = family_of(config)
    yield from (x._replace(theirs=prefix + x.theirs) for x in family.tensors(config))
    if not config.tied:
        yield Stored(HEAD, "head.weight", next(family.tensors(config)).shape)
