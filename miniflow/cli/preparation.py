"""Builds a run's model and data, from the flags or from the run's checkpoint."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import functools
import sys
from pathlib import Path
from typing import Any

import psutil

import miniflow as flow
from miniflow.cli import run_folder
from miniflow.cli.conversations import Conversations
from miniflow.cli.corpus import (
    NO_TOKENIZER,
    Corpus,
    Text,
    has_whole_tokens,
    make_tokenizer,
    special_tokens,
    token_type,
    write_tokens,
)
from miniflow.cli.packing import PackedCorpus, tokenise
from miniflow.cli.ranks import Ranks
from miniflow.cli.recipe import (
    CHAT_CONTEXT,
    TEXT_CONTEXT,
    Recipe,
    new_recipe,
    resumed_recipe,
    stored_recipe,
)
from miniflow.cli.trainer import Trainer
from miniflow.models import Decoder, DecoderConfig, from_pretrained
from miniflow.models.chat_template import ChatTemplate
from miniflow.models.files import FileError, from_fields
from miniflow.models.snapshot import blaming_checkpoint, read_checkpoint, restore, snapshot

Source = Text | Conversations


def start(args: argparse.Namespace, folder: Path, device: str, ranks: Ranks) -> Trainer:
    if not args.overwrite:
        ranks.by_leader(lambda: run_folder.check_unused(folder, args.resume))
    if args.resume:
        print(f"{folder}: has no checkpoint yet, so the run starts at step 0", file=sys.stderr)
    recipe = new_recipe(args, device)
    recipe.check(ranks.size)
    if recipe.chat:
        recipe.date = ranks.by_leader(lambda: datetime.date.today().isoformat())
    source = _read_source(recipe, folder)
    flow.manual_seed(recipe.seed)
    if recipe.pretrained is None:
        model = _new_model(recipe, source, device, ranks)
    else:
        model = _pretrained_model(recipe.pretrained, recipe, device)
    return _trainer(model.train(), source, recipe, folder, ranks)


def resume(args: argparse.Namespace, folder: Path, device: str, ranks: Ranks) -> Trainer:
    checkpoint = read_checkpoint(folder)
    with blaming_checkpoint(folder):
        before = stored_recipe(checkpoint["recipe"])
        step = from_fields(int, checkpoint["step"], "step")
        digest = from_fields(str, checkpoint["text_digest"], "text_digest")
    recipe = resumed_recipe(args, before)
    recipe.check(ranks.size)
    if recipe.steps < step:
        raise ValueError(f"--steps {recipe.steps}: the run has made {step} already")
    source = _read_source(recipe, folder)
    if source.digest != digest:
        flag = "--chat" if before.chat else "--text"
        paths = ", ".join(before.chat or before.text) or "the default text"
        raise FileError(f"{source.name}: not the {flag} that the run began with ({paths})")
    with blaming_checkpoint(folder):
        model = restore(checkpoint, device=device)
        if model.tokenizer is None:
            raise KeyError("tokenizer")
    trainer = _trainer(model, source, recipe, folder, ranks)
    with blaming_checkpoint(folder):
        trainer.restore(checkpoint)
    return trainer


def _read_source(recipe: Recipe, folder: Path) -> Source:
    if recipe.chat:
        return Conversations(recipe.chat, recipe.encoding, folder)
    return Text(recipe.text, recipe.encoding, folder, recipe.text_field, recipe.follows_links)


def _trainer(model: Decoder, source: Source, recipe: Recipe, folder: Path, ranks: Ranks) -> Trainer:
    corpus: Corpus | PackedCorpus
    if isinstance(source, Text):
        _check_batch(model, recipe, recipe.context)
        corpus = _tokenise(source, model, recipe, folder, ranks)
    else:
        corpus = _pack(source, model, recipe, ranks)
        _check_batch(model, recipe, corpus.mean_length)
    return Trainer(model, corpus, recipe, folder, source.digest, ranks)


def _check_batch(model: Decoder, recipe: Recipe, length: float) -> None:
    """Check that the host has room for a batch's ids, and without a GPU for its activations."""
    c, is_on_host = model.config, model.head.weight.device.type == "cpu"
    per_token = 64 * recipe.accumulate + 16 * c.layers * c.width * is_on_host
    _check_memory(
        recipe.batch_size * length * per_token, "--batch-size, --accumulate and --context"
    )


def _check_memory(least: float, flags: str) -> None:
    """Refuse sizes that cannot fit in memory now, before the system kills the run much later."""
    if least > (memory := psutil.virtual_memory().total):
        sizes = f"over {least / 2**30:,.0f} GiB of memory, and there are {memory / 2**30:,.0f}"
        raise MemoryError(f"{flags} ask for {sizes}")


def _tokenise(text: Text, model: Decoder, recipe: Recipe, folder: Path, ranks: Ranks) -> Corpus:
    """Tokenises the text, unless the folder has its tokens already."""
    tokenizer = model.tokenizer
    assert tokenizer is not None
    path = folder / run_folder.tokens_name(text.digest, tokenizer)
    if is_new := not ranks.by_leader(lambda: has_whole_tokens(path)):
        ranks.by_leader(lambda: write_tokens(text, tokenizer, path))
    mapped = functools.partial(Corpus, path, token_type(tokenizer), recipe.context, text.name)
    try:
        if tokenizer.vocab_size > model.config.vocab_size:
            # No mapping may outlive this line, since Windows cannot remove a mapped file.
            _check_tokens(mapped().largest_token(), model, text.name)
        return mapped()
    except FileError:
        if ranks.leads and is_new:
            path.unlink()
        raise


def _check_tokens(largest: int, model: Decoder, name: str) -> None:
    if largest >= (size := model.config.vocab_size):
        raise FileError(f"{name}: holds the added token {largest}, and the model has only {size}")


def _pack(source: Conversations, model: Decoder, recipe: Recipe, ranks: Ranks) -> PackedCorpus:
    """Tokenise the conversations, and add the template's end token to the model's end tokens."""
    try:
        date = datetime.datetime.fromisoformat(recipe.date)
        template = ChatTemplate(model.tokenizer, model.config.end_tokens, date)
    except ValueError as error:
        raise ValueError(f"{recipe.pretrained or recipe.tokenizer}: {error}") from None
    model.config = dataclasses.replace(model.config, end_tokens=template.end_tokens)
    examples, report = tokenise(source, template, recipe.context)
    _check_tokens(max(int(example.tokens.max()) for example in examples), model, source.name)
    corpus = PackedCorpus(examples, recipe.accumulate * ranks.size, not model.config.window)
    few = "too few to hold any out, so validation uses them too"
    print(f"{source.name}: {report}; {f'{corpus.held_out} held out' if corpus.held_out else few}")
    return corpus


def _new_model(recipe: Recipe, source: Source, device: str, ranks: Ranks) -> Decoder:
    text: Any = source  # only "char" and "bpe" read it, and neither goes with --chat
    tokenizer = ranks.by_leader(lambda: make_tokenizer(recipe.tokenizer, recipe.vocab_size, text))
    names = ("context", "layers", "width", "heads", "kv_heads", "dropout")
    fields: dict[str, Any] = {name: getattr(recipe, name) for name in names}
    if recipe.tokenizer not in ("char", "bpe"):
        fields |= special_tokens(recipe.tokenizer, tokenizer)
    config = DecoderConfig.standard(recipe.arch, vocab_size=tokenizer.vocab_size, **fields)
    # A weight takes at least 12 bytes: itself, its gradient, and one number of optimizer state.
    _check_memory(12 * config._least_parameters, "--layers, --width and --context")
    model = Decoder(config, device=device)
    model.tokenizer = tokenizer
    return model


def _pretrained_model(name: str, recipe: Recipe, device: str) -> Decoder:
    """Load the model to fine-tune, and copy its sizes into the recipe."""
    model = from_pretrained(name, device=device)
    if not isinstance(model, Decoder):
        raise ValueError(f"--from {name}: only decoders are fine-tuned, and not T5")
    config = model.config
    if model.tokenizer is None:
        raise FileError(f"{name}: {NO_TOKENIZER}")
    # The tokenizer may have added tokens that the embedding lacks, such as Gemma's image token.
    # They are an error only if the text uses one, which `_check_tokens` finds.
    beyond = range(config.vocab_size, model.tokenizer.vocab_size)
    if not all(map(model.tokenizer.is_added, beyond)):
        sizes = f"{model.tokenizer.vocab_size} tokens, and config.json only {config.vocab_size}"
        raise FileError(f"{name}: tokenizer.json has {sizes}")
    if recipe.context > config.context:
        raise ValueError(f"--context {recipe.context}: {name} takes at most {config.context}")
    usual = CHAT_CONTEXT if recipe.chat else TEXT_CONTEXT
    recipe.context = recipe.context or min(usual, config.context)
    for size in ("arch", "layers", "heads", "kv_heads", "width"):
        setattr(recipe, size, getattr(config, size))
    if (p := recipe.dropout) is not None:
        model.config = dataclasses.replace(
            config, dropout=p, attention_dropout=p, embedding_dropout=p
        )
        model = restore(snapshot(model), device=device)
    return model.add_lora(recipe.lora) if recipe.lora else model
