"""A restricted unpickler: it builds plain containers, and calls only the allowed functions.

Python's own unpickler is unsafe even with a restricted `find_class`: a few bytes can still make it
allocate gigabytes, hash for ever, or set attributes on the allowed objects.
"""

from __future__ import annotations

import pickletools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from miniflow.base.errors import ArgumentError, require

_LITERALS = {
    "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE",
    "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BINSTRING", "SHORT_BINSTRING",
}  # fmt: skip
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_LARGEST_KEY = 64  # the most values in a tuple that is used as a key, which bounds hashing
# A pickle can pass one long list to many calls, so the calls get a budget: in total they may
# process this many items for each byte of the pickle.
_COPIES_PER_BYTE = 8


class Internal:
    """A value that a pickle may pass to a call, but may not include in its result."""


class Function(Internal):
    """An allowed global that a pickle may call."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call


class _Arguments(tuple[Any, ...], Internal):
    """A tuple that holds an `Internal` value, and is therefore internal itself."""


def _plain(value: Any) -> Any:
    require(not isinstance(value, Internal), "it holds a class, a function or a bare storage")
    return value


def _key(value: Any) -> Any:
    pending, count = [_plain(value)], 0
    while pending:
        item = pending.pop()
        count += len(item) if isinstance(item, tuple | frozenset) else 0
        require(count <= _LARGEST_KEY, f"a key is made of over {_LARGEST_KEY} values")
        pending += item if isinstance(item, tuple | frozenset) else ()
    return value


def _set(items: list[Any] | tuple[()] = ()) -> set[Any]:
    require(type(items) in (list, tuple), "a set must be made of a list")
    return set(map(_key, items))


def _counter(counts: dict[Any, int]) -> Counter[Any]:
    require(type(counts) is dict, "a Counter must be made of a dict")
    return Counter(counts)


def _bytes(text: str = "", encoding: str = "latin1") -> bytes:
    require(encoding == "latin1", "bytes must be spelled in latin1")
    return str.encode(text, encoding)


_BUILT_IN = {
    "builtins.bytes": Function(_bytes),
    "builtins.complex": Function(lambda real, imag: complex(float(real), float(imag))),
    "builtins.frozenset": Function(lambda items=(): frozenset(_set(items))),
    "builtins.set": Function(_set),
    "_codecs.encode": Function(_bytes),
    "collections.Counter": Function(_counter),
    "collections.OrderedDict": Function(lambda: OrderedDict()),
}


def unpickle(data: bytes, allowed: Mapping[str, Any], persistent: Callable[[Any], Any]) -> Any:
    """Evaluate a pickle.

    `allowed` maps dotted names to the globals that the pickle may use besides the built-in
    containers. `persistent` resolves the pickle's persistent ids.
    """
    machine = _Machine({**_BUILT_IN, **allowed}, persistent, _COPIES_PER_BYTE * len(data))
    for opcode, argument, _ in pickletools.genops(data):
        machine.step(opcode.name, argument)
    return _plain(machine.stack.pop())


class _Machine:
    def __init__(
        self, allowed: Mapping[str, Any], persistent: Callable[[Any], Any], budget: int
    ) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []  # the stacks below each open mark
        self._memo: dict[int, Any] = {}
        self._allowed, self._persistent, self._budget = allowed, persistent, budget

    def step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                list.extend(self.stack[-1], map(_plain, items))
            case "ADDITEMS":
                items = self._take(None)
                set.update(self.stack[-1], map(_key, items))
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                require(isinstance(self.stack[-1], dict), "only a dict takes keys")
                for key, value in zip(items[::2], items[1::2], strict=True):
                    self.stack[-1][_key(key)] = _plain(value)
            case "BUILD":  # a state dict has the versions of its modules in an attribute
                state, target = self.stack.pop(), self.stack[-1]
                is_known = type(target) is OrderedDict and type(state) is dict and len(state) == 1
                require(is_known and "_metadata" in state, "it sets the state of an object")
                target._metadata = state["_metadata"]
            case _:
                value = self._value(opcode, argument)  # this may replace `self.stack`
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if opcode in _EMPTY:
                return _EMPTY[opcode]()
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                items = self._take(int(opcode[5:]) if opcode[5:] else None)
                return (_Arguments if any(isinstance(x, Internal) for x in items) else tuple)(items)
            case "FROZENSET":
                return frozenset(map(_key, self._take(None)))
            case "GLOBAL" | "INST":
                return self._global(argument.split(" "), is_called=opcode == "INST")
            case "STACK_GLOBAL":
                return self._global(self._take(2), is_called=False)
            case "BINPERSID":
                return self._persistent(self.stack.pop())
            case "REDUCE":
                return self._call(*self._take(2))
        raise ArgumentError(f"its pickle uses the instruction {opcode}, which is not allowed")

    def _take(self, count: int | None) -> list[Any]:
        """Pop the top `count` values or, if `count` is None, all values since the last mark."""
        if count is None:
            items, self.stack = self.stack, self._outer.pop()
            return items
        return [self.stack.pop() for _ in range(count)][::-1]

    def _global(self, parts: Iterable[str], is_called: bool) -> Any:
        name = ".".join(parts).replace("__builtin__.", "builtins.", 1)
        if is_called or name not in self._allowed:
            raise ArgumentError(
                f"it names {name[:200]!r}, which is not allowed: only tensors and plain containers "
                "load, and nothing in a file is ever executed"
            )
        return self._allowed[name]

    def _call(self, function: Any, arguments: Any) -> Any:
        is_call = isinstance(function, Function) and isinstance(arguments, tuple)
        require(is_call, "it calls something that is not a function")
        self.spend(len(arguments))
        self.spend(sum(len(x) for x in arguments if isinstance(x, str | tuple | list | dict)))
        return function.call(*arguments)

    def spend(self, count: int) -> None:
        self._budget -= count
        require(self._budget >= 0, "its pickle copies the same values over and over")
