"""`miniflow train`: sets a run up, or takes it up again, and finishes it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import importlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import miniflow as flow
from miniflow.cli import run_folder
from miniflow.cli.corpus import (
    Corpus,
    Text,
    has_whole_tokens,
    make_tokenizer,
    token_type,
    write_tokens,
)
from miniflow.cli.generate import print_continuation
from miniflow.cli.options import choose_device
from miniflow.cli.ranks import Ranks, joined
from miniflow.cli.recipe import Recipe, new_recipe, resumed_recipe
from miniflow.cli.steps import Loss, TrainingGraph
from miniflow.cli.trainer import Trainer
from miniflow.models import Decoder, DecoderConfig, from_pretrained
from miniflow.models.files import FileError
from miniflow.models.snapshot import CHECKPOINT, read_checkpoint, restore, snapshot
from miniflow.models.tokenizer import CharTokenizer

_REPORT = "graph.html"


def train(args: argparse.Namespace) -> int:
    if args.report:  # a missing extra must stop us before an earlier run is replaced
        importlib.import_module("miniflow.tools.report")
    with joined() as ranks:
        return _train(args, ranks)


def _train(args: argparse.Namespace, ranks: Ranks) -> int:
    device, earlier = choose_device(args.device), args.resume or args.overwrite
    folder = args.out or ranks.by_leader(lambda: run_folder.default_folder(earlier))
    flow.use_deterministic_algorithms(True)
    with run_folder.claimed(folder) if ranks.leads else contextlib.nullcontext():
        resumes = ranks.by_leader(lambda: args.resume and (folder / CHECKPOINT).exists())
        trainer = (_resume if resumes else _start)(args, folder, device, ranks)
        model, recipe = trainer.model, trainer.recipe
        ranks.by_leader(lambda: run_folder.rewind(folder, trainer.metrics))
        print(
            f"{folder}: {model.config.arch} with {sum(p.numel() for p in model.parameters()):,} "
            f"parameters, {trainer.corpus.count:,} tokens, {device}, {recipe.precision}, "
            f"{recipe.mode}"
            + f", {ranks.size} ranks" * (ranks.size > 1)
            + f", from step {trainer.step}" * resumes,
            flush=True,
        )
        if args.report:
            ranks.by_leader(lambda: _write_report(trainer))
        with _caught_signals() as caught:
            finished = trainer.run(should_stop=lambda: bool(caught))
            number = max(ranks.gather(caught[0] if caught else 0))  # once the leader has saved
        if not finished:
            advice = f"continue with `miniflow train --out {folder} --resume`"
            print(f"stopped and saved at step {trainer.step}; {advice}", file=sys.stderr)
            return 128 + number
        if not ranks.leads:
            return 0
        model.save_pretrained(folder)
        run_folder.plot_losses(folder, trainer.metrics)
    _print_sample(trainer)
    return 0


def _start(args: argparse.Namespace, folder: Path, device: str, ranks: Ranks) -> Trainer:
    if not args.overwrite:
        ranks.by_leader(lambda: run_folder.check_unused(folder, args.resume))
    if args.resume:
        print(f"{folder}: has no checkpoint yet, so the run starts at step 0", file=sys.stderr)
    recipe = new_recipe(args, device)
    recipe.check_shares(ranks.size)
    text = Text(recipe.text, recipe.encoding, folder)
    flow.manual_seed(recipe.seed)
    if recipe.pretrained is None:
        model = _new_model(recipe, text, device, ranks)
    else:
        model = _pretrained_model(recipe.pretrained, recipe, device)
    corpus = _tokenise(text, model, recipe, folder, ranks)
    trainer = Trainer(model.train(), corpus, recipe, folder, text.digest, ranks)
    # Only now that nothing more can be refused does an earlier run go.
    for name in (CHECKPOINT, _REPORT) if args.overwrite else (CHECKPOINT,):
        ranks.by_leader(functools.partial((folder / name).unlink, missing_ok=True))
    return trainer


def _resume(args: argparse.Namespace, folder: Path, device: str, ranks: Ranks) -> Trainer:
    checkpoint = read_checkpoint(folder)
    recipe = resumed_recipe(args, checkpoint["recipe"])
    recipe.check_shares(ranks.size)
    if recipe.steps < checkpoint["step"]:
        raise ValueError(f"--steps {recipe.steps}: the run has made {checkpoint['step']} already")
    text = Text(recipe.text, recipe.encoding, folder)
    if text.digest != checkpoint["text_digest"]:
        before = ", ".join(checkpoint["recipe"]["text"]) or "the default text"
        raise FileError(f"{text.name}: not the --text that the run began with ({before})")
    model = restore(checkpoint, device=device)
    corpus = _tokenise(text, model, recipe, folder, ranks)
    trainer = Trainer(model, corpus, recipe, folder, text.digest, ranks)
    trainer.restore(checkpoint)
    return trainer


def _tokenise(text: Text, model: Decoder, recipe: Recipe, folder: Path, ranks: Ranks) -> Corpus:
    """Tokenises the text, unless the folder has its tokens already."""
    tokenizer = model.tokenizer
    assert tokenizer is not None
    path = folder / run_folder.tokens_name(text.digest, tokenizer)
    ranks.by_leader(lambda: None if has_whole_tokens(path) else write_tokens(text, tokenizer, path))
    try:
        corpus = Corpus(path, token_type(tokenizer), recipe.context, text.name)
    except FileError:
        if ranks.leads:
            path.unlink()
        raise
    ranks.by_leader(lambda: run_folder.drop_tokens_but(path))
    return corpus


def _new_model(recipe: Recipe, text: Text, device: str, ranks: Ranks) -> Decoder:
    tokenizer = ranks.by_leader(lambda: make_tokenizer(recipe.tokenizer, recipe.vocab_size, text))
    names = ("context", "layers", "width", "heads", "kv_heads", "dropout")
    sizes: dict[str, Any] = {name: getattr(recipe, name) for name in names}
    config = DecoderConfig.standard(recipe.arch, vocab_size=tokenizer.vocab_size, **sizes)
    model = Decoder(config, device=device)
    model.tokenizer = tokenizer
    return model


def _pretrained_model(name: str, recipe: Recipe, device: str) -> Decoder:
    """Also completes the recipe with the model's sizes."""
    model = from_pretrained(name, device=device)
    if not isinstance(model, Decoder):
        raise ValueError(f"--from {name}: only decoders (GPT-2, Llama) are fine-tuned, and not T5")
    config = model.config
    if model.tokenizer is None:
        raise FileError(f"{name}: has no tokenizer.json")
    if model.tokenizer.vocab_size > config.vocab_size:
        sizes = f"{model.tokenizer.vocab_size} tokens, and config.json only {config.vocab_size}"
        raise FileError(f"{name}: tokenizer.json has {sizes}")
    if recipe.context > config.context:
        raise ValueError(f"--context {recipe.context}: {name} takes at most {config.context}")
    recipe.context = recipe.context or min(256, config.context)
    for size in ("arch", "layers", "heads", "kv_heads", "width"):
        setattr(recipe, size, getattr(config, size))
    if (p := recipe.dropout) is not None:
        model.config = dataclasses.replace(
            config, dropout=p, attention_dropout=p, embedding_dropout=p
        )
        model = restore(snapshot(model), device=device)
    return model


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, for the loop to stop between steps. A third Ctrl-C quits."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        # One key press can arrive twice: from the terminal, and from a wrapper such as `timeout`.
        if number == signal.SIGINT and caught.count(number) >= 2:
            raise KeyboardInterrupt
        caught.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _write_report(trainer: Trainer) -> None:
    recipe, path = trainer.recipe, trainer.folder / _REPORT
    loss = Loss(trainer.model, recipe.precision)
    batch = next(trainer.corpus.batches(trainer.windows, recipe.seed, 0, trainer.device))
    TrainingGraph(loss, trainer.optimizer, recipe.accumulate).report(path, *batch)
    print(f"{path}: shows how lazy mode compiles a step", flush=True)


def _print_sample(trainer: Trainer) -> None:
    model, tokenizer = trainer.model, trainer.model.tokenizer
    assert tokenizer is not None
    prompt = tokenizer.decode(trainer.corpus.training[:8].tolist()) or "\n"
    # A very short context starts afresh every few tokens, and has little to show.
    count = min(300 if isinstance(tokenizer, CharTokenizer) else 100, 5 * model.config.context)
    print(f"\nA sample (more with `miniflow generate {trainer.folder} --prompt TEXT`):\n")
    print_continuation(model, prompt, count, temperature=0.8, seed=trainer.recipe.seed)
