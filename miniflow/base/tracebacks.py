"""Takes the engine's frames out of a traceback, so that an error ends at the user's own line.

A call of a module or a graph does that as an error leaves it. The hooks below do it for every other
error that reaches the terminal or a notebook. MINIFLOW_FULL_TRACEBACK=1 keeps all frames.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from miniflow.base.frames import PACKAGE

_COMMAND = f"{PACKAGE}cli{os.sep}"  # when the command fails, its lines stand in for the user's
_HINT = "miniflow's own frames are hidden. Set MINIFLOW_FULL_TRACEBACK=1 to see them."


def hide_engine_frames(error: BaseException) -> None:
    """Rewrite the error's traceback. A bare `raise` afterwards does not add the caller's frame."""
    entries = list(_entries(error.__traceback__))
    is_asked_for = os.environ.get("MINIFLOW_FULL_TRACEBACK", "0") not in ("", "0")
    if is_asked_for or not any(map(_is_engines, entries)):
        return
    kept = None
    for entry in reversed(entries):
        if not (_is_engines(entry) or entry.tb_frame.f_code.co_filename == contextlib.__file__):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    vars(error)["_has_hidden_frames"] = True


def install_hooks() -> None:
    """Hide the frames of uncaught errors too. Whatever printed those errors before still does."""
    print_error = sys.excepthook

    def in_terminal(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
        print_error(*_for_display(error.with_traceback(traceback)))

    def in_notebook(shell: Any, kind: Any, error: BaseException, *_: Any, **options: Any) -> None:
        shell.showtraceback(_for_display(error), **options)

    sys.excepthook = in_terminal
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and not shell.custom_exceptions:
        shell.set_custom_exc((RuntimeError, ValueError, TypeError, IndexError), in_notebook)


def _for_display(error: BaseException) -> tuple[Any, BaseException, TracebackType | None]:
    hide_engine_frames(error)
    if "_has_hidden_frames" in vars(error):
        print(_HINT, file=sys.stderr)
    return type(error), error, error.__traceback__


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback:
        yield traceback
        traceback = traceback.tb_next


def _is_engines(entry: TracebackType) -> bool:
    file = entry.tb_frame.f_code.co_filename
    return file.startswith(PACKAGE) and not file.startswith(_COMMAND)
