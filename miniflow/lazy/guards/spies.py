"""Tells a trace which functions run and which attributes they use, however they were reached.

A profile hook (`sys.setprofile`) reports the calls. Attributes are reported by *spies*: a
`__getattribute__` and a `__setattr__` that are put on a watched object's class. A spy tells the
listeners, and then does what the class did before. The spies are removed when the last trace ends.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, Protocol

SPIED_METHODS = ("__getattribute__", "__setattr__")
_IMPORT = sys.modules["_frozen_importlib"]._find_and_load.__code__
_IS_IMMUTABLE = 1 << 8  # among a type's flags


class Listener(Protocol):
    def on_call(self, frame: FrameType) -> None: ...

    def on_builtin_call(self, frame: FrameType, name: str) -> None: ...

    def importing(self) -> contextlib.AbstractContextManager[None]:
        """A context around the first import of a module. Calls inside it are not reported."""

    def on_import(self, module: Any) -> None: ...

    def on_attribute(self, thing: Any, name: str, is_write: bool) -> None:
        """Called before an attribute is read or written, in the thread that does so."""


class _Module(ModuleType):
    """The class that a module gets while it is spied on, because ModuleType cannot take spies."""


_lock = threading.RLock()
_listeners: tuple[Listener, ...] = ()
_spied: set[type] = set()
_removal = contextlib.ExitStack()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report to `listener` for the duration of the block. An outer profiler keeps working."""
    global _listeners
    outer: Any = sys.getprofile()
    importer: FrameType | None = None
    first_import = contextlib.ExitStack()

    def hook(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal importer
        if importer:
            if frame is importer and event == "return":
                importer = None
                first_import.close()
                listener.on_import(argument)
        elif event == "call" and frame.f_code is _IMPORT:
            importer = frame
            if frame.f_locals["name"] not in sys.modules:
                first_import.enter_context(listener.importing())
        elif event == "call":
            listener.on_call(frame)
        elif event == "c_call":
            listener.on_builtin_call(frame, argument.__name__)
        if callable(outer):
            outer(frame, event, argument)

    with _lock:
        _listeners += (listener,)
    try:
        sys.setprofile(hook)
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile's hook is in C, so only cProfile can reinstall it
            outer.enable()
        with _lock:
            _listeners = tuple(each for each in _listeners if each is not listener)
            if not _listeners:
                _removal.close()
                _spied.clear()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the hook off while only the engine's code runs, since the hook halves Python's speed."""
    hook = sys.getprofile()
    if is_ours := getattr(hook, "__module__", None) == __name__:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(hook)


def spy_on(thing: Any) -> bool:
    """Install spies on the class of `thing`. Returns False if they could not see every use."""
    with _lock:
        if type(thing) is ModuleType:
            thing.__class__ = _Module
            _removal.callback(setattr, thing, "__class__", ModuleType)
        kind = type(thing)
        if kind not in _spied:
            if kind.__flags__ & _IS_IMMUTABLE or any(map(_looks_up_by_itself, kind.__mro__)):
                return False
            _spied.add(kind)
            for method in SPIED_METHODS:
                _install(kind, method)
        return True


def _looks_up_by_itself(kind: type) -> bool:
    """Whether the class calls `__getattribute__` itself, as a proxy does, bypassing the spies."""
    methods = [x for x in vars(kind).values() if type(x) is FunctionType]
    return any("__getattribute__" in method.__code__.co_names for method in methods)


def _install(kind: Any, method: str) -> None:
    own, is_write = vars(kind).get(method), method == "__setattr__"

    def spy(thing: Any, name: str, *value: Any) -> Any:
        for listener in _listeners:
            listener.on_attribute(thing, name, is_write)
        if own:
            return own(thing, name, *value)
        return getattr(super(kind, thing), method)(name, *value)

    type.__setattr__(kind, method, spy)
    if own:
        _removal.callback(type.__setattr__, kind, method, own)
    else:
        _removal.callback(type.__delattr__, kind, method)
