"""Checks, before each replay, that the watched Python state is still as the trace found it.

Most slots (see slots.py) are *exact*: they must hold the same object as in the trace, or an equal
plain value. But a slot that the traced code assigns to, as in `self.h = f(self.h)`, holds another
tensor at each call, and so does a `.grad`. Such a slot is *loose*, and its tensors are *carried*:
the program takes them as hidden arguments, so only their layouts must stay the same.

The check runs at every call, so most of it is a single native loop that compares pointers.
"""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from miniflow.core.pytree import containers, tree_leaves
from miniflow.core.tensor import Tensor, is_tensor
from miniflow.lazy.capture.tracer import Tracer
from miniflow.lazy.guards.assignments import Assignment
from miniflow.lazy.guards.signature import signature
from miniflow.lazy.guards.slots import ABSENT, Fact, Watched, get, items, same
from miniflow.runtime import _native

_TENSOR_FIELDS = ("_storage", "_meta", "_offset", "_requires_grad")
_tensor_state = operator.attrgetter(*_TENSOR_FIELDS)
_HOOKS = operator.attrgetter("_hooks", "_accumulation_hooks")
Slot = tuple[Watched, Any]
NEVER_AGAIN = object()  # as a Change's value, it says that no later call can match this call


class Change(NamedTuple):
    """A difference that keeps a trace from being replayed. `words` describes it to the user."""

    words: str
    value: object = None  # identifies the new state, so that the policy can see it recur


class Snapshot:
    def __init__(
        self,
        seen: dict[int, Watched],
        facts: list[Fact],
        assignments: list[Assignment],
        tracer: Tracer,
        hooked: list[Tensor],
    ) -> None:
        """`hooked` lists the tensors whose hooks are traced in, and so must not change."""
        self._hooked = hooked
        self._hooks = [tuple(map(copy.copy, _HOOKS(x))) for x in hooked]
        assigned = [(seen[id(c)], key) for c, key, _ in assignments if id(c) in seen]
        gradients = [(w, "_grad") for w in seen.values() if is_tensor(w.used().get("_grad"))]
        loose = [(w, key) for w, key in dict.fromkeys(assigned + gradients) if _has_parts(w, key)]
        exact = _exact_slots(seen, assigned, loose)
        if not _may_carry(seen, assigned, loose, exact, tracer):
            loose, exact = [], _exact_slots(seen, assigned, [])
        self._loose = [(w.container, key) for w, key in loose]
        self._loose_names = ", ".join(dict.fromkeys(w.name_of(key) for w, key in loose))
        self._layouts = self._loose_layouts()

        self._tables = _Tables()
        self._sized: list[Watched] = []  # containers that must not gain a key
        self._live: list[Fact] = []  # live numbers, of which only the types must stay the same
        facts = list(facts)
        for w, before in exact.items():
            is_complete = w.only is None and not w.live and before.keys() == w.before.keys()
            if is_complete and isinstance(w.container, dict | list | type):
                self._tables.add(_table(w.container), None, functools.partial(_any_change, w))
                continue
            if w.only is None and isinstance(w.container, dict | list | Tensor):
                self._sized.append(w)
            self._live += [w.fact(key) for key in before if key in w.live]
            keys = [key for key in before if key not in w.live]
            if keys and isinstance(w.container, dict):
                explain = functools.partial(_first_change, list(map(w.fact, keys)))
                self._tables.add(w.container, keys, explain)
            else:
                facts += map(w.fact, keys)
        self._facts = facts
        self._readers, self._values = [x[0] for x in facts], [x[1] for x in facts]
        self._sized_tables = [_table(w.container) for w in self._sized]
        self._lengths = list(map(len, self._sized_tables))

        carried = {id(x._storage) for x in self.carried()}
        captured = [x for x in tracer.captured_tensors.values() if id(x._storage) not in carried]
        held = [x for before in exact.values() for x in before.values() if isinstance(x, Tensor)]
        for x in dict.fromkeys(captured + held):
            explain = functools.partial(_tensor_change, x, _tensor_state(x))
            self._tables.add(vars(x), _TENSOR_FIELDS, explain)

    def carried(self) -> list[Tensor]:
        """The tensors that the loose slots hold now."""
        found = tree_leaves([get(*slot) for slot in self._loose]) if self._loose else []
        return list(dict.fromkeys(x for x in found if isinstance(x, Tensor)))

    def _loose_layouts(self) -> Any:
        tensors: list[Tensor] = []
        try:
            layouts = signature([get(*slot) for slot in self._loose], tensors)
        except TypeError:  # a slot now holds something that no signature can describe
            return None
        first: dict[Tensor, int] = {}
        return layouts, [first.setdefault(x, i) for i, x in enumerate(tensors)]

    def difference(self) -> Change | None:
        """The first change that is found, or None if the trace can be replayed."""
        if change := self._tables.difference():
            return change
        are_the_same = all(map(operator.is_, map(operator.call, self._readers), self._values))
        if not are_the_same and (change := _first_change(self._facts)):
            return change
        if (lengths := list(map(len, self._sized_tables))) != self._lengths:
            for w in self._sized:
                if len(now := items(w.container)) != len(w.before):
                    return Change(f"{w.name} changed", len(now))
            self._lengths = lengths  # a tensor only gained or lost one of the engine's own fields
        for read, old, name in self._live:
            if type(read()) is not type(old):
                return Change(f"{name} changed")
        if list(map(_HOOKS, self._hooked)) != self._hooks:
            return Change("a hook was added to a parameter, or removed from one")
        if self._loose and (layouts := self._loose_layouts()) != self._layouts:
            return Change(f"a shape or a value in {self._loose_names} changed", repr(layouts))
        return None


class _Tables:
    """Dicts and lists, which one native loop scans for items that are not the expected objects."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._expected: list[Any] = []
        self._details: list[tuple[Sequence[Any] | None, Callable[[], Change | None]]] = []

    def add(self, table: Any, keys: Sequence[Any] | None, explain: Callable[[], Any]) -> None:
        """Check these keys of `table`, or all keys if None.

        When an item is a different object, `explain()` returns the Change, or None if it is equal.
        """
        self._tables.append(table)
        self._expected.append(_flat(table, keys))
        self._details.append((keys, explain))

    def difference(self) -> Change | None:
        start = 0
        while (
            at := _native.first_changed(self._tables, self._expected, ABSENT, start)
        ) is not None:
            (keys, explain), start = self._details[at], at + 1
            if change := explain():
                return change
            self._expected[at] = _flat(self._tables[at], keys)  # equal values: expect these next
        return None


def _first_change(facts: list[Fact]) -> Change | None:
    for read, old, name in facts:
        if not same(old, new := read()):
            return Change(f"{name} changed", _token(new))
    return None


def _any_change(watched: Watched) -> Change | None:
    before, now = watched.before, items(watched.container)
    for key in before | now:
        if not same(before.get(key, ABSENT), new := now.get(key, ABSENT)):
            return Change(f"{watched.name_of(key)} changed", (len(now), _token(new)))
    return None if list(before) == list(now) else Change(f"the order of {watched.name} changed")


def _tensor_change(x: Tensor, state: Any) -> Change | None:
    words = "a tensor that it uses got other memory, or began or ceased to require a gradient"
    return None if _tensor_state(x) == state else Change(words)


def _token(value: Any) -> object:
    """Stands for a value in a Change. It is never an address, which would differ between runs."""
    if isinstance(value, tuple):
        return tuple(map(_token, value))
    return value if isinstance(value, int | float | str) else type(value)


def _table(container: Any) -> Any:
    """The dict or list that holds the container's items. For a class, `vars` gives only a proxy."""
    if isinstance(container, type):
        return gc.get_referents(vars(container))[0]
    return vars(container) if isinstance(container, Tensor) else container


def _flat(table: Any, keys: Sequence[Any] | None) -> Any:
    """The table's stored keys and values as one flat sequence, bypassing a subclass's methods."""
    if keys is not None:
        return [x for key in keys for x in (key, dict.get(table, key, ABSENT))]
    if isinstance(table, dict):
        return tuple(itertools.chain.from_iterable(dict.items(table)))
    return tuple(list.__iter__(table))


def _has_parts(watched: Watched, key: Any) -> bool:
    """Whether the slot holds a tensor, or a pytree of tensors and hashable values."""
    old = watched.before.get(key)
    has_parts = key not in watched.live and (isinstance(old, Tensor | tuple) or containers(old))
    return bool(has_parts) and all(type(x).__hash__ for x in tree_leaves(old))


def _inside(seen: dict[int, Watched], slots: list[Slot]) -> set[Watched]:
    inner = containers([watched.before[key] for watched, key in slots])
    return {seen[id(container)] for container in inner if id(container) in seen}


def _exact_slots(
    seen: dict[int, Watched], assigned: list[Slot], loose: list[Slot]
) -> dict[Watched, dict[Any, Any]]:
    """For each container, the value that each of its exact slots must hold."""
    exact = {}
    skipped = _inside(seen, loose)
    for w in (w for w in seen.values() if w not in skipped):
        exact[w] = w.used()
    for w, key in assigned:
        exact.get(w, {})[key] = w.before.get(key, ABSENT)
    for w, key in loose:
        exact.get(w, {}).pop(key, None)
    return exact


def _may_carry(
    seen: dict[int, Watched],
    assigned: list[Slot],
    loose: list[Slot],
    exact: dict[Watched, dict[Any, Any]],
    tracer: Tracer,
) -> bool:
    """Whether the loose slots' tensors can become hidden arguments.

    Arguments are copied in, so the program must not reach their memory by any other path.
    """
    if not loose:
        return True
    changed = {watched for watched, _ in assigned}
    if any(watched.is_shared or watched in changed for watched in _inside(seen, loose)):
        return False
    olds = {x for x in tree_leaves([w.before[key] for w, key in loose]) if isinstance(x, Tensor)}
    read = [x for x in olds if id(x._storage) in tracer.captured]
    others = [x for before in exact.values() for x in before.values()]
    others += [x for each in others if isinstance(each, tuple) for x in each]
    storages = {id(x._storage) for x in read}
    if len(storages) < len(read) or any(x.requires_grad for x in read):
        return False
    if any(isinstance(x, Tensor) and id(x._storage) in storages for x in others):
        return False
    return all(x._meta.is_dense and x._meta.nbytes == x._storage.nbytes for x in read)
