"""Live numbers: Python numbers that may change between the replays of a graph.

An ordinary number is fixed when it is traced. A learning rate or a random key changes at every
step, so the traced code gets a `Live` in its place, and each replay sends the current value to the
device. To *freeze* a live number is to use its value in Python. That adds a guard, a condition that
must still hold for the trace to be replayed.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from miniflow.base.frames import PACKAGE
from miniflow.base.meta import NUMBER_METAS


class Live:
    """Stands in for a number during a trace. Each replay gets the current value from `source()`.

    Ops accept a Live wherever they accept a number, and arithmetic on a Live gives another Live.
    Python code that needs the value, such as an `if`, gets the value at the time of the trace, and
    the graph is traced again when the answer changes. To code outside the engine, a Live looks like
    an ordinary number in every way except `type(x)`.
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
        """The value during the trace, with a guard that it is still the same at each replay."""
        self._guards.append((self.source, self.value))
        return self.value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` see a Live inside the engine, and an int or a float in user code."""
        return Live if _engine_is_asking() else type(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name) or _engine_is_asking():
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.frozen(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.frozen(), dtype)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Live:
        return self

    __copy__ = __deepcopy__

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

    def __pos__(self) -> Live:
        return self

    def __divmod__(self, other: Any) -> tuple[Live, Live]:
        return self.map(operator.floordiv, other), self.map(operator.mod, other)

    def __trunc__(self) -> int:
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.map(round).frozen() if digits is None else self.map(round, digits)

    def __format__(self, spec: str) -> str:
        return format(self.value if _engine_is_asking() else self.frozen(), spec)

    def __repr__(self) -> str:
        return f"live({self.value})" if _engine_is_asking() else repr(self.frozen())


Guard = tuple[Callable[[], Any], Any]  # (source, value): it holds while `source() == value`


def _engine_is_asking() -> bool:
    return sys._getframe(2).f_code.co_filename.startswith(PACKAGE)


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
