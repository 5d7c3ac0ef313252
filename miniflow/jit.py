"""There is no TorchScript. Code that is marked for it runs as the Python that it is."""

from __future__ import annotations

from typing import Any, Final, TypeVar

__all__ = [
    "Final", "annotate", "export", "ignore", "is_scripting", "is_tracing", "script", "unused",
]  # fmt: skip

Marked = TypeVar("Marked")


def script(obj: Marked) -> Marked:
    """The function or module itself. To have it compiled, use `miniflow.compile`."""
    return obj


export = unused = script


def ignore(drop: Any = False) -> Any:
    """A decorator that changes nothing, with or without a call: `@ignore` or `@ignore()`."""
    return script if isinstance(drop, bool) else drop


def annotate(the_type: object, the_value: Marked) -> Marked:
    """The value itself."""
    return the_value


def is_scripting() -> bool:
    """Always False."""
    return False


is_tracing = is_scripting
