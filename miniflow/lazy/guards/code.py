"""Decides whose code the guards follow, and reads from bytecode what a function can reach.

Code is *followed* if its globals and closures are watched during a trace. That is all code except
the libraries listed below, whose own variables are assumed to change no result.
"""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import sys
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

# These are not followed. Under mock_torch, "torch" is miniflow. sympy is here because einx uses it.
_LIBRARIES = {
    "miniflow", "torch", "numpy", "sympy", "mpmath", *sys.stdlib_module_names,
    "cuda", "nvmath", "mpi4py", "platformdirs",
}  # fmt: skip
# These parts of miniflow are written like a user's code, so they are followed.
_FOLLOWED = ("miniflow.models", "miniflow.cli")
_DOORS = ("os", "pathlib", "numpy", "random")  # modules through which code reads the outside world
_SEE_ALL_GLOBALS = {"globals", "eval", "exec"}
# The built-in functions and methods that read the clock, a file or the like.
READS_THE_WORLD = {
    "time", "time_ns", "monotonic", "perf_counter", "process_time", "now", "today", "utcnow",
    "open", "stat", "listdir", "input", "urandom",
}  # fmt: skip


@functools.cache
def is_followed(module: str | None) -> bool:
    name = f"{module}."
    is_exception = any(name.startswith(f"{each}.") for each in _FOLLOWED)
    return is_exception or name.partition(".")[0] not in _LIBRARIES


def module_of(frame: FrameType) -> str | None:
    return frame.f_globals.get("__name__")


def acts_for_the_user(frame: FrameType) -> bool:
    """Whether the frame runs followed code, or code of _DOORS that followed code has called."""
    while frame.f_back and str(module_of(frame)).partition(".")[0] in _DOORS:
        frame = frame.f_back
    return is_followed(module_of(frame))


def is_engine(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("miniflow", "torch") and not is_followed(module)


@functools.lru_cache(4096)
def global_names(code: CodeType) -> frozenset[str] | None:
    """The global variables that the code names, or None if it can reach all, as through `eval`."""
    ops = dis.get_instructions(code)
    names = frozenset(op.argval for op in ops if op.opname.endswith(("_GLOBAL", "LOAD_NAME")))
    return None if names & _SEE_ALL_GLOBALS else names


def is_only_appended_to(name: str, codes: Iterable[CodeType]) -> bool:
    """Whether these codes use the variable or attribute as `name.append`, and in no other way."""
    uses = []
    for code in (x for x in codes if name in (*x.co_names, *x.co_freevars, *x.co_consts)):
        pairs = itertools.pairwise(dis.get_instructions(code))
        uses += [then.argval == "append" for op, then in pairs if op.argval == name]
    return bool(uses) and all(uses)


def modules_named(code: CodeType, namespace: dict[str, Any]) -> list[ModuleType]:
    """The loaded modules that an absolute or relative import inside the code could refer to."""
    names = [*code.co_names, *(x for x in code.co_consts if isinstance(x, str))]
    package = (namespace.get("__package__") or "").split(".")
    prefixes = ["", *(".".join(package[: i + 1]) + "." for i in range(len(package)))]
    return [x for prefix in prefixes for name in names if (x := sys.modules.get(prefix + name))]


def functions_of(code: CodeType) -> list[FunctionType]:
    """The functions that have this code, which a frame does not reveal.

    This searches all of Python's objects, so it is a last resort.
    """
    return [x for x in gc.get_referrers(code) if isinstance(x, FunctionType)]
