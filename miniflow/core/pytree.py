"""Pytrees: lists, tuples, dicts and dataclasses, nested to any depth around their leaves."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Container
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any, kept: Container[int] = ()) -> Any:
    """The same lists, tuples, dicts and dataclasses, around `function` of everything else.

    The containers whose ids are in `kept` count as leaves, and so do their objects.
    """
    if kept and (id(tree) in kept or id(getattr(tree, "__dict__", None)) in kept):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [tree_map(function, item, kept) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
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
    """The lists, dicts and dataclasses in it, in order. A dataclass brings its attribute dict."""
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
    """A dataclass's fields, and then its other attributes, such as those of `__post_init__`."""
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return fields | getattr(record, "__dict__", {})
