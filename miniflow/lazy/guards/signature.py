"""Builds the key under which a call looks up its trace.

The key holds the *signature* of the arguments (their structure, each tensor's meta, and every other
value) and the engine's settings, such as autocast. A trace fits only calls with an equal key.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from miniflow.base.devices import defaults
from miniflow.base.errors import TracingError
from miniflow.core.modes import are_deterministic_algorithms_enabled, thread
from miniflow.core.pytree import is_record, record_items, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.guards.slots import items
from miniflow.ops.convolution import current_flags
from miniflow.ops.limits import get_default_dtype

_PLAIN = (str, int, bool, type(None))
_FIELDS = Tensor.__annotations__.keys()


class UntraceableArgument(TracingError, TypeError):
    """An argument is unhashable and is no pytree, so no signature can describe it."""


class Key(NamedTuple):
    arguments: Any
    repeated_argument: Any  # if a tensor is passed twice: each tensor's first position
    grad_mode: bool
    autocast: Any
    determinism: bool
    cudnn: tuple[bool, bool]
    default_dtype: Any
    default_device: Any

    def difference_from(self, older: Key) -> str:
        if older.arguments != self.arguments:
            old, new = _first_difference(older.arguments, self.arguments)
            return f"an argument's shape, dtype, layout or value changed from {old!r} to {new!r}"
        changed = next(name for name, old, new in zip(self._fields, older, self) if old != new)
        return f"the {changed.replace('_', ' ')} setting changed"


def key_of(arguments: Any, tensors: list[Tensor]) -> Key:
    """The key of a call. Also appends the tensors among the arguments to `tensors`, in order."""
    described, modes = signature(arguments, tensors), thread.modes
    ids = list(map(id, tensors))
    return Key(
        described,
        len(set(ids)) < len(ids) and tuple(map(ids.index, ids)),
        modes.grad_enabled,
        modes.autocast,
        are_deterministic_algorithms_enabled(),
        current_flags(),
        get_default_dtype(),
        defaults.stack[-1],
    )


def _first_difference(old: Any, new: Any) -> tuple[Any, Any]:
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return _first_difference(*next((a, b) for a, b in zip(old, new) if a != b))
    return old, new


def signature(tree: Any, tensors: list[Tensor]) -> Any:
    """A hashable description of a pytree. Also appends its tensors to `tensors`, in order."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        described = tree._meta, tree.requires_grad, tree._edge is None
        if type(tree) is Tensor and vars(tree).keys() <= _FIELDS:
            return described
        return *described, type(tree), _attributes(items(tree))
    if isinstance(tree, _PLAIN):
        return type(tree), tree
    if isinstance(tree, float):
        return float, tree.hex()
    if isinstance(tree, tuple | list):
        return _kind_of(tree), *[signature(item, tensors) for item in tree]
    if isinstance(tree, dict):
        return _kind_of(tree), *[(key, signature(item, tensors)) for key, item in tree.items()]
    if isinstance(tree, slice):
        return slice, signature((tree.start, tree.stop, tree.step), [])
    if is_record(tree):
        fields = {field.name for field in dataclasses.fields(tree)}
        parts = {
            name: x if name in fields else tree_map(_hashable, x)
            for name, x in record_items(tree).items()
        }
        return type(tree), signature(parts, tensors)
    if type(tree).__hash__ is None:
        raise UntraceableArgument(
            f"a graph takes tensors and hashable values, in lists, tuples, dicts and dataclasses; "
            f"got {type(tree).__name__}"
        )
    # With a custom `__eq__`, equal objects may still differ, so compare their attributes too.
    return type(tree) if type(tree).__eq__ is object.__eq__ else _kind_of(tree), tree


def _kind_of(thing: Any) -> Any:
    """The object's type, together with any attributes that it has besides its items."""
    if not isinstance(attributes := getattr(thing, "__dict__", None), dict):
        return type(thing)
    items = thing if isinstance(thing, dict) else {}
    others = {name: x for name, x in attributes.items() if name not in items}
    return type(thing), _attributes(others)


def _attributes(attributes: dict[str, Any]) -> Any:
    def described(x: Any) -> Any:
        return signature(x, []) if isinstance(x, (float, *_PLAIN)) else _Itself(x)

    return tuple((name, described(x)) for name, x in attributes.items())


class _Itself:
    """Wraps an object, so that it is hashed and compared by identity."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _hashable(x: Any) -> Any:
    return _Itself(x) if type(x).__hash__ is None else x
