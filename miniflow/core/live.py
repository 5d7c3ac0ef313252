"""Python numbers that stay live inside a graph, such as learning rates and random keys."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from miniflow.base.meta import NUMBER_METAS


class Live:
    """Stands for a number while a graph is traced. Each replay works it out again from `source`.

    Ops take it wherever they take a number, and arithmetic on it stays live. Python that needs its
    value, such as an `if`, gets today's, and the graph is traced again when that answer changes.
    """

    __slots__ = ("_guards", "_meta", "source", "value")

    def __init__(self, source: Callable[[], Any], value: Any, guards: list[Guard]) -> None:
        self.source, self.value, self._guards = source, value, guards
        self._meta = NUMBER_METAS[type(value)]

    def map(self, function: Callable[..., Any], *others: Any) -> Live:
        """The live result of `function(self, *others)`."""
        operands = (self, *others)
        return Live(
            lambda: function(*(x.source() if isinstance(x, Live) else x for x in operands)),
            function(*(x.value if isinstance(x, Live) else x for x in operands)),
            self._guards,
        )

    def frozen(self) -> Any:
        self._guards.append((self.source, self.value))
        return self.value

    def __bool__(self) -> bool:
        return self.map(bool).frozen()

    def __float__(self) -> float:
        return float(self.frozen())

    def __int__(self) -> int:
        return self.map(int).frozen()

    def __index__(self) -> int:
        return operator.index(self.frozen())

    def __hash__(self) -> int:
        return hash(self.frozen())

    def __neg__(self) -> Live:
        return self.map(operator.neg)

    def __abs__(self) -> Live:
        return self.map(abs)

    def __round__(self, digits: int | None = None) -> Any:
        return self.map(round).frozen() if digits is None else self.map(round, digits)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __repr__(self) -> str:
        return f"live({self.value})"


Guard = tuple[Callable[[], Any], Any]  # holds while calling the first gives the second


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Live, Any], Any]:
    def method(self: Live, other: Any) -> Any:
        is_number = isinstance(other, Live | int | float)
        return self.map(function, other) if is_number else NotImplemented

    return method


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: function(b, a)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Live, f"__{_name}__", _binary(getattr(operator, _name)))
    setattr(Live, f"__r{_name}__", _binary(_swapped(getattr(operator, _name))))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Live, f"__{_name}__", _binary(getattr(operator, _name)))


def as_float(number: Any) -> Any:
    """`float(number)`, except that a live number stays live."""
    return number.map(float) if isinstance(number, Live) else float(number)
