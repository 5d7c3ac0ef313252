"""The settings of a training run. A flag that is left out comes from a preset or a checkpoint."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
from typing import Any

import miniflow as flow
from miniflow.models.files import from_fields

DEFAULT_SEED = 1337
DEFAULT_VOCAB_SIZE = 4096  # of a BPE tokenizer
OPTIMIZERS = ("adamw", "muon")
# nanoGPT's recipes for Tiny Shakespeare.
PRESETS: dict[str, dict[str, Any]] = {
    "nano": {"layers": 4, "heads": 4, "width": 128, "context": 64, "batch_size": 12},
    "baby": {"layers": 6, "heads": 6, "width": 384, "context": 256, "batch_size": 64},
}
PRESETS["nano"] |= {"dropout": 0.0, "steps": 2000}
PRESETS["baby"] |= {"dropout": 0.2, "steps": 5000}
FINE_TUNING: dict[str, Any] = {"batch_size": 4, "steps": 200, "lr": 1e-4, "eval_every": 50}
TEXT_CONTEXT, CHAT_CONTEXT = 256, 1024  # in fine-tuning, unless the model's context is shorter
LORA_RATE = 1e-3  # adapters start from zero, and need larger steps than whole weights
MUON_RATE = 4e-3  # for a new model; at AdamW's rate, Muon learns no faster than AdamW
_SET_BY_THE_MODEL = "preset arch layers heads kv_heads width tokenizer vocab_size".split()  # noqa: SIM905
_VOCAB_SIZES = range(256, 2**22 + 1)  # the BPE trainer allocates the whole vocabulary at once
# A resumed run may change these. Its text is checked by content, so the files may move.
_FREE_ON_RESUMING = ("text", "chat", "encoding", "steps", "mode", "eval_every", "save_every")


@dataclasses.dataclass(kw_only=True)
class Recipe:
    """A run's settings, which its checkpoint stores. Most fields are named after their flags."""

    text: list[str] = dataclasses.field(default_factory=list)
    text_field: str | None = None
    follows_links: bool = True  # False if a checkpoint lacks the field, to keep its text the same
    chat: list[str] = dataclasses.field(default_factory=list)
    date: str = ""  # the day on which the run began, for chat templates that print the date
    encoding: str | None = None
    tokenizer: str = "char"
    vocab_size: int | None = None

    pretrained: str | None = None
    preset: str | None = None
    arch: str = "rope"
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    width: int = 0
    context: int = 0  # 0 until the pretrained model is known
    dropout: float | None = None  # None keeps a pretrained model's own
    lora: int | None = None

    steps: int
    batch_size: int
    accumulate: int = 1
    optimizer: str = "adamw"
    lr: float = 1e-3
    precision: str
    seed: int = DEFAULT_SEED
    mode: str = "lazy"
    eval_every: int = 250
    save_every: int | None = None

    def learning_rate(self, step: int) -> float:
        """The rate at `step`: a linear warm-up, then a cosine decay to a tenth of the peak."""
        warmup = min(100, self.steps // 10)
        if step < warmup:
            return self.lr * (step + 1) / (warmup + 1)
        progress = (step - warmup) / (self.steps - warmup)
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * progress))

    def check(self, ranks: int) -> None:
        if self.chat and (self.text or self.text_field is not None):
            raise ValueError("a run has --chat or --text, and this one would have both")
        if self.text_field is not None and not self.text:
            raise ValueError("--text-field goes with --text")
        if self.chat and self.pretrained is None and self.tokenizer in ("char", "bpe"):
            raise ValueError("--chat needs a chat template, which comes with --from MODEL")
        if self.lora and self.pretrained is None:
            raise ValueError("--lora adapts a pretrained model, so it goes with --from MODEL")
        if self.batch_size % ranks:
            raise ValueError(
                f"--batch-size {self.batch_size}: {ranks} ranks cannot share it evenly"
            )

    def stored(self) -> dict[str, Any]:
        """The fields for a checkpoint. Paths are absolute, so a run can resume from any folder."""
        paths = {name: [*map(os.path.abspath, getattr(self, name))] for name in ("text", "chat")}
        return dataclasses.asdict(self) | paths


def new_recipe(args: argparse.Namespace, device: str) -> Recipe:
    given = _given(args)
    defaults: dict[str, Any] = {"precision": "float32"}
    if device == "cuda":
        defaults["precision"] = "bfloat16" if flow.cuda.is_bf16_supported() else "float16"
    if args.pretrained is not None:
        if clashes := [flag_of(name) for name in _SET_BY_THE_MODEL if name in given]:
            raise ValueError(f"--from brings its own model and tokenizer: drop {' '.join(clashes)}")
        rate: dict[str, Any] = {"lr": LORA_RATE} if args.lora else {}
        return Recipe(**defaults | FINE_TUNING | rate | given)
    if args.vocab_size and (args.tokenizer != "bpe" or args.vocab_size not in _VOCAB_SIZES):
        sizes = f"from {_VOCAB_SIZES[0]} to {_VOCAB_SIZES[-1]}"
        raise ValueError(f"--vocab-size goes with --tokenizer bpe, and is {sizes}")
    defaults["preset"] = preset = args.preset or ("baby" if device == "cuda" else "nano")
    if args.optimizer == "muon":
        defaults["lr"] = MUON_RATE
    recipe = Recipe(**defaults | PRESETS[preset] | given)
    recipe.kv_heads = recipe.kv_heads or recipe.heads
    return recipe


def stored_recipe(stored: dict[str, Any]) -> Recipe:
    recipe = from_fields(Recipe, {"follows_links": False} | stored)
    counts = (recipe.steps, recipe.batch_size, recipe.accumulate, recipe.eval_every, recipe.context)
    if min(counts) < 1 or recipe.optimizer not in OPTIMIZERS:
        raise ValueError("its recipe has a setting that no flag allows")
    return recipe


def resumed_recipe(args: argparse.Namespace, before: Recipe) -> Recipe:
    given, stored = _given(args), dataclasses.asdict(before)
    changes = [
        f"{flag_of(name)} {value} (it has {'none' if stored[name] is None else stored[name]})"
        for name, value in given.items()
        if name not in _FREE_ON_RESUMING and value != stored[name]
    ]
    if changes:
        raise ValueError(f"the run cannot resume with {', '.join(changes)}")
    return Recipe(**stored | given)


def _given(args: argparse.Namespace) -> dict[str, Any]:
    values = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Recipe)}
    return {name: value for name, value in values.items() if value is not None}


def flag_of(name: str) -> str:
    return "--from" if name == "pretrained" else f"--{name.replace('_', '-')}"
