"""Pytrees: lists, tuples, dicts and dataclasses, nested to any depth.

Anything else inside a pytree, such as a tensor, is a *leaf*. A *record* is an instance of a
dataclass. The arguments and the results of a graph are pytrees.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Container
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any, kept: Container[int] = ()) -> Any:
    """A copy of `tree` in which every leaf is replaced by `function(leaf)`.

    A container whose id is in `kept` counts as a leaf, as does an object whose `__dict__` is there.
    """
    if kept and (id(tree) in kept or id(getattr(tree, "__dict__", None)) in kept):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [tree_map(function, item, kept) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        if getattr(tree, "__dict__", None) is tree:  # a dict whose items are its attributes
            mapped.__dict__ = mapped
        for key, item in tree.items():
            mapped[key] = tree_map(function, item, kept)
        return mapped
    if is_record(tree):
        record = copy.copy(tree)
        for name, item in record_items(tree).items():
            object.__setattr__(record, name, tree_map(function, item, kept))
        return record
    return function(tree)


def tree_leaves(tree: Any, kept: Container[int] = ()) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree, kept)
    return found


def containers(tree: Any) -> list[Any]:
    """The lists, dicts and dataclasses in `tree`, in order, and each dataclass's `__dict__`."""
    if is_record(tree) and hasattr(tree, "__dict__"):
        return [tree, vars(tree), *containers(tuple(record_items(tree).values()))]
    if not isinstance(tree, tuple | list | dict):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    inner = [container for item in items for container in containers(item)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


def is_record(tree: Any) -> bool:
    return dataclasses.is_dataclass(tree) and not isinstance(tree, type)


def record_items(record: Any) -> dict[str, Any]:
    """A dataclass's fields, followed by any other attributes, such as `__post_init__` may set."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return fields | getattr(record, "__dict__", {})
