"""Finds the user's code on the call stack, so that warnings and errors can point at it."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import warnings
from pathlib import Path
from types import FrameType

PACKAGE = str(Path(__file__).parents[1]) + os.sep
_NOT_THE_USERS = (PACKAGE, contextlib.__file__)


def own_frames() -> list[FrameType]:
    """The frames of miniflow that the user's innermost line has called, outermost first."""
    frames, frame = [], sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def warn_user(message: str) -> None:
    """Warn, and name the user's line as the cause."""
    warnings.warn(message, stacklevel=len(own_frames()))


def user_line() -> str:
    """The innermost running line outside miniflow, as "file:number: source"."""
    frame = own_frames()[0].f_back
    assert frame is not None
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"
