"""Loads a Hugging Face checkpoint, checking everything before the model is allocated."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import miniflow as flow
from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.decoder import Decoder
from miniflow.models.export import ADAPTER_CONFIG, UNFINISHED, check_no_adapter
from miniflow.models.families import HEAD, Stored, config_from, family_of, stored_tensors
from miniflow.models.files import (
    CONFIG,
    GENERATION_CONFIG,
    FileError,
    Settings,
    find_folder,
    read_json,
)
from miniflow.models.quantized import quantize
from miniflow.models.snapshot import CHECKPOINT, blaming_checkpoint, read_checkpoint, restore
from miniflow.models.t5 import T5
from miniflow.models.tokenizer import read_tokenizer
from miniflow.models.tokenizer_files import TOKENIZER_FILES
from miniflow.models.weights import Weights, find_weights

_SMALL_FILES = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, *TOKENIZER_FILES)
# Older checkpoints have no generation_config.json, and keep these settings in config.json.
_SAMPLING_KEYS = {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams"}
_SAMPLING_KEYS |= {"no_repeat_ngram_size", "length_penalty", "min_length", "max_length"}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: flow.dtype | None = None,
    device: str | flow.device | None = None,
    *,
    weights: str | None = None,
) -> Decoder | T5:
    """Load a `Decoder` or `T5` model, in eval mode and by default in float32 on the CPU.

    `name_or_folder` is a name on the Hugging Face hub, a checkpoint's folder, or a folder written
    by `miniflow train`. `weights="int8"` keeps the matrices in 8 bits, for inference.
    """
    if weights not in (None, "int8"):
        raise ValueError(f'from_pretrained: weights must be None or "int8", got {weights!r}')
    if dtype is not None and not (isinstance(dtype, flow.dtype) and dtype.is_floating_point):
        raise TypeError(f"from_pretrained: dtype must be a floating dtype, got {dtype!r}")
    if weights is None:
        return _load(name_or_folder, dtype, device)
    device = flow.empty(0, device=device).device
    # Quantise on the CPU, so that the device never has to hold the unquantised matrices.
    model = _load(name_or_folder, dtype, "cpu")
    quantize(model)
    return model.to(device)


def _load(
    name_or_folder: str | os.PathLike[str],
    dtype: flow.dtype | None,
    device: str | flow.device | None,
) -> Decoder | T5:
    folder = find_folder(name_or_folder, *_SMALL_FILES)
    check_no_adapter(folder)
    is_finished = (folder / CONFIG).exists() and not (folder / UNFINISHED).exists()
    if (folder / CHECKPOINT).exists() and not is_finished:
        return _unfinished_model(folder, device=device, dtype=dtype).eval()
    # The config is read first, so that an unsupported model is refused before its weights download.
    config, generation_config = read_config(folder)
    weights = Weights(find_weights(name_or_folder))
    config, plan = _match(config, weights, folder / CONFIG)
    tokenizer = read_tokenizer(folder)

    model: Decoder | T5
    if isinstance(config, T5Config):
        model = T5(config, device=device, dtype=dtype)
    else:
        model = Decoder(config, initialize=False, device=device, dtype=dtype)
    state = model.state_dict()
    for stored in plan:
        values = weights.read(stored.theirs).to(model.head.weight.device)
        state[stored.ours][stored.rows].copy_(values.t() if stored.transposed else values)
    model.tokenizer, model.generation_config = tokenizer, generation_config
    is_local = folder == Path(name_or_folder).expanduser()
    model._source = str(folder.resolve()) if is_local else os.fspath(name_or_folder)
    return model.eval()


def _unfinished_model(folder: Path, **place: Any) -> Decoder:
    """Load the model from the checkpoint of a training run that has not finished."""
    checkpoint = read_checkpoint(folder)
    flow.empty(0, **place)  # fail on a missing device here, so the checkpoint is not blamed
    with blaming_checkpoint(folder):
        model = restore(checkpoint, **place)
    model._source = None  # the folder cannot serve as a base model, because training changes it
    return model.merge_lora() if checkpoint["lora"] else model


def read_config(folder: Path) -> tuple[DecoderConfig | T5Config, dict[str, Any]]:
    """Return the model's config and its generation settings.

    The start and end tokens of generation_config.json move into the config.
    """
    values = read_json(folder / CONFIG)
    config = config_from(Settings(values, folder / CONFIG))
    if not (path := folder / GENERATION_CONFIG).exists():
        return config, {k: x for k, x in values.items() if k in _SAMPLING_KEYS and x is not None}
    settings = Settings(read_json(path), path)
    start_key = "decoder_start_token_id" if isinstance(config, T5Config) else "bos_token_id"
    ends = settings.tokens("eos_token_id", None) or config.end_tokens
    tokens: dict[str, Any] = {"end_tokens": ends}
    if settings.token(start_key, None) not in (None, config.start_token):
        tokens["start_token"] = settings.size(start_key, None, least=0, most=config.vocab_size - 1)
    config = dataclasses.replace(config, **tokens)
    taken = [start_key, "eos_token_id", "_from_model_config", "transformers_version"]
    taken += ["pad_token_id"] * (settings.token("pad_token_id", None) == config.pad_token)
    return config, {key: value for key, value in settings.values.items() if key not in taken}


def _match(
    config: DecoderConfig | T5Config, weights: Weights, config_path: Path
) -> tuple[DecoderConfig | T5Config, list[Stored]]:
    """Check the weights against the config, and list where each stored tensor goes.

    Also returns the config, which is untied if the checkpoint has a different weight for the head.
    """
    family, names = family_of(config), set(weights.files)
    prefix = family.prefix if any(name.startswith(family.prefix) for name in names) else ""
    plan = []
    for stored in stored_tensors(config, prefix):
        if config.tied and stored.ours == "tokens.weight" and stored.theirs not in names:
            stored = stored._replace(theirs=HEAD) if HEAD in names else stored
        if stored.theirs not in names:
            wanted = f"{CONFIG} asks for ({_depth(config)}, tie_word_embeddings {config.tied})"
            raise FileError(f"{weights.path}: has no {stored.theirs}, which {wanted}")
        _check_shape(stored, weights, config_path)
        plan.append(stored)
    names -= {stored.theirs for stored in plan}
    if HEAD in names:
        # Some configs claim a tie that the weights do not have, so the weights decide.
        names.remove(HEAD)
        head = plan[0]._replace(theirs=HEAD, ours="head.weight")
        _check_shape(head, weights, config_path)
        if not flow.equal(weights.read(HEAD).float(), weights.read(plan[0].theirs).float()):
            config, plan = dataclasses.replace(config, tied=False), [*plan, head]
    for name in sorted(names):
        if not re.fullmatch(family.ignored, name):
            model = f"the {family.model_type} model of {CONFIG} ({_depth(config)})"
            raise FileError(f"{weights.files[name].name}: {name} has no place in {model}")
    return config, plan


def _depth(config: DecoderConfig | T5Config) -> str:
    if isinstance(config, T5Config):
        return f"num_layers {config.layers}, num_decoder_layers {config.decoder_layers}"
    return f"{'n_layer' if config.arch == 'gpt2' else 'num_hidden_layers'} {config.layers}"


def _check_shape(stored: Stored, weights: Weights, config_path: Path) -> None:
    found = weights.shape(stored.theirs)
    wanted = stored.shape[::-1] if stored.transposed else stored.shape
    if found != tuple(size.value for size in wanted):
        sizes = ", ".join(f"{size.key} = {size.value}" for size in wanted)
        file = Path(weights.files[stored.theirs].name).name
        raise FileError(
            f"{config_path}: gives {stored.theirs} the shape [{sizes}], but {file} has {[*found]}"
        )
