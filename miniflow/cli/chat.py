"""`miniflow chat`: reads the user's turns from stdin, and streams the model's replies."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from miniflow.cli.generate import load_model, print_pieces, sampling_options
from miniflow.models import Chat


def chat(args: argparse.Namespace) -> int:
    model: Any = load_model(args)
    is_typed = sys.stdin.isatty()
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = _show_note
        try:
            conversation = Chat(model, args.system, **sampling_options(args))
        except ValueError as error:
            raise ValueError(f"{args.model}: {error}") from None
        for number, line in enumerate(_typed_lines() if is_typed else _piped_lines(), 1):
            if not line.strip():
                continue
            try:
                print_pieces(conversation.stream(line, args.max_new_tokens))
            except ValueError as error:
                if not is_typed:
                    raise ValueError(f"line {number} of the input: {error}") from None
                _show_note(error)  # the conversation is not lost over one bad turn
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                print()
    return 0


def _show_note(message: object, *details: Any, **more: Any) -> None:
    print(f"miniflow: note: {message}", file=sys.stderr, flush=True)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # importing it gives `input` line editing and a history
    end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
    print(f"Ctrl-C stops a reply, and {end} ends the conversation.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _piped_lines() -> Iterator[str]:
    """Read stdin as UTF-8 in any locale. Bad bytes become surrogates, which tokenizers refuse."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.rstrip("\r\n") for line in sys.stdin)
