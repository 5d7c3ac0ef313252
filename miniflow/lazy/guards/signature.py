"""What a trace may depend on in its arguments."""

from __future__ import annotations

import dataclasses
from typing import Any

from miniflow.core.pytree import is_record, record_items, tree_map
from miniflow.core.tensor import Tensor

_PLAIN = (str, int, bool, type(None))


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
    if is_record(tree):
        fields = {field.name for field in dataclasses.fields(tree)}
        items = {
            name: x if name in fields else tree_map(_hashable, x)
            for name, x in record_items(tree).items()
        }
        return type(tree), signature(items, tensors)
    if type(tree).__hash__ is None:
        raise TypeError(
            f"a graph takes tensors and hashable values, in lists, tuples, dicts and dataclasses; "
            f"got {type(tree).__name__}"
        )
    return type(tree), tree


class _Itself:
    """Equal only to another that holds the very same object."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _hashable(x: Any) -> Any:
    return _Itself(x) if type(x).__hash__ is None else x
