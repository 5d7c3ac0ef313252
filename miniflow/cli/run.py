"""`miniflow run`: starts a Python program in which `import torch` gives miniflow."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

import miniflow as flow


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "miniflow run [-h] (SCRIPT | -m MODULE) [ARGS ...]"
    add = parser.add_argument
    add("-m", action="store_true", dest="is_module", help="run a module, as `python -m` does")
    # With PARSER, every word after the first goes to the program, even `--` and `-h`.
    add("program", nargs=argparse.PARSER, help="the script or module, followed by its arguments")


def run(args: argparse.Namespace) -> int:
    """Start the program as `python` would. Its errors and its exit status are its own."""
    name = args.program[0]
    if not (args.is_module or os.path.isfile(name)):
        print(f"miniflow: error: {name}: no such file", file=sys.stderr)
        return 2
    sys.argv[:] = args.program
    home = os.getcwd() if args.is_module else os.path.dirname(os.path.realpath(name))
    if not sys.flags.safe_path:  # under `python -P`, sys.path[0] is not ours to replace
        sys.path[0] = home
    flow.mock_torch.enable()
    # The old `__main__` is never restored: threads and exit handlers may outlive this function,
    # and pickle looks the program's classes up there.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if args.is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    else:
        main.__file__ = os.path.abspath(name)
        exec(compile(Path(name).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    return 0
