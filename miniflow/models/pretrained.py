"""Loads a Hugging Face checkpoint, checking everything before the model is allocated."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path

import miniflow as flow
from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.decoder import Decoder
from miniflow.models.families import FAMILIES, HEAD, Stored, family_of, stored_tensors
from miniflow.models.files import FileError, Settings, find_folder, read_json
from miniflow.models.snapshot import CHECKPOINT, read_checkpoint, restore
from miniflow.models.t5 import T5
from miniflow.models.tokenizer import MAIN_FILE, SIDE_FILES, read_tokenizer
from miniflow.models.weights import INDEX, SINGLE, Weights

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, MAIN_FILE, *SIDE_FILES)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    dtype: flow.dtype | None = None,
    device: str | flow.device | None = None,
) -> Decoder | T5:
    """A GPT-2, Llama or T5 model in eval mode: by default float32, on the CPU.

    Takes a name on the Hugging Face hub, a checkpoint's folder, or a folder of `miniflow train`.
    """
    if dtype is not None and not (isinstance(dtype, flow.dtype) and dtype.is_floating_point):
        raise TypeError(f"from_pretrained: dtype must be a floating dtype, got {dtype!r}")
    folder = find_folder(name_or_folder, *_SMALL_FILES)
    if (folder / CHECKPOINT).exists() and not (folder / CONFIG).exists():  # an unfinished run
        return restore(read_checkpoint(folder), device=device, dtype=dtype).eval()
    config = read_config(folder)  # a model that we cannot run is refused before its download
    weights = Weights(find_folder(name_or_folder, SINGLE, "model-*.safetensors"))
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
    model.tokenizer = tokenizer
    return model.eval()


def read_config(folder: Path) -> DecoderConfig | T5Config:
    settings = Settings(read_json(folder / CONFIG), folder / CONFIG)
    family = settings.choice("model_type", None, FAMILIES)
    settings.only("quantization_config", None)
    if settings.flag("use_sliding_window", True):
        settings.only("sliding_window", None)
    try:
        config = family.read(settings)
    except FileError:
        raise
    except ValueError as error:  # sizes that contradict each other
        raise FileError(f"{settings.path}: {error}") from None
    if (path := folder / GENERATION_CONFIG).exists():
        ends = Settings(read_json(path), path).tokens("eos_token_id", None)
        config = dataclasses.replace(config, end_tokens=ends or config.end_tokens)
    return config


def _match(
    config: DecoderConfig | T5Config, weights: Weights, config_path: Path
) -> tuple[DecoderConfig | T5Config, list[Stored]]:
    """The config as the weights bear it out, and where each of them goes."""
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
