"""Tells miniflow's own frames on the call stack from the user's."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from pathlib import Path
from types import FrameType

PACKAGE = str(Path(__file__).parents[1]) + os.sep
_NOT_THE_USERS = (PACKAGE, contextlib.__file__)


def own_frames() -> list[FrameType]:
    """The frames between the user's innermost line and here, outermost first."""
    frames, frame = [], sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def user_line() -> str:
    """The innermost line being run that is not miniflow's own."""
    frame = own_frames()[0].f_back
    assert frame is not None
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"
