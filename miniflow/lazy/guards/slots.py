"""One way to read and write the places where Python keeps things: dicts, lists, closures,
classes, and objects with `__slots__`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CellType, MemberDescriptorType
from typing import Any

ABSENT: Any = object()
LONGEST_WATCHED = 4096  # a longer container is data, such as a vocabulary


def items(container: Any) -> dict[Any, Any]:
    if isinstance(container, CellType):
        return {} if (value := _contents(container)) is ABSENT else {None: value}
    if isinstance(container, dict | list):
        # What is stored, since a subclass's `__getitem__` may make something new at each read.
        return dict(dict.items(container) if isinstance(container, dict) else enumerate(container))
    if isinstance(container, type):
        return dict(vars(container))
    members = [pair for kind in type(container).__mro__ for pair in vars(kind).items()]
    names = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return {name: getattr(container, name) for name in names if hasattr(container, name)}


def get(container: Any, key: Any) -> Any:
    return reader(container, key)()


def reader(container: Any, key: Any) -> Callable[[], Any]:
    """What gives a slot's value of the moment. Each call of a graph reads many."""
    if isinstance(container, dict | type):
        table = vars(container) if isinstance(container, type) else container
        return functools.partial(table.get, key, ABSENT)
    if isinstance(container, CellType):
        return functools.partial(_contents, container)
    if isinstance(container, list):
        return lambda: container[key] if key < len(container) else ABSENT
    return functools.partial(getattr, container, key, ABSENT)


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
            container[key : key + 1] = [value]  # which may append
    elif not isinstance(container, dict):
        delattr(container, key) if value is ABSENT else setattr(container, key, value)
    elif value is ABSENT:
        container.pop(key, None)
    else:
        container[key] = value


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, int | float | str | bytes) and a == b


@dataclass(eq=False)
class Watched:
    """A container, with what it held when the trace first met it."""

    container: Any
    name: str
    before: dict[Any, Any]
    only: set[Any] | None = None  # the keys that the code can read, if not all
    live: dict[Any, Any] = field(default_factory=dict)  # the stand-ins put in for numbers
    is_namespace: bool = False  # then other code, in other threads, may assign to the other keys
    is_optimizer_state: bool = False
    is_shared: bool = False  # more than one way leads to it

    def changes(self) -> dict[Any, Any]:
        """The new value under each key that has been assigned to since."""
        before, now = self.before | self.live, items(self.container)
        keys = [key for key in before | now if not self.is_namespace or key in (self.only or ())]
        found = {key: now.get(key, ABSENT) for key in keys}
        return {key: new for key, new in found.items() if not same(new, before.get(key, ABSENT))}

    def take_back(self) -> None:
        for key in self.changes() | self.live:
            put(self.container, key, self.before.get(key, ABSENT))

    def name_of(self, key: Any) -> str:
        return f"{self.name}.{key}" if isinstance(key, str) else self.name
