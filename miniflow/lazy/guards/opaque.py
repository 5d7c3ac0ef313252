"""Python state that a replay cannot assign to, though it can tell when it has changed.

A trace that changes such state, as by drawing from `random`, stands for one call only.
"""

from __future__ import annotations

import collections
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from miniflow.lazy.guards.slots import LONGEST_WATCHED, same


class Opaque:
    def __init__(self, name: str, read: Callable[[], Any], is_stream: bool = False) -> None:
        self.name, self._read, self._before = name, read, read()
        self.is_stream = is_stream  # it matters only to a trace that draws from it

    def has_changed(self) -> bool:
        return not same(self._read(), self._before)


def as_opaque(thing: Any, name: str) -> Opaque | None:
    if isinstance(thing, set | collections.deque) and len(thing) <= LONGEST_WATCHED:
        return Opaque(name, lambda: tuple(thing))
    if isinstance(thing, np.ndarray) and thing.size <= LONGEST_WATCHED:
        return Opaque(name, thing.tobytes)
    if type(thing) is random.Random or str(type(thing).__module__).startswith("numpy.random."):
        return Opaque(name, lambda: pickle.dumps(thing), is_stream=True)
    return None


def global_streams() -> Opaque:
    def read() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))

    return Opaque("the state of random or numpy.random", read, is_stream=True)
