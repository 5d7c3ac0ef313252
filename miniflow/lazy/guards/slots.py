"""Reads and writes every place where Python keeps a value through one interface.

A *container* is a dict, a list, a closure's cell, a class, a tensor, or an object with `__slots__`.
A *slot* is one key of a container, and a slot without a value reads as ABSENT. An ordinary object
is watched through its `__dict__`. A *fact* is a value that the trace depends on, with a function
that reads its current value.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, MemberDescriptorType
from typing import Any

from miniflow.core.protocols import ModuleBase
from miniflow.core.tensor import Tensor, own_attributes
from miniflow.lazy.guards.spies import SPIED_METHODS

Fact = tuple[Callable[[], Any], Any, str]  # (reader, value in the trace, name for messages)
ABSENT: Any = object()
LONGEST_WATCHED = 4096  # items in one container; the limit exists because each call checks them all
# Attributes that the spies, or Python itself, may add to a class. They are not state.
_BOOKKEEPING = (*SPIED_METHODS, "__slotnames__", "__annotations__")


def items(container: Any) -> dict[Any, Any]:
    if isinstance(container, CellType):
        return {} if (value := _contents(container)) is ABSENT else {None: value}
    if isinstance(container, dict | list):
        # Bypass a subclass's `__getitem__`, which may make a new object at each read.
        return dict(dict.items(container) if isinstance(container, dict) else enumerate(container))
    if isinstance(container, type):
        return {key: x for key, x in vars(container).items() if key not in _BOOKKEEPING}
    if isinstance(container, Tensor):
        return own_attributes(container)
    found = {name: get(container, name) for name in slot_names(type(container))}
    return {name: x for name, x in found.items() if x is not ABSENT}


def slot_names(kind: type) -> list[str]:
    members = [x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items()]
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def get(container: Any, key: Any) -> Any:
    return reader(container, key)()


def reader(container: Any, key: Any) -> Callable[[], Any]:
    """A function that returns the slot's current value. It is fast: each call reads many slots."""
    if isinstance(container, dict | type):
        table = vars(container) if isinstance(container, type) else container
        return functools.partial(table.get, key, ABSENT)
    if isinstance(container, CellType):
        return functools.partial(_contents, container)
    if isinstance(container, list):
        return lambda: container[key] if key < len(container) else ABSENT
    if isinstance(container, Tensor) or key in slot_names(type(container)):
        return functools.partial(getattr, container, key, ABSENT)
    return lambda: ABSENT  # the object has no such slot, so the attribute is its class's


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return ABSENT


def put(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, CellType):
        container.cell_contents = None if value is ABSENT else value
    elif isinstance(container, list):
        if value is ABSENT:
            del container[key:]
        else:
            container[key : key + 1] = [value]  # appends if `key` is the list's length
    elif not isinstance(container, dict):
        delattr(container, key) if value is ABSENT else setattr(container, key, value)
    elif value is ABSENT:
        container.pop(key, None)
    else:
        container[key] = value


def same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or are equal numbers, strings or tuples of such values."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float):
        return a.hex() == b.hex()
    return isinstance(a, int | str | bytes) and a == b


@dataclass(eq=False)
class Watched:
    """A container, with the contents that it had when the trace first reached it."""

    container: Any
    name: str
    before: dict[Any, Any]
    only: set[Any] | None = None  # the keys that the code has used; None means all of them
    live: dict[Any, Any] = field(default_factory=dict)  # the live numbers that were put in, by key
    is_namespace: bool = False  # as for globals, changes to unused keys are not the trace's doing
    assigned_by_others: set[Any] = field(default_factory=set)  # keys that other threads set
    keeps_new_tensors: bool = False  # real tensors put here stay, as an optimizer's new state does
    # The keys whose new values stay after the trace, with the old values in case the trace fails.
    adopted: dict[Any, Any] = field(default_factory=dict)
    is_shared: bool = False  # the code can reach it by more than one path

    def changes(self) -> dict[Any, Any]:
        """The new value of each key that has been assigned to since the container was reached."""
        before, now = self.before | self.live, items(self.container)
        keys = before | now if self.only is None or not self.is_namespace else self.only
        found = {key: now.get(key, ABSENT) for key in keys if key not in self.assigned_by_others}
        return {key: new for key, new in found.items() if not same(new, before.get(key, ABSENT))}

    def used(self) -> dict[Any, Any]:
        """The old value of each key that the trace depends on."""
        keys = self.before if self.only is None else self.only
        return {key: self.before.get(key, ABSENT) for key in keys}

    def fact(self, key: Any) -> Fact:
        return reader(self.container, key), self.before.get(key, ABSENT), self.name_of(key)

    def take_back(self) -> None:
        """Restore the old contents, in their old order."""
        for key in self.changes() | self.live:
            put(self.container, key, self.before.get(key, ABSENT))
        for key in self.before if self.is_reordered() else ():
            self.container[key] = self.container.pop(key)

    def is_reordered(self) -> bool:
        if self.only is not None or self.is_namespace or type(self.container) is not dict:
            return False
        now = [key for key in self.container if key in self.before]
        return any(map(operator.is_not, now, (key for key in self.before if key in self.container)))

    def name_of(self, key: Any) -> str:
        is_named = isinstance(key, str) and key not in ModuleBase._member_tables
        return f"{self.name}.{key}" if is_named else self.name
