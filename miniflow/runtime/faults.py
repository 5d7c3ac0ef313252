"""Errors that only a kernel can find, such as an index out of range.

A planner registers a message with `fault`, which gives it a number, called its site. A kernel
writes that site and the bad value to an error word, and `reported_error` makes the exception.
"""

from __future__ import annotations

import threading

ERROR_SLOT = -1  # the launch argument that holds the error word's address

_sites: dict[tuple[type[Exception], str], int] = {}
_lock = threading.Lock()


def fault(message: str, kind: type[Exception] = IndexError) -> tuple[int]:
    """The value for a `Fault` field. In `message`, "{value}" stands for what the kernel reports."""
    with _lock:
        return (_sites.setdefault((kind, message), len(_sites) + 1),)


def reported_error(site: int, value: int) -> Exception:
    with _lock:
        kind, message = list(_sites)[site - 1]
    return kind(message.replace("{value}", str(value)))
