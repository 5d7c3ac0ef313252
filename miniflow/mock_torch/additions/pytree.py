"""`torch.utils._pytree`: flattens and rebuilds nested containers, including libraries' classes."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

__all__ = [
    "SUPPORTED_NODES", "Context", "PyTree", "TreeSpec", "_dict_flatten", "_dict_flatten_with_keys",
    "_dict_unflatten", "_register_pytree_node", "register_pytree_node", "tree_flatten",
    "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten",
]  # fmt: skip

Context = PyTree = Any


def _dict_flatten(table: dict[Any, Any]) -> tuple[list[Any], Any]:
    return list(table.values()), list(table)


def _dict_flatten_with_keys(table: dict[Any, Any]) -> tuple[list[Any], Any]:
    return list(table.items()), list(table)


def _dict_unflatten(values: Iterable[Any], keys: Any) -> dict[Any, Any]:
    return dict(zip(keys, values))


# For each container class: a function from an instance to (children, context), and its inverse.
SUPPORTED_NODES: dict[Any, tuple[Callable[..., Any], Callable[..., Any]]] = {
    list: (lambda x: (x, None), lambda values, _: list(values)),
    tuple: (lambda x: (x, None), lambda values, _: tuple(values)),
    dict: (_dict_flatten, _dict_unflatten),
    collections.OrderedDict: (_dict_flatten, lambda x, keys: collections.OrderedDict(zip(keys, x))),
    collections.namedtuple: (lambda x: (x, type(x)), lambda values, kind: kind(*values)),
}


def register_pytree_node(cls: type, flatten_fn: Any, unflatten_fn: Any, **for_export: Any) -> None:
    """Treat instances of `cls` as containers, with functions to take them apart and rebuild."""
    SUPPORTED_NODES[cls] = flatten_fn, unflatten_fn


_register_pytree_node = register_pytree_node


@dataclasses.dataclass
class TreeSpec:
    """The structure of a nested container, without its leaves."""

    type: Any  # None for a leaf
    context: Any
    children: list[TreeSpec]

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.type is None:
            return next(leaves)
        values = [child._build(leaves) for child in self.children]
        return SUPPORTED_NODES[self.type][1](values, self.context)

    @property
    def num_leaves(self) -> int:
        return 1 if self.type is None else sum(child.num_leaves for child in self.children)


def tree_flatten(tree: Any, is_leaf: Any = None) -> tuple[list[Any], TreeSpec]:
    """The leaves of a nested container, and the `TreeSpec` that can rebuild the container."""
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    kind = collections.namedtuple if is_named else type(tree)
    if kind not in SUPPORTED_NODES or (is_leaf and is_leaf(tree)):
        return [tree], TreeSpec(None, None, [])
    children, context = SUPPORTED_NODES[kind][0](tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, TreeSpec(kind, context, [spec for _, spec in parts])


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    """Build the container that `treespec` describes, with the given leaves."""
    if len(leaves := list(leaves)) != treespec.num_leaves:
        raise ValueError(f"expected {treespec.num_leaves} leaves, got {len(leaves)}")
    return treespec._build(iter(leaves))


def tree_leaves(tree: Any, is_leaf: Any = None) -> list[Any]:
    """The leaves of a nested container, in order."""
    return tree_flatten(tree, is_leaf)[0]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: Any = None) -> Any:
    """Apply `func` to the corresponding leaves of containers that have the same structure."""
    columns, specs = zip(*(tree_flatten(each, is_leaf) for each in (tree, *rests)))
    if any(spec != specs[0] for spec in specs[1:]):
        raise ValueError("tree_map: the trees must have one structure")
    return tree_unflatten(map(func, *columns), specs[0])


def tree_map_only(kinds: Any, func: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `func` to the leaves that are instances of `kinds`, and keep the other leaves."""
    return tree_map(lambda x: func(x) if isinstance(x, kinds) else x, tree)
