"""Stand-ins for `torch.jit`. miniflow has no TorchScript, so marked code runs as plain Python."""

from __future__ import annotations

from typing import Any, Final, TypeVar

__all__ = [
    "Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "script", "unused",
]  # fmt: skip

Marked = TypeVar("Marked")


def script(obj: Marked) -> Marked:
    """Return the function or module unchanged. To compile it, use `miniflow.compile`."""
    return obj


export = unused = script


def ignore(drop: Any = False) -> Any:
    """A decorator that changes nothing, with or without a call: `@ignore` or `@ignore()`."""
    return script if isinstance(drop, bool) else drop


def annotate(the_type: object, the_value: Marked) -> Marked:
    """Return `the_value` unchanged. Only TorchScript needs the type."""
    return the_value


def is_scripting() -> bool:
    """Always False, because miniflow has no TorchScript."""
    return False


is_tracing = is_scripting
