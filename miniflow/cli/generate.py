"""`miniflow generate`: loads a model, and streams its continuation of a prompt."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

import miniflow as flow
from miniflow.cli.corpus import NO_TOKENIZER
from miniflow.cli.options import choose_device
from miniflow.models import T5, Decoder, from_pretrained


def generate(args: argparse.Namespace) -> int:
    print_continuation(load_model(args), args.prompt, args.max_new_tokens, **sampling_options(args))
    return 0


def load_model(args: argparse.Namespace) -> Decoder | T5:
    dtype, device = getattr(flow, args.precision), choose_device(args.device)
    model = from_pretrained(args.model, dtype, device, weights=args.weights)
    if model.tokenizer is None:
        raise ValueError(f"{args.model}: {NO_TOKENIZER}")
    return model


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}


def print_continuation(model: Decoder | T5, prompt: str, count: int, **sampling: Any) -> None:
    """Print the prompt, then the new text as it comes."""
    pieces = model.stream_text(prompt, count, **sampling)
    print(prompt, end="\n" if isinstance(model, T5) else "", flush=True)
    print_pieces(pieces)


def print_pieces(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print(flush=True)
