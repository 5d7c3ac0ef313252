"""Finds the Python state that a trace can see: modules, optimizers, variables, and what they hold.

A replay runs no Python, so it is right only while that state is as the trace found it, and it must
repeat the assignments that the traced code made. Nothing is listed by hand: modules and optimizers
report when they run, and the rest is found by following the names in the user's code.
"""

from __future__ import annotations

import argparse
import collections
import functools
import sys
import warnings
from collections.abc import Container, Iterable
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from miniflow.base.errors import TracingError
from miniflow.core.live import Live
from miniflow.core.protocols import ModuleBase, OptimizerBase, SchedulerBase
from miniflow.core.pytree import tree_leaves
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Tracer, is_traced
from miniflow.lazy.guards.names import names_in
from miniflow.lazy.guards.opaque import Opaque, as_opaque, global_streams
from miniflow.lazy.guards.slots import LONGEST_WATCHED, Watched, items

# Not followed. Under mock_torch, "torch" is miniflow.
# einx leads to sympy, whose state takes longer to check than a step takes to run.
_LIBRARIES = {"miniflow", "torch", "numpy", "sympy", "mpmath", *sys.stdlib_module_names}
_PROTOCOLS = (
    "call", "contains", "enter", "get", "getattr", "getitem", "iter", "len", "next", "set",
    "setattr", "setitem",
)  # fmt: skip
_CALLED_WITHOUT_A_NAME = ("forward", "build", *(f"__{name}__" for name in _PROTOCOLS))


class Assignment(NamedTuple):
    """`container[key] = value`, to repeat after each replay."""

    container: Any
    key: Any
    value: Any  # traced tensors, Lives and plain values, perhaps nested


class Watch:
    def __init__(self, tracer: Tracer) -> None:
        self.seen: dict[int, Watched] = {}  # by the container's id
        self._tracer = tracer
        self._names: set[str] = set(_CALLED_WITHOUT_A_NAME)  # all that the user's code mentions
        self._unnamed: dict[str, list[Watched]] = {}  # the holders of each other attribute
        self._tallied: set[str] = set()
        self._read: set[str] = set()
        self._classes: set[type] = set()
        self._functions: set[FunctionType] = set()
        self._waiting: collections.deque[tuple[Any, str]] = collections.deque()
        self._optimizers: set[int] = set()
        self._opaque: dict[int | None, Opaque] = {None: global_streams()}  # the others by id

    def container(self, container: Any, name: str, only: set[str] | None = None) -> Watched:
        """Watch one container, and nothing inside it."""
        if id(container) not in self.seen:
            self.seen[id(container)] = Watched(container, name, items(container), only)
        return self.seen[id(container)]

    def add_whole(self, thing: Any, name: str) -> None:
        """Watch all of an object's attributes."""
        known = self.seen.get(id(vars(thing)))
        if not known or known.only is not None:
            watched = self.container(vars(thing), name)
            watched.only = None
            tables = thing._member_tables if isinstance(thing, ModuleBase) else ()
            self._add_items(watched, watched.before, tables)
            self._add_class(thing.__class__)

    def add(self, thing: Any, name: str) -> None:
        """Watch whatever can change in `thing`. What it leads to waits in a queue, not on the
        stack: a library's functions name one another in chains too long for that."""
        self._waiting.append((thing, name))
        if len(self._waiting) == 1:  # or the loop below is running already
            try:
                while self._waiting:
                    self._visit(*self._waiting[0])
                    self._waiting.popleft()
            finally:
                self._waiting.clear()

    def _visit(self, thing: Any, name: str) -> None:
        if isinstance(thing, dict | list):
            if id(thing) in self.seen:
                self.seen[id(thing)].is_shared = True
            elif len(thing) <= LONGEST_WATCHED:
                watched = self.container(thing, name)
                self._add_items(watched, watched.before)
        elif isinstance(thing, tuple):
            for item in thing[:LONGEST_WATCHED]:
                self.add(item, name)
        elif isinstance(thing, FunctionType):
            self._add_function(thing)
        elif isinstance(thing, MethodType):
            self.add((thing.__self__, thing.__func__), thing.__self__.__class__.__name__)
        elif isinstance(thing, BuiltinMethodType):
            self.add(thing.__self__, name)
        elif isinstance(thing, staticmethod | classmethod):
            self.add(thing.__func__, name)
        elif isinstance(thing, property):
            self.add((thing.fget, thing.fset, thing.fdel), name)
        elif isinstance(thing, functools.partial | functools.partialmethod):
            self.add((thing.func, *thing.args, *thing.keywords.values()), name)
        elif issubclass(type(thing), ModuleBase):
            self.add_whole(thing, name)
        elif is_plain_object(thing) and id(vars(thing)) not in self.seen:
            self._add_named_items(self.container(vars(thing), name, self._names))
            self._add_class(thing.__class__)
        elif isinstance(thing, type):
            self._add_class(thing)
        elif isinstance(thing, collections.UserDict | collections.UserList):
            self.add(thing.data, name)
        elif hasattr(type(thing), "__slots__") and _is_users(type(thing).__module__):
            self._add_namespace(thing, name)
            self._add_class(type(thing))
        elif id(thing) not in self._opaque and (opaque := as_opaque(thing, name)):
            self._opaque[id(thing)] = opaque

    def _add_namespace(self, namespace: Any, name: str) -> None:
        """Watch what the user's code names in a class, or in another holder of attributes."""
        if id(namespace) not in self.seen:
            watched = self.container(namespace, name, self._names)
            watched.is_namespace = True
            self._add_named_items(watched)

    def _add_named_items(self, watched: Watched) -> None:
        """The attributes that the code mentions now. The others wait until some code does."""
        for key in watched.before.keys() - self._names:
            self._unnamed.setdefault(key, []).append(watched)
        self._add_items(watched, [key for key in watched.before if key in self._names])

    def _add_items(
        self, watched: Watched, keys: Iterable[Any], unnamed: Container[str] = ()
    ) -> None:
        """The `unnamed` keys are left out of the names of what lies under them."""
        for key in [key for key in keys if key in watched.before]:
            self.add(watched.before[key], watched.name if key in unnamed else watched.name_of(key))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._classes and _is_users(base.__module__):
                self._classes.add(base)
                self._add_namespace(base, base.__name__)

    def _add_function(self, function: FunctionType) -> None:
        """Watch its variables, and the attributes and methods that it names."""
        if function in self._functions:
            return
        self._functions.add(function)
        self.add(getattr(function, "__wrapped__", None), function.__name__)
        if not _is_users(module := function.__globals__.get("__name__")):
            return
        self._add_namespace(vars(function), function.__name__)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self.add(defaults, f"a default of {function.__name__}")
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self._add_items(self.container(cell, variable), [None])
        variables, attributes, tallied, read = names_in(function.__code__)
        self._tallied |= tallied
        self._read |= read
        watched = self.container(function.__globals__, str(module), set())
        watched.only, watched.is_namespace = variables | (watched.only or set()), True
        self._add_items(watched, variables)
        new = attributes - self._names
        self._names |= new
        for attribute in new:
            for holder in self._unnamed.pop(attribute, ()):
                self._add_items(holder, [attribute])

    def add_optimizer(self, optimizer: OptimizerBase) -> bool:
        """Its hyperparameters, and the numbers in its state, are live: they change every step."""
        if id(optimizer) in self._optimizers:
            return False
        self._optimizers.add(id(optimizer))
        name = type(optimizer).__name__
        self.add(optimizer.param_groups, f"{name}.param_groups")
        for state in _dicts([optimizer.state, *optimizer.state.values()]):
            self.add(state, f"{name}.state")
            self.container(state, f"{name}.state").is_optimizer_state = True
        self.add_whole(optimizer, name)
        for container in _dicts([*optimizer.param_groups, *optimizer.state.values()]):
            stand_ins = {key: self._stand_in(container, key) for key in container}
            live = {key: x for key, x in stand_ins.items() if x is not None}
            self.seen[id(container)].live = live
            container.update(live)
        return True

    def _stand_in(self, container: dict[Any, Any], key: Any) -> Any:
        value, guards = container[key], self._tracer.guards
        if _is_number(value):
            return Live(lambda: container[key], value, guards)
        if type(value) is tuple and value and all(map(_is_number, value)):
            return tuple(
                Live(lambda i=i: container[key][i], x, guards)  # type: ignore[misc]
                for i, x in enumerate(value)
            )
        return None

    def add_gradients_read(self) -> None:
        """After the trace: watch each `.grad` that it used, or may have asked about."""
        held = [x for watched in self.seen.values() for x in watched.before.values()]
        for x in held:
            if isinstance(x, Tensor) and x._requires_grad and not is_traced(x):
                is_used = x._grad is not None and id(x._grad._storage) in self._tracer.captured
                if is_used or "grad" in self._names:
                    self.container(vars(x), "a tensor")

    def opaque_state(self) -> tuple[list[Opaque], list[Opaque]]:
        """At the end of the trace: what must stay as it is, and what the trace itself changed."""
        tallies = self._tallied - self._read

        def matters(state: Opaque) -> bool:
            owner, _, name = state.name.rpartition(".")
            return state.is_stream or ((not owner or name in self._names) and name not in tallies)

        found = list(filter(matters, self._opaque.values()))
        return [x for x in found if not x.is_stream], [x for x in found if x.has_changed()]

    def settle(self) -> list[Assignment]:
        """At the end of the trace: take back its assignments, and return them."""
        assignments = []
        held = {id(x) for watched in self.seen.values() for x in watched.before.values()}
        for watched in list(self.seen.values()):
            for key, new in watched.changes().items():
                if watched.is_optimizer_state and all(
                    isinstance(x, Tensor) and not is_traced(x) and id(x) not in held
                    for x in tree_leaves(new)
                ):  # a built-in optimizer makes its state outside the graph, once and for all
                    watched.before[key] = new
                    watched.live.pop(key, None)
                    self.add(new, watched.name)
                elif key in watched.live and not (watched.is_optimizer_state or _is_live(new)):
                    raise TracingError(
                        f"{watched.name}[{key!r}] is set inside the graph, where that would happen "
                        "only once. Set it between calls, or pass the scheduler to add_optimizer "
                        "as lr_sch."
                    )
                elif not self._is_left_as_a_tally(watched, key, new):
                    assignments.append(Assignment(watched.container, key, new))
            watched.take_back()
        return assignments

    def _is_left_as_a_tally(self, watched: Watched, key: Any, new: Any) -> bool:
        """A count or a log that the code never reads changes no result, and is like `print`."""
        tallies = self._tallied - self._read
        if watched.name.rpartition(".")[2] in tallies and _is_plain(watched.changes()):
            self.seen.pop(id(watched.container), None)
        elif key in tallies and _is_plain(new):
            warnings.warn(
                f"{watched.name_of(key)} changed while {self._tracer.name} was traced, and replays "
                "will not change it again. A counter that a graph advances must be a tensor.",
                stacklevel=2,
            )
            watched.only = set(watched.before if watched.only is None else watched.only) - {key}
        else:
            return False
        watched.before[key] = new
        return True

    def undo(self) -> None:
        """After a failed trace: put everything back as it was."""
        for watched in self.seen.values():
            watched.take_back()


def is_plain_object(thing: Any) -> bool:
    """Whether its attributes are the user's to read and set. Optimizers report themselves."""
    kind = type(thing)
    if isinstance(thing, ModuleType):
        return _is_users(thing.__name__)
    if not isinstance(getattr(thing, "__dict__", None), dict) or isinstance(thing, Tensor):
        return False
    if kind in (SimpleNamespace, argparse.Namespace) or issubclass(kind, SchedulerBase):
        return True
    return _is_users(kind.__module__) and not issubclass(kind, OptimizerBase)


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _dicts(things: list[Any]) -> list[dict[Any, Any]]:
    return [x for x in things if isinstance(x, dict)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_plain(value: Any) -> bool:
    return all(isinstance(x, int | float | str | None) for x in tree_leaves(value))


def _is_live(value: Any) -> bool:
    return any(isinstance(x, Live) for x in tree_leaves(value))
