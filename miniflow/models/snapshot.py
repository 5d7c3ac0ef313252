"""A decoder inside the checkpoint of a training run."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import miniflow as flow
from miniflow.models.configs import DecoderConfig
from miniflow.models.decoder import Decoder
from miniflow.models.files import FileError
from miniflow.models.tokenizer import tokenizer_from

CHECKPOINT = "checkpoint.safetensors"
# A new version needs a fixture in tests/fixtures, and the old ones must go on loading.
RUN_FORMAT = 1


def snapshot(model: Decoder) -> dict[str, Any]:
    """What a checkpoint holds of the model. Training adds its own keys."""
    return {
        "run_format": RUN_FORMAT,
        "config": dataclasses.asdict(model.config),
        "tokenizer": model.tokenizer.files if model.tokenizer else None,
        "weights": dict(model.state_dict()),
    }


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT
    checkpoint = flow.load(path, map_location="cpu")
    if not isinstance(checkpoint, dict) or "run_format" not in checkpoint:
        raise FileError(f"{path}: not a checkpoint of `miniflow train`")
    if checkpoint["run_format"] != RUN_FORMAT:
        found = f"has run format {checkpoint['run_format']}"
        raise FileError(f"{path}: {found}, and this miniflow reads {RUN_FORMAT}; upgrade it")
    return checkpoint


def restore(checkpoint: dict[str, Any], **place: Any) -> Decoder:
    model = Decoder(DecoderConfig(**checkpoint["config"]), initialize=False, **place)
    model.load_state_dict(checkpoint["weights"])
    if checkpoint["tokenizer"]:
        model.tokenizer = tokenizer_from(checkpoint["tokenizer"], CHECKPOINT)
    return model
