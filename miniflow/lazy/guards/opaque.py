"""Watches *opaque* state: the contents of objects written in C, such as sets and NumPy arrays.

The guards can see that such state has changed, but a replay cannot assign to it. So a trace that
changes opaque state is valid for one call only. A *stream* is the state of a random generator, such
as `random`'s. It matters only to a trace that draws from it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import operator
import pickle
import random
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, MappingView
from typing import Any

import numpy as np

from miniflow.lazy.guards.slots import LONGEST_WATCHED, same

# These types only refer to other objects, which the garbage collector can list.
_WRAPPERS = (
    staticmethod, classmethod, property, functools.partial, frozenset, slice, MappingView,
    types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType,
    operator.methodcaller,
)  # fmt: skip
CachedFunction = type(functools.cache(id))
_STATELESS = (object, type(threading.Lock()), type(threading.RLock()))


class Opaque:
    """A piece of opaque state, with a function to read it and, if possible, one to restore it."""

    def __init__(
        self,
        name: str,
        read: Callable[[], Any],
        write: Callable[[Any], Any] | None = None,
        is_stream: bool = False,
    ) -> None:
        self.name, self.read, self._write, self.before = name, read, write, read()
        self.is_stream = is_stream  # a random generator's state

    def has_changed(self) -> bool:
        return not same(self.read(), self.before)

    def take_back(self) -> None:
        if self._write and self.has_changed():
            self._write(self.before)


def as_opaque(thing: Any, name: str) -> Opaque | None:
    """An Opaque that detects changes inside `thing`, or None if there is no way to."""
    if isinstance(thing, set | deque | OrderedDict):  # an OrderedDict keeps its order in C
        refill = None if isinstance(thing, dict) else functools.partial(_refill, thing)
        return Opaque(name, lambda: tuple(thing), refill) if len(thing) <= LONGEST_WATCHED else None
    if isinstance(thing, weakref.ref):
        return Opaque(name, lambda: id(thing()))
    if isinstance(thing, contextvars.ContextVar):
        return Opaque(name, lambda: thing.get(None))
    if isinstance(thing, threading.local):
        return Opaque(name, lambda: tuple(vars(thing).items()))
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return Opaque(name, thing.getstate, thing.setstate, is_stream=True)
    if isinstance(thing, np.random.Generator):
        return _pickled_stream(name, thing.bit_generator)
    if isinstance(thing, np.random.RandomState):
        return _pickled_stream(name, thing)
    with contextlib.suppress(TypeError, ValueError), memoryview(thing) as view:
        if view.nbytes <= LONGEST_WATCHED * view.itemsize and view.format != "O":
            return _buffer(name, thing)
    return None


def global_streams() -> list[Opaque]:
    return [
        Opaque("the state of random", random.getstate, random.setstate, is_stream=True),
        _pickled_stream("the state of numpy.random", np.random.rand.__self__),  # type: ignore[attr-defined]
    ]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "a cached function")


def cached_results(function: Any) -> Opaque:
    """The state of a `functools.cache`, which counts as changed once a present result is gone."""
    results = contents(function) or []

    def read() -> bool:
        return set(map(id, results)) <= set(map(id, contents(function) or ()))

    return Opaque(f"the cache of {name_of(function)}", read)


def contents(thing: Any) -> list[Any] | None:
    """The objects inside a cache, a set, a wrapper or the like. None for any other type."""
    if isinstance(thing, CachedFunction):  # omit its table, which a replay must not assign to
        parts = gc.get_referents(thing)
        found = [x for part in parts for x in (part.values() if type(part) is dict else [part])]
        return [x for x in found if type(x).__name__ != "_lru_list_elem"]
    if isinstance(thing, set | deque) and len(thing) <= LONGEST_WATCHED:
        return list(thing)
    if isinstance(thing, weakref.ref):
        return [thing()]
    if isinstance(thing, contextvars.ContextVar):
        return [thing.get(None)]
    if isinstance(thing, threading.local):
        return list(vars(thing).values())
    return gc.get_referents(thing) if isinstance(thing, _WRAPPERS) else None


def is_constant(thing: Any) -> bool:
    """Whether `thing` can be assumed never to change: it is code, a lock, or hashed by value."""
    kind = type(thing)
    is_value = kind.__hash__ not in (None, object.__hash__)
    return is_value or kind in _STATELESS or callable(thing) or hasattr(kind, "__get__")


def _refill(container: Any, items: tuple[Any, ...]) -> None:
    container.clear()
    container.update(items) if isinstance(container, set) else container.extend(items)


def _buffer(name: str, thing: Any) -> Opaque:
    def write(state: tuple[Any, bytes]) -> None:
        if (array := np.asarray(memoryview(thing))).shape == state[0]:
            array[...] = np.frombuffer(state[1], array.dtype).reshape(array.shape)

    return Opaque(name, lambda: ((now := memoryview(thing)).shape, now.tobytes()), write)


def _pickled_stream(name: str, generator: Any) -> Opaque:
    def write(state: bytes) -> None:
        generator.__setstate__(pickle.loads(state))

    return Opaque(name, lambda: pickle.dumps(generator.__getstate__()), write, is_stream=True)
