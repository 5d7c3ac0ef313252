"""The `miniflow` command."""

from __future__ import annotations

import io
import os
import signal
import sys
from collections.abc import Sequence

from miniflow.cli.chat import chat
from miniflow.cli.generate import generate
from miniflow.cli.ops import list_ops
from miniflow.cli.options import make_parser
from miniflow.cli.run import run
from miniflow.cli.train import train

__all__ = ["main"]

_COMMANDS = {"train": train, "generate": generate, "chat": chat, "ops": list_ops}
# A bad file, flag or machine raises one of these, and gets a one-line message. Any other exception
# is a bug, and keeps its traceback.
_USER_ERRORS = (ValueError, OSError, ImportError, MemoryError, FloatingPointError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    args = make_parser().parse_args(argv)
    if args.command == "run":
        return run(args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack some characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _COMMANDS[args.command](args)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `miniflow generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE, a name that Windows lacks
    except _USER_ERRORS as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print("miniflow: error:", " ".join(message.splitlines()), file=sys.stderr)
        return 1
