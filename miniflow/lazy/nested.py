"""Takes the tensors out of nested arguments or results, and puts others in their places."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Container
from typing import Any

from miniflow.core.tensor import Tensor

_PLAIN = (str, int, bool, type(None))


def map_leaves(function: Callable[[Any], Any], tree: Any, kept: Container[int] = ()) -> Any:
    """The same lists, tuples, dicts and dataclasses, around `function` of everything else.

    The containers whose ids are in `kept` count as leaves, and so do their objects.
    """
    if kept and (id(tree) in kept or id(getattr(tree, "__dict__", None)) in kept):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item, kept) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        for key, item in tree.items():
            mapped[key] = map_leaves(function, item, kept)
        return mapped
    if _is_record(tree):
        record = copy.copy(tree)
        for field in dataclasses.fields(tree):
            item = map_leaves(function, getattr(tree, field.name), kept)
            object.__setattr__(record, field.name, item)
        return record
    return function(tree)


def leaves(tree: Any, kept: Container[int] = ()) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree, kept)
    return found


def containers(tree: Any) -> list[Any]:
    """The lists, dicts and dataclasses in it, in order. A dataclass brings its attribute dict."""
    if _is_record(tree) and hasattr(tree, "__dict__"):
        fields = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
        return [tree, vars(tree), *containers(tuple(fields))]
    if not isinstance(tree, tuple | list | dict):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    inner = [container for item in items for container in containers(item)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


def _is_record(tree: Any) -> bool:
    return dataclasses.is_dataclass(tree) and not isinstance(tree, type)


def signature(tree: Any, tensors: list[Tensor]) -> Any:
    """All that a trace may depend on, in hashable form. Appends the tensors, in order."""
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return tree._meta, tree.requires_grad, tree._edge is None
    if isinstance(tree, _PLAIN):
        return type(tree), tree
    if isinstance(tree, float):
        return float, tree.hex()
    if isinstance(tree, tuple | list):
        return type(tree), *[signature(item, tensors) for item in tree]
    if isinstance(tree, dict):
        return type(tree), *[(key, signature(item, tensors)) for key, item in tree.items()]
    if isinstance(tree, slice):
        return slice, signature((tree.start, tree.stop, tree.step), [])
    if _is_record(tree):
        fields = [getattr(tree, field.name) for field in dataclasses.fields(tree)]
        return type(tree), signature(fields, tensors)
    if type(tree).__hash__ is None:
        raise TypeError(
            f"a graph takes tensors and hashable values, in lists, tuples, dicts and dataclasses; "
            f"got {type(tree).__name__}"
        )
    return type(tree), tree
