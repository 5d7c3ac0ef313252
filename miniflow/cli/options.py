"""The command line."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import miniflow as flow
from miniflow.cli.run import add_run_options
from miniflow.models.configs import ARCHITECTURES

DEFAULT_SEED = 1337
OPTIMIZERS = ("adamw", "muon")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"miniflow: error: {message} (see `{self.prog} --help`)\n")


def _number(kind: type, requirement: str, test: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if test(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {requirement}, got {text!r}")

    return parse


def _text(argument: str) -> str:
    """Bytes that the locale could not read are taken as UTF-8."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


_count = _number(int, "a whole number above 0", lambda n: 0 < n < 2**31)
_natural = _number(int, "a whole number, 0 or more", lambda n: 0 <= n < 2**63)
_rate = _number(float, "a number above 0", lambda x: 0 < x < math.inf)
_heat = _number(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
_dropout = _number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
_share = _number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
_DEVICES = ("auto", "cpu", "cuda")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="miniflow", description="Train language models, and generate text.")
    parser.add_argument("--version", action="version", version=f"miniflow {flow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _train_options(commands.add_parser("train", help="train or fine-tune a model on text"))
    _generate_options(commands.add_parser("generate", help="continue a prompt"))
    _chat_options(commands.add_parser("chat", help="talk with a model, one turn a line"))
    add_run_options(commands.add_parser("run", help="run a program that is written for PyTorch"))
    listing = commands.add_parser("ops", help="list the ops, or describe one")
    listing.add_argument("name", nargs="?", metavar="NAME", help="an op's name, or a part of it")
    return parser


def _train_options(parser: argparse.ArgumentParser) -> None:
    """No option has a default here: one left out comes from the preset, or from the resumed run."""
    add = parser.add_argument_group("text").add_argument
    add(
        "--text",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="files or folders (default: Python's own documentation)",
    )
    add("--text-field", metavar="KEY", help="the files are JSON Lines, with the text in this field")
    add("--chat", nargs="+", action="extend", metavar="FILE", help="conversations, in JSON Lines")
    add("--encoding", help="of files without a byte order mark (default: UTF-8)")
    add("--tokenizer", metavar="char|bpe|NAME", help="NAME is a hub name or folder (default: char)")
    add("--vocab-size", type=_count, metavar="N", help="for bpe (default: 4096)")

    add = parser.add_argument_group("model").add_argument
    add("--from", dest="pretrained", metavar="MODEL", help="fine-tune this hub model or folder")
    add("--lora", type=_count, metavar="RANK", help="with --from, train only adapters of this rank")
    add("--preset", choices=("nano", "baby"), help="(default: nano on a CPU, baby on a GPU)")
    add("--arch", choices=ARCHITECTURES, help="(default: rope)")
    for flag in ("--layers", "--heads", "--kv-heads", "--width"):
        add(flag, type=_count, metavar="N")
    add("--context", type=_count, metavar="N", help="tokens in a window or a conversation")
    add("--dropout", type=_dropout, metavar="P")

    add = parser.add_argument_group("training").add_argument
    add("--steps", type=_count, metavar="N", help="updates in all")
    add("--optimizer", choices=OPTIMIZERS, help="(default: adamw)")
    add("--lr", type=_rate, metavar="RATE", help="the peak learning rate")
    add("--batch-size", type=_count, metavar="N", help="windows or conversations in one pass")
    add("--accumulate", type=_count, metavar="N", help="passes in one update (default: 1)")
    add("--precision", choices=("float32", "bfloat16"), help="(default: bfloat16 on a GPU)")
    add("--seed", type=_natural, metavar="N", help=f"(default: {DEFAULT_SEED})")
    add("--device", choices=_DEVICES, default="auto")
    add("--mode", choices=("lazy", "eager"), help="(default: lazy)")

    group = parser.add_argument_group("the run's folder")
    add = group.add_argument
    add("--out", type=Path, metavar="DIR", help="(default: runs/1, runs/2, ...)")
    add("--eval-every", type=_count, metavar="STEPS", help="(default: 250, or 50 with --from)")
    add("--save-every", type=_count, metavar="STEPS", help="(default: with validations)")
    add("--report", action="store_true", help="write DIR/graph.html: how lazy mode compiles a step")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue the run in DIR, or the latest in runs/")
    add("--overwrite", action="store_true", help="replace the run in DIR")


def _generate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", type=_text, required=True, metavar="TEXT")
    add("--max-new-tokens", type=_natural, default=200, metavar="N", help="(default: 200)")
    add("--temperature", type=_heat, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    _decoding_options(parser)


def _chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", type=_text, metavar="TEXT", help="the system message")
    add("--max-new-tokens", type=_natural, default=512, metavar="N", help="(default: 512 a reply)")
    add("--temperature", type=_heat, metavar="T", help="0 is greedy (default: the model's own)")
    _decoding_options(parser)


def _decoding_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run's folder, a checkpoint's folder or a hub name")
    add("--top-k", type=_natural, metavar="K", help="draw from the K likeliest tokens; 0 is all")
    add("--top-p", type=_share, metavar="P", help="draw from the likeliest that add up to P")
    add("--seed", type=_natural, default=DEFAULT_SEED, metavar="N")
    add("--device", choices=_DEVICES, default="auto")
    add("--precision", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--weights", choices=("int8",), help="keep the matrices in 8 bits")


def choose_device(name: str) -> str:
    if name == "auto":
        return "cuda" if flow.cuda.is_available() else "cpu"
    try:
        flow.empty(0, device=name)
    except RuntimeError as error:
        raise ValueError(f"--device {name}: {error}") from None
    return name
