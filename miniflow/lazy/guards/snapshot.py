"""The Python state as a program needs it to be. Checking is on every call's path, so it is quick.

Most slots must hold the very object that the trace saw. One that the program itself assigns to
holds another tensor at each call, and so does a `.grad`. Such tensors are "carried": they are
hidden arguments, and only their layouts must stay.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Callable
from types import CellType
from typing import Any

from miniflow.core.pytree import containers, tree_leaves
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Tracer
from miniflow.lazy.guards.signature import signature
from miniflow.lazy.guards.slots import ABSENT, Watched, get, items, reader, same
from miniflow.lazy.guards.watch import Assignment
from miniflow.runtime import _native

_TENSOR_STATE = operator.attrgetter("_storage", "_meta", "_requires_grad")
_HOOKS = operator.attrgetter("_hooks", "_accumulation_hooks")
Slot = tuple[Watched, Any]


class Snapshot:
    def __init__(
        self,
        seen: dict[int, Watched],
        assignments: list[Assignment],
        tracer: Tracer,
        hooked: list[Tensor],
    ) -> None:
        """The program runs the hooks of the tensors in `hooked`, if they have any."""
        self._hooked = hooked
        self._hooks = [tuple(map(copy.copy, _HOOKS(x))) for x in hooked]
        assigned = [(seen[id(c)], key) for c, key, _ in assignments if id(c) in seen]
        gradients = [(w, "_grad") for w in seen.values() if w.before.get("_grad") is not None]
        loose = [(w, key) for w, key in dict.fromkeys(assigned + gradients) if _has_parts(w, key)]
        exact = _exact_slots(seen, assigned, loose)
        if not _may_carry(seen, assigned, loose, exact, tracer):
            loose, exact = [], _exact_slots(seen, assigned, [])
        self._loose = [(w.container, key) for w, key in loose]
        self._loose_names = ", ".join(dict.fromkeys(w.name_of(key) for w, key in loose))
        self._layouts = self._loose_layouts()

        # Containers that must stay as a whole are checked in one sweep, and the others by key.
        self._whole: list[Watched] = []
        self._lengths: list[tuple[Any, int, str]] = []
        self._slots: list[tuple[Callable[[], Any], Any, bool, str]] = []
        for w, before in exact.items():
            is_complete = w.only is None and isinstance(w.container, dict | list)
            if is_complete and not w.live and before.keys() == w.before.keys():
                self._whole.append(w)
                continue
            # A new attribute may hide the class's. A new global variable hides nothing.
            if not isinstance(w.container, CellType) and not w.is_namespace:
                self._lengths.append((w.container, len(w.before), w.name))
            self._slots += [
                (reader(w.container, k), x, k in w.live, w.name_of(k)) for k, x in before.items()
            ]
        self._containers = [w.container for w in self._whole]
        self._contents = [_flat(w.container) for w in self._whole]

        carried = {id(x._storage) for x in self.carried()}
        captured = [x for x in tracer.captured_tensors.values() if id(x._storage) not in carried]
        held = [x for before in exact.values() for x in before.values() if isinstance(x, Tensor)]
        self._tensors = list(dict.fromkeys(captured + held))
        self._tensor_states = list(map(_TENSOR_STATE, self._tensors))

    def carried(self) -> list[Tensor]:
        found = tree_leaves([get(*slot) for slot in self._loose]) if self._loose else []
        return list(dict.fromkeys(x for x in found if isinstance(x, Tensor)))

    def _loose_layouts(self) -> Any:
        tensors: list[Tensor] = []
        try:
            layouts = signature([get(*slot) for slot in self._loose], tensors)
        except TypeError:  # something that no signature describes has been put there
            return None
        first: dict[Tensor, int] = {}
        return layouts, [first.setdefault(x, i) for i, x in enumerate(tensors)]

    def difference(self) -> str | None:
        """What has changed, in words; None if nothing has."""
        at: int | None = 0
        while (at := _native.first_changed(self._containers, self._contents, at or 0)) is not None:
            w, contents = self._whole[at], _flat(self._containers[at])
            now = items(w.container)
            for key in w.before | now:
                if not same(w.before.get(key, ABSENT), now.get(key, ABSENT)):
                    return f"{w.name_of(key)} changed"
            if list(w.before) != list(now):
                return f"the order of {w.name} changed"
            self._contents[at] = contents  # other objects, with the same values
        for read, old, is_live, name in self._slots:
            new = read()
            if new is not old and not (type(old) is type(new) if is_live else same(old, new)):
                return f"{name} changed"
        for container, length, name in self._lengths:
            if len(container) != length:
                return f"{name} changed"
        if list(map(_HOOKS, self._hooked)) != self._hooks:
            return "a hook was added to a parameter, or removed from one"
        if self._loose and self._loose_layouts() != self._layouts:
            return f"a shape or a value in {self._loose_names} changed"
        if list(map(_TENSOR_STATE, self._tensors)) != self._tensor_states:
            return (
                "a tensor that it uses got other memory, or began or ceased to require a gradient"
            )
        return None


def _flat(container: dict[Any, Any] | list[Any]) -> tuple[Any, ...]:
    """What is stored in it, whatever a subclass's methods would say."""
    if isinstance(container, dict):
        return tuple(itertools.chain.from_iterable(dict.items(container)))
    return tuple(list.__iter__(container))


def _has_parts(watched: Watched, key: Any) -> bool:
    """Whether the slot holds a tensor, or tensors and plain values in a nest."""
    old = watched.before.get(key)
    has_parts = key not in watched.live and (isinstance(old, Tensor | tuple) or containers(old))
    return bool(has_parts) and all(type(x).__hash__ for x in tree_leaves(old))


def _inside(seen: dict[int, Watched], slots: list[Slot]) -> set[Watched]:
    inner = containers([watched.before[key] for watched, key in slots])
    return {seen[id(container)] for container in inner if id(container) in seen}


def _exact_slots(
    seen: dict[int, Watched], assigned: list[Slot], loose: list[Slot]
) -> dict[Watched, dict[Any, Any]]:
    """For each container, what must be under each of the keys that matter."""
    exact = {}
    skipped = _inside(seen, loose)
    for w in (w for w in seen.values() if w not in skipped):
        exact[w] = {key: x for key, x in w.before.items() if w.only is None or key in w.only}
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
    """Whether the program can have got at the contents of these slots in no other way."""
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
