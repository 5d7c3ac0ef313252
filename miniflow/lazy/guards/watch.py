"""Finds the Python state that a trace depends on.

A replay runs no Python, so it is correct only while that state is as the trace found it. To *watch*
a container is to remember its contents, for snapshot.py to compare before each replay.

The search starts at the arguments, and at the globals and closure of each function that runs.
Lists, dicts and classes are watched whole. Of any other object, only the attributes that the code
uses are watched: otherwise a trainer's step count would prevent every replay. spies.py reports the
calls and the uses of attributes, through the `on_...` methods below.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from miniflow.base.errors import ReplayError, TracingError
from miniflow.core.modes import switched
from miniflow.core.protocols import ModuleBase, OptimizerBase
from miniflow.core.tensor import Tensor
from miniflow.lazy.guards import code as python
from miniflow.lazy.guards import opaque
from miniflow.lazy.guards.slots import ABSENT, LONGEST_WATCHED, Fact, Watched, items, slot_names
from miniflow.lazy.guards.spies import spy_on

_PLAIN = {int, float, bool, str, bytes, type(None)}
_MOST_CACHED_SETTINGS = 4  # a larger `functools.cache` is assumed to memoize a pure function
# The parts of the engine whose objects users set up and change.
_WITH_STATE = tuple(f"miniflow.{x}" for x in ("nn", "optim", "amp", "utils", "distributions"))
_READ_ALL_ATTRIBUTES = ("__dict__", "__getstate__", "__reduce__")


class Watch:
    def __init__(self, on_optimizer: Callable[[Any], None] = lambda optimizer: None) -> None:
        self.seen: dict[int, Watched] = {}  # by the container's id
        self.opaque = opaque.global_streams()
        self.refusal: TracingError | None = None  # kept here, since traced code may catch it
        self._on_optimizer, self._iterators = on_optimizer, list[str]()
        self.unwatchable: list[str] = []
        self.facts: list[Fact] = []  # state that is in no container, such as an object's class
        self.logs: list[str] = []
        self._is_importing = False
        self._thread = threading.get_ident()
        self._met: dict[int, Any] = {}
        self._waiting: collections.deque[tuple[Any, str]] = collections.deque()
        self._attributes: dict[int, list[Watched]] = {}  # by the id of the object that has them
        self.ran: dict[tuple[int, int], CodeType] = {}  # by the ids of the code and its globals
        self._yet_to_run: dict[tuple[int, int], list[FunctionType]] = {}
        self._made_inside: set[int] = set()  # the code of functions that this call defines

    def on_call(self, frame: FrameType) -> None:
        """When a function first runs, watch the globals that it names, its defaults and closure."""
        namespace = frame.f_globals
        module = namespace.get("__name__")
        if not (python.is_followed(module) or (module == "os" and python.acts_for_the_user(frame))):
            return
        code = frame.f_code
        if (key := (id(code), id(namespace))) in self.ran:
            return
        self.ran[key] = code
        self._made_inside.update(id(x) for x in code.co_consts if isinstance(x, CodeType))
        names = python.global_names(code)
        self._use(self._namespace(namespace, str(module)), namespace if names is None else names)
        for imported in python.modules_named(code, namespace):
            self.add(imported, imported.__name__)
        functions = self._yet_to_run.pop(key, [])
        has_closure = set(code.co_freevars) - {"__class__"}
        if has_closure and not functions and id(code) not in self._made_inside:
            functions = python.functions_of(code)
        for function in functions:
            self._add_variables(function)

    def on_builtin_call(self, frame: FrameType, name: str) -> None:
        if name == "next" and self._iterators and python.is_followed(python.module_of(frame)):
            # Fail before the iterator advances, because that could not be undone.
            self.refusal = ReplayError(f"it advances {self._iterators[0]}, an iterator")
            raise self.refusal
        if name in python.READS_THE_WORLD and python.acts_for_the_user(frame):
            self.unwatchable.append(f"what {name}() gives in {frame.f_code.co_qualname}")

    @contextlib.contextmanager
    def importing(self) -> Iterator[None]:
        """Pause the trace for a first import. A module's code runs once, and its effects stay."""
        self._is_importing = True
        found = {watched: items(watched.container) for watched in self.seen.values()}
        with switched(tracer=None):
            yield
        for watched, old in found.items():
            now = items(watched.container)
            watched.before |= {key: x for key, x in now.items() if x is not old.get(key, ABSENT)}
        self._is_importing = False

    def on_import(self, module: Any) -> None:
        self.add(module, getattr(module, "__name__", ""))

    def on_attribute(self, thing: Any, name: str, is_write: bool) -> None:
        is_ours = threading.get_ident() == self._thread
        # The search itself or an import is using the attribute, not the traced code.
        if is_ours and (self._waiting or self._is_importing):
            return
        for watched in self._attributes.get(id(thing), ()):
            if not is_ours:
                watched.assigned_by_others.update([name] * is_write)
            elif name not in _READ_ALL_ATTRIBUTES:
                self._use(watched, [name])
            elif issubclass(type(thing), ModuleBase) and _engine_is_asking():
                self._use(watched, type(thing)._member_tables)
            else:
                self._use_all(watched)

    def container(self, container: Any, name: str, only: set[Any] | None = None) -> Watched:
        """Watch one container, without searching the objects inside it."""
        if id(container) not in self.seen:
            self.seen[id(container)] = Watched(container, name, items(container), only)
        return self.seen[id(container)]

    def add(self, thing: Any, name: str) -> None:
        """Watch all that can change in `thing`. It uses a queue, as chains can be very long."""
        if type(thing) in _PLAIN:
            return
        self._waiting.append((thing, name))
        if len(self._waiting) == 1:  # otherwise an outer call is already running the loop below
            try:
                while self._waiting:
                    self._visit(*self._waiting[0])
                    self._waiting.popleft()
            finally:
                self._waiting.clear()

    def has_met(self, thing: Any) -> bool:
        """Whether the search has reached `thing`, which means that it is older than the trace."""
        return id(thing) in self._met

    def cached_functions(self) -> list[Any]:
        return [x for x in self._met.values() if type(x) is opaque.CachedFunction]

    def add_cached_results(self) -> None:
        """After the trace, watch the results in each `functools.cache`: the next call uses them."""
        for function in self.cached_functions():
            if 0 < function.cache_info().currsize <= _MOST_CACHED_SETTINGS:
                self.opaque.append(opaque.cached_results(function))
            for result in opaque.contents(function) or ():
                if not self.has_met(result):
                    self.add(result, f"a result of {opaque.name_of(function)}")
                    for watched in self._attributes.get(id(result), ()):
                        self._use_all(watched)

    def _visit(self, thing: Any, name: str) -> None:
        if id(thing) in self._met:
            if id(thing) in self.seen:
                self.seen[id(thing)].is_shared = True
            return
        self._met[id(thing)] = thing
        kind = type(thing)
        if kind is FunctionType:
            self._add_function(thing)
        elif issubclass(kind, type):
            self._add_class(thing)
        elif issubclass(kind, Tensor):
            self._add_items(self.container(thing, name))
        elif issubclass(kind, tuple):
            self._add_each(thing, name)
            self.add(kind, name)
        elif kind in weakref.ProxyTypes:
            self.add(thing.__repr__.__self__, name)  # the only way from a weak proxy to its object
        elif issubclass(kind, Iterator) and not python.is_followed(kind.__module__):
            self._iterators.append(name)
            self.unwatchable.append(f"{name}, a {kind.__name__}")
        elif not _cannot_affect_results(thing):
            self._add_state(thing, name)

    def _add_state(self, thing: Any, name: str) -> None:
        state, contents = opaque.as_opaque(thing, name), opaque.contents(thing)
        is_container = isinstance(thing, dict | list)
        if state and (not is_container or len(thing) > 1):
            self.opaque.append(state)
        self._add_each(contents or (), name)
        if is_container and len(thing) > LONGEST_WATCHED:
            self.unwatchable.append(f"{name}, which has over {LONGEST_WATCHED} items")
        elif is_container:
            self._use_all(self.container(thing, name, set()))
            self._add_each(self.seen[id(thing)].before, name)  # the keys
        if (state and not is_container) or contents is not None:
            return
        if isinstance(getattr(thing, "__dict__", None), dict) or slot_names(type(thing)):
            self.add_object(thing, name)
            if not isinstance(thing, ModuleType):
                self._add_fact(functools.partial(type, thing), f"the class of {name}")
        elif not (is_container or opaque.is_constant(thing)):
            self.unwatchable.append(f"{name}, a {type(thing).__name__}")

    def add_object(self, thing: Any, name: str) -> None:
        """Watch each attribute of `thing` that the code uses from now on."""
        if id(thing) in self._attributes:
            return
        self._met[id(thing)] = thing
        if is_optimizer := issubclass(type(thing), OptimizerBase):
            self._on_optimizer(thing)
        table = getattr(thing, "__dict__", None)
        places = [] if table is None else [self.container(table, name, set())]
        if slot_names(type(thing)) and not isinstance(thing, dict | list):
            places.append(self.container(thing, name, set()))
        if isinstance(thing, ModuleType):
            places = [self._namespace(vars(thing), name)]
        self._attributes[id(thing)] = places
        self.add(type(thing), name)
        if (
            places
            and python.is_engine(type(thing).__module__)
            and not isinstance(thing, ModuleBase)
        ):
            places[0].keeps_new_tensors = True
        if not spy_on(thing) or is_optimizer:
            for watched in places:
                self._use_all(watched)

    def _add_class(self, kind: type) -> None:
        self._add_each(kind.__bases__, "")
        if python.is_followed(kind.__module__) or issubclass(kind, ModuleBase):
            watched = self.container(kind, kind.__name__)
            for key, member in watched.before.items():
                if callable(member) or not key.startswith(("__", "_abc_")):
                    self.add(member, watched.name_of(key))

    def _add_function(self, function: FunctionType) -> None:
        """Remember a function. Its defaults and closure are watched only once it runs."""
        if vars(function):
            self.add(vars(function), function.__name__)
        key = id(function.__code__), id(function.__globals__)
        if key in self.ran:
            self._add_variables(function)
        else:
            self._yet_to_run.setdefault(key, []).append(function)

    def _add_variables(self, function: FunctionType) -> None:
        self.add(vars(function), function.__name__)
        for part in ("__code__", "__defaults__"):
            self._add_fact(functools.partial(getattr, function, part), function.__name__)
        defaults = function.__defaults__, function.__kwdefaults__
        self._add_each(defaults, f"a default of {function.__name__}")
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._use_all(self.container(cell, variable, set()))

    def _add_fact(self, read: Callable[[], Any], name: str) -> None:
        self.facts.append((read, read(), name))

    def _namespace(self, variables: dict[str, Any], name: str) -> Watched:
        watched = self.container(variables, name, set())
        watched.is_namespace = True
        return watched

    def _use(self, watched: Watched, keys: Iterable[Any]) -> None:
        for key in list(keys):
            if watched.only is not None and key not in watched.only:
                watched.only.add(key)
                if not (watched.is_namespace and key.startswith("__")):
                    self.add(watched.before.get(key), watched.name_of(key))

    def _use_all(self, watched: Watched) -> None:
        self._use(watched, watched.before)
        watched.only = None

    def _add_items(self, watched: Watched) -> None:
        for key, value in watched.before.items():
            self.add(value, watched.name_of(key))

    def _add_each(self, things: Iterable[Any], name: str) -> None:
        for thing in things:
            self.add(thing, name)


def _cannot_affect_results(thing: Any) -> bool:
    """Whether `thing` belongs to a library whose state changes no result, such as `logging`."""
    if isinstance(thing, ModuleType):
        return not (python.is_followed(thing.__name__) or thing is os)  # for `os.environ`
    module = type(thing).__module__
    if python.is_engine(module):
        return not (isinstance(thing, dict) or module.startswith(_WITH_STATE))
    return module == "typing" or isinstance(thing, logging.Filterer)


def _engine_is_asking() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name == "spy":
        frame = frame.f_back
    return python.is_engine(python.module_of(frame))
