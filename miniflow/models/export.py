"""Writes a model as a Hugging Face checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import miniflow as flow
from miniflow import Tensor
from miniflow.models import lora
from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.families import family_of, settings_of, stored_tensors
from miniflow.models.files import CONFIG, GENERATION_CONFIG, FileError, write_text
from miniflow.models.tokenizer_files import SIDE_FILES
from miniflow.models.weights import INDEX, SINGLE, read_index
from miniflow.serialization.files import write

if TYPE_CHECKING:
    from miniflow.models.language_model import LanguageModel

ADAPTER, ADAPTER_CONFIG = "adapter", "adapter_config.json"
ADAPTER_FILES = (f"{ADAPTER}/adapter_model.safetensors", f"{ADAPTER}/{ADAPTER_CONFIG}")
STAGING = ".saving-"  # the start of the name of a folder that is being written
# While a folder has this file, its run's checkpoint is newer than its exported model.
UNFINISHED = ".unfinished"


def export(folder: Path, model: LanguageModel) -> None:
    """Save the model in `folder`. All new files are written before any old file is replaced."""
    check_no_adapter(folder)
    config = _present_config(model)
    tensors = {SINGLE: their_tensors(config, lora.merged_state(model))}
    settings = settings_of(config, family_of(config))
    settings["dtype"] = next(iter(tensors[SINGLE].values())).numpy().dtype.name
    texts = dict(model.tokenizer.files) if model.tokenizer else {}
    if adapters := list(lora.adapters_of(model).values()):
        # If the merged model overwrites its own base model, the adapter must not name this folder
        # as its base, or peft would add the adapter a second time.
        is_replaced = model._source == str(folder.resolve())
        tensors[ADAPTER_FILES[0]] = lora.peft_tensors(adapters)
        base_model = None if is_replaced else model._source
        texts[ADAPTER_FILES[1]] = _json(lora.peft_settings(adapters, base_model))
    texts[GENERATION_CONFIG] = _json(_generation_settings(model, settings))
    texts[CONFIG] = _json(settings)  # last, so that a new folder with a config is complete

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
        staged = {name: Path(staging, str(i)) for i, name in enumerate([*tensors, *texts])}
        for name, members in tensors.items():
            arrays = {key: x.contiguous().cpu().numpy() for key, x in members.items()}
            write(staged[name], arrays, metadata={"format": "pt"})
        for name, text in texts.items():
            write_text(staged[name], text)
        for name in staged:
            (folder / name).parent.mkdir(exist_ok=True)
        for name, path in staged.items():
            path.replace(folder / name)
    for path in _outdated(folder, model):
        if path.relative_to(folder).as_posix() not in staged:
            path.unlink(missing_ok=True)


def check_no_adapter(folder: Path) -> None:
    """Raise if the folder holds a peft adapter instead of a whole model."""
    if (path := folder / ADAPTER_CONFIG).exists():
        raise FileError(
            f"{path}: this folder holds a peft adapter, which transformers adds to a model; "
            "miniflow needs the folder of a whole model, such as the merged one"
        )


def _outdated(folder: Path, model: LanguageModel) -> list[Path]:
    """Files that an earlier model may have left, and that a reader could take for this model's."""
    paths = []
    with contextlib.suppress(FileError):
        shards = {name for name in read_index(folder).values() if name.endswith(".safetensors")}
        paths += [folder / name for name in (*shards, INDEX)]
    if model.tokenizer:
        paths += [path for pattern in SIDE_FILES for path in folder.glob(pattern)]
    return [*paths, folder / UNFINISHED]


def _present_config(model: LanguageModel) -> DecoderConfig | T5Config:
    """The config, updated to match the weights: users may have added tokens or untied the head."""
    tokens, head = (getattr(layer, "weight", None) for layer in (model.tokens, model.head))
    vocab_size = model.config.vocab_size if tokens is None else len(tokens)
    return dataclasses.replace(model.config, vocab_size=vocab_size, tied=head is tokens)


def _generation_settings(model: LanguageModel, settings: dict[str, Any]) -> dict[str, Any]:
    keys = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
    tokens = {key: settings[key] for key in keys if settings.get(key) is not None}
    return tokens | model.generation_config


def _json(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"


def their_tensors(
    config: DecoderConfig | T5Config, ours: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Our tensors under transformers' names and in its layouts, on the CPU."""
    plan = list(stored_tensors(config, family_of(config).prefix))
    # Where we stack several of their tensors in one, the last part's end is the number of rows.
    shapes = {x.ours: (x.rows.stop, *(size.value for size in x.shape[1:])) for x in plan}
    _check_tensors(ours, shapes | {"head.weight": shapes["tokens.weight"]})
    dtype, theirs = ours["tokens.weight"].dtype, {}
    for stored in plan:
        if stored.ours not in ours:  # a bias that the family always has
            theirs[stored.theirs] = flow.zeros(stored.shape[0].value, dtype=dtype)
        else:
            part = ours[stored.ours].detach()[stored.rows]
            theirs[stored.theirs] = (part.t() if stored.transposed else part).contiguous().cpu()
    return theirs


def _check_tensors(ours: Mapping[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    if stray := [name for name in ours if name not in shapes]:
        names = ", ".join(stray[:4]) + f" and {len(stray) - 4} more" * (len(stray) > 4)
        raise ValueError(
            f"save_pretrained: the checkpoint has no place for {names}; "
            "flow.save(model.state_dict(), path) keeps every tensor"
        )
    for name, shape in shapes.items():
        if name in ours and ours[name].shape != shape:
            got = tuple(ours[name].shape)
            raise ValueError(f"save_pretrained: {name} must have the shape {shape}, got {got}")
        if name not in ours and not name.endswith(".bias") and name != "head.weight":
            raise ValueError(f"save_pretrained: the model has no {name}, which its config needs")
