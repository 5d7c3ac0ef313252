"""The flags of each command, with their checks and their help."""

from __future__ import annotations

import argparse
import math
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import miniflow as flow
from miniflow.cli import recipe
from miniflow.cli.recipe import Recipe
from miniflow.cli.run import add_run_options
from miniflow.models.configs import ARCHITECTURES

_Add = Callable[..., object]  # the `add_argument` of a parser or of a group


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
    """Decode as UTF-8 any bytes of the argument that the locale could not decode."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


_count = _number(int, "a whole number above 0", lambda n: 0 < n < 2**31)
_natural = _number(int, "a whole number, 0 or more", lambda n: 0 <= n < 2**63)
_rate = _number(float, "a number above 0", lambda x: 0 < x < math.inf)
_temperature = _number(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
_dropout = _number(float, "a number from 0 to below 1", lambda x: 0 <= x < 1)
_share = _number(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
_PRECISIONS = ("float32", "bfloat16", "float16")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="miniflow", description="Train language models, and generate text.")
    parser.add_argument("--version", action="version", version=f"miniflow {flow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description)

    _train_options(command("train", "train or fine-tune a model on text or conversations"))
    _generate_options(command("generate", "continue a prompt"))
    _chat_options(command("chat", "talk with a model; each line of input is one turn"))
    add_run_options(command("run", "run a program that is written for PyTorch, on miniflow"))
    command("ops", "list the ops, or describe one").add_argument(
        "name",
        nargs="?",
        metavar="NAME",
        help="an op to describe, or a part of a name to search for (default: list all ops)",
    )
    return parser


def _train_options(parser: argparse.ArgumentParser) -> None:
    """The recipe's flags default to None here, so that recipe.py can tell which ones were given."""
    parser.usage = "%(prog)s [options]"
    parser.epilog, parser.formatter_class = _presets_table(), argparse.RawDescriptionHelpFormatter
    _text_options(parser.add_argument_group("text").add_argument)
    _model_options(parser.add_argument_group("model").add_argument)
    _update_options(parser.add_argument_group("training").add_argument)
    group = parser.add_argument_group("the run's folder")
    _folder_options(group.add_argument)
    add = group.add_mutually_exclusive_group().add_argument
    run = "the run in DIR, or without --out the latest run in runs/"
    add("--resume", action="store_true", help=f"continue {run}, with the settings that it had")
    add("--overwrite", action="store_true", help=f"replace {run}")


def _presets_table() -> str:
    tuning = {"context": recipe.TEXT_CONTEXT} | recipe.FINE_TUNING
    columns = recipe.PRESETS | {"--from": tuning}
    rows = [["", *columns]]
    for name in dict.fromkeys(name for column in columns.values() for name in column):
        default = getattr(Recipe, name, None) or "the model's"
        rows.append([recipe.flag_of(name), *(str(x.get(name, default)) for x in columns.values())])
    lines = ("  " + "".join(cell.ljust(14) for cell in row).rstrip() for row in rows)
    notes = (
        f"  With --from, --context is {recipe.CHAT_CONTEXT} for --chat, and at most the model's.",
        f"  --lr is {recipe.LORA_RATE} with --lora, and {recipe.MUON_RATE} for a new model with "
        "--optimizer muon.",
    )
    return "\n".join(["presets, for the flags that are left out:", *lines, "", *notes])


def _text_options(add: _Add) -> None:
    add(
        "--text",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="text files to train on, or folders of them (default: Python's own documentation)",
    )
    add("--text-field", metavar="KEY", help="read --text as JSON Lines, and train on this field")
    add(
        "--chat",
        nargs="+",
        action="extend",
        metavar="FILE",
        help="train on the replies in these conversations (JSON Lines), in place of --text",
    )
    add(
        "--encoding",
        metavar="NAME",
        help="the encoding of files that have no byte order mark (default: UTF-8)",
    )
    add(
        "--tokenizer",
        metavar="char|bpe|NAME",
        help="char makes each character a token, bpe learns a byte-level BPE from the text, and "
        f"NAME borrows the tokenizer of a hub model or folder (default: {Recipe.tokenizer})",
    )
    add(
        "--vocab-size",
        type=_count,
        metavar="N",
        help=f"the number of tokens that bpe learns (default: {recipe.DEFAULT_VOCAB_SIZE})",
    )


def _model_options(add: _Add) -> None:
    add(
        "--from",
        dest="pretrained",
        metavar="MODEL",
        help="fine-tune this pretrained model (a hub name or a folder) instead of a new one",
    )
    add(
        "--lora",
        type=_count,
        metavar="RANK",
        help="with --from, freeze the model and train LoRA adapters of this rank",
    )
    add(
        "--preset",
        choices=tuple(recipe.PRESETS),
        help="a column of the table below (default: nano on a CPU, baby on a GPU)",
    )
    add(
        "--arch",
        choices=ARCHITECTURES,
        help="the architecture: gpt2 is GPT-2 without biases; rope has rotary positions, LayerNorm "
        "and a gated GELU; llama has rotary positions, RMSNorm and a gated SiLU; modern has rotary "
        f"positions, RMSNorm, QK-norm, squared ReLU and capped logits (default: {Recipe.arch})",
    )
    sizes = {
        "--layers": "the number of transformer blocks",
        "--heads": "the number of attention heads in a block",
        "--kv-heads": "the number of key/value heads, which must divide --heads (default: --heads)",
        "--width": "the size of each token's hidden state, a multiple of --heads",
        "--context": "the tokens in a training sequence; a longer conversation is cut",
    }
    for flag, meaning in sizes.items():
        add(flag, type=_count, metavar="N", help=meaning)
    add("--dropout", type=_dropout, metavar="P", help="the dropout probability")


def _update_options(add: _Add) -> None:
    add("--steps", type=_count, metavar="N", help="the number of optimizer updates in the run")
    add(
        "--optimizer",
        choices=recipe.OPTIMIZERS,
        help="muon updates the blocks' matrices with Muon, and the other parameters with AdamW "
        f"(default: {Recipe.optimizer})",
    )
    add(
        "--lr",
        type=_rate,
        metavar="RATE",
        help="the peak learning rate, between a linear warm-up and a cosine decay",
    )
    add(
        "--batch-size",
        type=_count,
        metavar="N",
        help="the sequences or conversations in one forward pass, summed over all ranks",
    )
    add(
        "--accumulate",
        type=_count,
        metavar="N",
        help=f"the batches whose gradients make up one update (default: {Recipe.accumulate})",
    )
    add(
        "--precision",
        choices=_PRECISIONS,
        help="the dtype to compute in, by autocast; the weights stay float32 (default: float32 on "
        "a CPU; on a GPU bfloat16, or float16 if the GPU lacks bfloat16)",
    )
    add(
        "--seed",
        type=_natural,
        metavar="N",
        help=f"the seed of the initial weights, the batches and dropout (default: {Recipe.seed})",
    )
    _device_option(add)
    add(
        "--mode",
        choices=("lazy", "eager"),
        help="lazy compiles the training step and replays it, and eager runs it one op at a time "
        f"(default: {Recipe.mode})",
    )


def _folder_options(add: _Add) -> None:
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the checkpoint, the metrics and the finished model "
        "(default: the next of runs/1, runs/2, ...)",
    )
    add("--eval-every", type=_count, metavar="STEPS", help="the steps between validations")
    add(
        "--save-every",
        type=_count,
        metavar="STEPS",
        help="the steps between checkpoints (default: at validations, skipping some if saving "
        "is slow)",
    )
    add(
        "--report",
        action="store_true",
        help="also write DIR/graph.html, a page that shows how lazy mode compiles the step",
    )


def _generate_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", type=_text, required=True, metavar="TEXT", help="the text to continue")
    _decoding_options(add, tokens=200, temperature=0.8)


def _chat_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", type=_text, metavar="TEXT", help="the system message (default: the template's)")
    _decoding_options(add, tokens=512, temperature=None)


def _decoding_options(add: _Add, tokens: int, temperature: float | None) -> None:
    """Without a default temperature, the sampling flags default to the model's own settings."""
    own = "the model's own" if temperature is None else None
    add("model", metavar="MODEL", help="a run's folder, a pretrained model's folder or a hub name")
    add(
        "--max-new-tokens",
        type=_natural,
        default=tokens,
        metavar="N",
        help="end a continuation or a reply after N tokens (default: %(default)s)",
    )
    add(
        "--temperature",
        type=_temperature,
        default=temperature,
        metavar="T",
        help="divide the logits by T before sampling; 0 always takes the likeliest token "
        f"(default: {own or temperature})",
    )
    add(
        "--top-k",
        type=_natural,
        metavar="K",
        help=f"sample from the K likeliest tokens; 0 keeps them all (default: {own or 0})",
    )
    add(
        "--top-p",
        type=_share,
        metavar="P",
        help="sample from the likeliest tokens whose probabilities add up to P "
        f"(default: {own or 1})",
    )
    add(
        "--seed",
        type=_natural,
        default=recipe.DEFAULT_SEED,
        metavar="N",
        help="the seed for sampling (default: %(default)s)",
    )
    _device_option(add)
    add(
        "--precision",
        choices=_PRECISIONS,
        default="float32",
        help="the dtype of the weights and the activations (default: %(default)s)",
    )
    add(
        "--weights",
        choices=("int8",),
        help="round the weight matrices to 8 bits, so that each token reads less memory",
    )


def _device_option(add: _Add) -> None:
    add(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="where to run; auto takes a GPU if there is one (default: %(default)s)",
    )


def choose_device(name: str) -> str:
    """The device that `--device` names. For "auto", that is a GPU if one works, or the CPU."""
    wanted = "cuda" if name == "auto" else name
    try:
        flow.empty(0, device=wanted)
    except RuntimeError as error:
        if name != "auto" or flow.cuda.is_available():
            raise ValueError(f"--device {name}: {error}") from None
        if shutil.which("nvidia-smi"):  # the machine has a GPU, so say why it is not used
            print(f"using the CPU, since {error}", file=sys.stderr)
        return "cpu"
    return wanted
