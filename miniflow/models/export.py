"""Writes a model as a Hugging Face checkpoint."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import miniflow as flow
from miniflow import Tensor
from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.families import family_of, stored_tensors
from miniflow.models.files import write_text
from miniflow.models.tokenizer import Tokenizer
from miniflow.models.weights import SINGLE
from miniflow.serialization.files import write


def their_tensors(
    config: DecoderConfig | T5Config, ours: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Our tensors under transformers' names and in its layouts, on the CPU."""
    dtype, theirs = ours["tokens.weight"].dtype, {}
    for stored in stored_tensors(config, family_of(config).prefix):
        if stored.ours.endswith(".bias") and stored.ours not in ours:  # their GPT-2 always has one
            theirs[stored.theirs] = flow.zeros(stored.shape[0].value, dtype=dtype)
        else:
            part = ours[stored.ours].detach()[stored.rows]
            theirs[stored.theirs] = (part.t() if stored.transposed else part).contiguous().cpu()
    return theirs


def export(
    folder: Path,
    config: DecoderConfig | T5Config,
    state: Mapping[str, Tensor],
    tokenizer: Tokenizer | None,
) -> None:
    family, ends = family_of(config), config.end_tokens
    arrays = {name: x.numpy() for name, x in their_tensors(config, state).items()}
    settings = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "dtype": next(iter(arrays.values())).dtype.name,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        **family.write(config),
    }
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / SINGLE, arrays, metadata={"format": "pt"})
    for name, text in tokenizer.files.items() if tokenizer else ():
        write_text(folder / name, text)
    # Last, so that a folder with a config is whole.
    write_text(folder / "config.json", json.dumps(settings, indent=2) + "\n")
