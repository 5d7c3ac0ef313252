"""`miniflow train`: starts or resumes a run, trains it, and exports the finished model."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import miniflow as flow
from miniflow.cli import preparation, run_folder
from miniflow.cli.generate import print_continuation, print_pieces
from miniflow.cli.options import choose_device
from miniflow.cli.packing import PackedCorpus
from miniflow.cli.ranks import Ranks, joined
from miniflow.cli.steps import TrainingGraph, make_loss
from miniflow.cli.trainer import Trainer
from miniflow.models.export import check_no_adapter
from miniflow.models.snapshot import CHECKPOINT
from miniflow.models.tokenizer import CharTokenizer


def train(args: argparse.Namespace) -> int:
    if args.report:  # a missing extra must stop us before any work is done
        importlib.import_module("miniflow.tools.report")
    with joined() as ranks:
        return _train(args, ranks)


def _train(args: argparse.Namespace, ranks: Ranks) -> int:
    device, earlier = choose_device(args.device), args.resume or args.overwrite
    folder = args.out or ranks.by_leader(lambda: run_folder.default_folder(earlier))
    flow.use_deterministic_algorithms(True)
    with run_folder.claimed(folder) if ranks.leads else contextlib.nullcontext():
        check_no_adapter(folder)
        resumes = ranks.by_leader(lambda: args.resume and (folder / CHECKPOINT).exists())
        prepare = preparation.resume if resumes else preparation.start
        trainer = prepare(args, folder, device, ranks)
        if args.overwrite:
            trainer.earlier_run = ranks.by_leader(lambda: run_folder.records(folder, args.report))
        if not trainer.earlier_run:
            ranks.by_leader(trainer.take_the_folder)
        print(_summary(trainer) + f", from step {trainer.step}" * resumes, flush=True)
        if args.report:
            ranks.by_leader(lambda: _write_report(trainer))
        with _caught_signals() as caught:
            finished = trainer.run(should_stop=lambda: bool(caught))
            number = max(ranks.gather(caught[0] if caught else 0))  # waits for the leader's save
        if not finished:
            advice = f"continue with `miniflow train --out {_quoted(folder)} --resume`"
            print(f"stopped and saved at step {trainer.step}; {advice}", file=sys.stderr)
            return 128 + number
        if not ranks.leads:
            return 0
        trainer.model.save_pretrained(folder)
        if not trainer.recipe.lora:
            run_folder.drop_adapter(folder)
        run_folder.plot_losses(folder, trainer.metrics)
    _print_sample(trainer)
    return 0


def _summary(trainer: Trainer) -> str:
    model, recipe, ranks = trainer.model, trainer.recipe, trainer.ranks.size
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
    size = f"{frozen or trained:,} parameters" + f" and {trained:,} in adapters" * bool(frozen)
    return (
        f"{trainer.folder}: {model.config.model_type or model.config.arch} with {size}, "
        f"{trainer.corpus.count:,} tokens, {trainer.device}, {recipe.precision}, {recipe.mode}"
        + f", {ranks} ranks"
        * (ranks > 1)
    )


def _quoted(folder: Path) -> str:
    """The folder's name, quoted for a shell, and with "./" in front if it looks like a flag."""
    name = "./" * str(folder).startswith("-") + folder.as_posix()
    is_plain = shlex.quote(name) == name
    # Double quotes are the only kind that both of Windows's shells know.
    return f'"{name}"' if sys.platform == "win32" and not is_plain else shlex.quote(name)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Record Ctrl-C and SIGTERM, so that the loop can stop between steps. A third Ctrl-C quits."""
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
    recipe, path = trainer.recipe, trainer.folder / run_folder.REPORT
    batch = next(trainer.corpus.batches(trainer.windows, recipe.seed, 0, trainer.device))
    graph = TrainingGraph(make_loss(trainer.model, recipe), trainer.optimizer, recipe.accumulate)
    graph.set_grad_scaler(trainer.scaler)
    graph.report(path, *trainer.ranks.share(batch))
    print(f"{path}: shows how lazy mode compiles a step", flush=True)


def _print_sample(trainer: Trainer) -> None:
    model, tokenizer, folder = trainer.model, trainer.model.tokenizer, _quoted(trainer.folder)
    assert tokenizer is not None
    if trainer.recipe.lora:
        model.merge_lora()
    # A model with a very short context soon forgets its own text, so it gets a shorter sample.
    count = min(300 if isinstance(tokenizer, CharTokenizer) else 100, 5 * model.config.context)
    if isinstance(trainer.corpus, PackedCorpus):
        example = trainer.corpus.validation[0]
        ids = example.tokens[: example.picks[0] + 1].tolist()
        print(
            f"\nA sample (more with `miniflow chat {folder}`):\n\n{tokenizer.decode(ids)}", end=""
        )
        tokens = (token for (token,) in model.stream([ids], count, temperature=0))
        print_pieces(tokenizer.continue_text(ids, (x for x in tokens if x is not None)))
    else:
        prompt = tokenizer.decode(trainer.corpus.training[:8].tolist()) or "\n"
        print(f"\nA sample (more with `miniflow generate {folder} --prompt TEXT`):\n")
        print_continuation(model, prompt, count, temperature=0.8, seed=trainer.recipe.seed)
