"""Modules that hold other modules, or parameters, by position or by key."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any, Self

from miniflow.core.tensor import Tensor
from miniflow.nn.modules.module import Module
from miniflow.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    @property
    def _items(self) -> dict[str, Any]:
        return self._modules

    def _put(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def __len__(self) -> int:
        return len(self._items)


class _OfParameters(_Container):
    @property
    def _items(self) -> dict[str, Any]:
        return self._parameters

    def _put(self, name: str, item: Any) -> None:
        is_plain = isinstance(item, Tensor) and not isinstance(item, Parameter)
        self.register_parameter(name, Parameter(item) if is_plain else item)

    def _child_lines(self) -> list[str]:
        return [f"({name}): {p if p is None else p._meta}" for name, p in self._items.items()]


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._items.values())

    def _name_at(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} items")
        return list(self._items)[index]

    def _renumber(self, items: list[Any]) -> None:
        self._items.clear()
        self.extend(items)

    def _sliced(self, cut: slice) -> Self:
        return type(self)(list(self)[cut])  # type: ignore[call-arg]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._sliced(index)
        return self._items[self._name_at(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def append(self, module: Any) -> Self:
        """Add an item at the end, and return the container."""
        unused = (str(i) for i in itertools.count(len(self)) if str(i) not in self._items)
        self._put(next(unused), module)
        return self

    def extend(self, modules: Iterable[Any]) -> Self:
        """Add several items at the end, and return the container."""
        for item in list(modules):
            self.append(item)
        return self

    def insert(self, index: int, module: Any) -> Self:
        """Insert an item before `index`, renumber all the items, and return the container."""
        *items, added = self.append(module)
        items.insert(index, added)
        self._renumber(items)
        return self

    def pop(self, key: int | slice) -> Any:
        """Remove and return the item at an index, or a slice of items. The rest are renumbered."""
        item = self[key]
        del self[key]
        return item

    def __iadd__(self, other: Iterable[Any]) -> Self:
        return self.extend(other)

    def __add__(self, other: Iterable[Any]) -> Self:
        return type(self)().extend([*self, *other])


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def keys(self) -> KeysView[str]:
        """The keys, in the order of insertion."""
        return self._items.keys()

    def values(self) -> Iterable[Any]:
        """The values, in the order of insertion."""
        return self._items.values()

    def items(self) -> Iterable[tuple[str, Any]]:
        """The (key, value) pairs, in the order of insertion."""
        return self._items.items()

    def pop(self, key: str) -> Any:
        """Remove a key, and return its value."""
        return self._items.pop(key)

    def clear(self) -> None:
        """Remove every item."""
        self._items.clear()

    def update(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Add or replace items, from a mapping or from (key, value) pairs."""
        for key, item in dict(modules).items():
            self[key] = item


class Sequential(_List):
    """Calls its modules in order, passing each one's output to the next.

    Give the modules as separate arguments, or as one dict from names to modules.

    >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    >>> tuple(model(flow.ones(3, 4)).shape)
    (3, 2)
    >>> model[2]
    Linear(in_features=8, out_features=2, bias=True)
    """

    def __init__(self, *args: Any) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], Mapping)
        for name, module in args[0].items() if is_named else enumerate(args):
            self.add_module(str(name), module)

    def _sliced(self, cut: slice) -> Self:
        return type(self)(dict(list(self._modules.items())[cut]))

    def forward(self, input: Any) -> Any:
        for module in self._modules.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list that registers its modules, so that `parameters`, `to` and `state_dict` find them.

    Modules in a plain Python list are not found. A ModuleList has no `forward` of its own.

    >>> layers = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(2))
    >>> [name for name, _ in layers.named_parameters()]
    ['0.weight', '1.weight']
    """

    _without_forward = "has no forward(): call its modules in a loop, or use nn.Sequential instead"

    def __init__(self, modules: Iterable[Module | None] | None = None) -> None:
        super().__init__()
        is_iterable = isinstance(modules, Iterable) or hasattr(modules, "__getitem__")
        if isinstance(modules, Module) and not is_iterable:
            raise TypeError(
                f"{self._get_name()}: expected a list of modules, got a single "
                f"{modules._get_name()}: put it in a list, as in nn.ModuleList([layer])"
            )
        self.extend(() if modules is None else modules)

    def _child_lines(self) -> list[str]:
        """Consecutive modules that print alike share one entry."""
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            label = f"({start}-{start + count - 1}): {count} x" if count > 1 else f"({start}):"
            lines.append(f"{label} {text}")
            start += count
        return lines


class ModuleDict(_Dict):
    """A dict that registers its modules, so that `parameters`, `to` and `state_dict` find them."""

    def __init__(self, modules: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_OfParameters, _List):
    """A list whose tensors are registered as parameters."""

    def __init__(self, values: Iterable[Tensor | None] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_OfParameters, _Dict):
    """A dict whose tensors are registered as parameters."""

    def __init__(self, parameters: Mapping[str, Any] | Iterable[Any] | None = None) -> None:
        super().__init__()
        self.update(() if parameters is None else parameters)

    def get(self, key: str, default: Any = None) -> Any:
        """The parameter under `key`, or `default` if there is none."""
        return self._items.get(key, default)
