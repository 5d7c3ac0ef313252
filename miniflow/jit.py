"""There is no TorchScript. Code that is marked for it runs as the Python that it is."""

from __future__ import annotations

from typing import TypeVar

__all__ = ["export", "ignore", "is_scripting", "is_tracing", "script", "unused"]

Marked = TypeVar("Marked")


def script(obj: Marked) -> Marked:
    """The function or module itself. To have it compiled, use `miniflow.compile`."""
    return obj


export = ignore = unused = script


def is_scripting() -> bool:
    """Always False."""
    return False


is_tracing = is_scripting
