"""Stores a decoder in the checkpoint of a training run, and restores it from there."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import miniflow as flow
from miniflow.models import lora
from miniflow.models.configs import DecoderConfig
from miniflow.models.decoder import Decoder
from miniflow.models.files import FileError, from_fields
from miniflow.models.tokenizer import tokenizer_from

CHECKPOINT = "checkpoint.safetensors"
# A new version needs a fixture in tests/fixtures, and the old ones must go on loading.
RUN_FORMAT = 2
_ABSENT_IN_FORMAT_1: dict[str, Any] = {"lora": None, "generation_config": {}, "source": None}


def snapshot(model: Decoder) -> dict[str, Any]:
    """The model's part of a checkpoint. The training loop adds its own keys."""
    adapter = next(iter(lora.adapters_of(model).values()), None)
    return {
        "run_format": RUN_FORMAT,
        "config": dataclasses.asdict(model.config),
        "tokenizer": model.tokenizer.files if model.tokenizer else None,
        "lora": adapter and {"rank": adapter.rank, "alpha": adapter.alpha},
        "generation_config": model.generation_config,
        "source": model._source,
        "weights": dict(model.state_dict()),
    }


def read_checkpoint(folder: Path) -> dict[str, Any]:
    path = folder / CHECKPOINT
    checkpoint = flow.load(path, map_location="cpu")
    if not isinstance(checkpoint, dict) or "run_format" not in checkpoint:
        raise FileError(f"{path}: not a checkpoint of `miniflow train`")
    if (found := checkpoint["run_format"]) not in range(1, RUN_FORMAT + 1):
        known = f"this miniflow reads 1 to {RUN_FORMAT}"
        raise FileError(f"{path}: has run format {found}, and {known}; upgrade miniflow")
    return _ABSENT_IN_FORMAT_1 | checkpoint if found == 1 else checkpoint


@contextlib.contextmanager
def blaming_checkpoint(folder: Path) -> Iterator[None]:
    """Report errors in the block as a damaged checkpoint. The block must only decode the file."""
    try:
        yield
    except MemoryError:
        raise
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = (
            f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        )
        raise FileError(f"{folder / CHECKPOINT}: damaged ({reason[:300]})") from None


def restore(checkpoint: dict[str, Any], **place: Any) -> Decoder:
    """Rebuild the decoder that `snapshot` stored."""
    config, weights = from_fields(DecoderConfig, checkpoint["config"]), checkpoint["weights"]
    # Check the sizes first, so that a damaged config cannot cause a huge allocation.
    stored = sum(x.numel() for x in weights.values())
    if config._least_parameters > stored:
        raise ValueError(f"its config needs more than the {stored} weights that it holds")
    model = Decoder(config, initialize=False, **place)
    if checkpoint["lora"]:
        model.add_lora(**checkpoint["lora"])
    model.load_state_dict(weights)
    model.generation_config = dict(checkpoint["generation_config"])
    model._source = checkpoint["source"]
    if checkpoint["tokenizer"]:
        model.tokenizer = tokenizer_from(checkpoint["tokenizer"], CHECKPOINT)
    return model
