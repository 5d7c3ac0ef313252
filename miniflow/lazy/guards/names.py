"""What a function's code mentions, read from its bytecode."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Names(NamedTuple):
    variables: set[str]  # the global ones
    attributes: set[str]  # strings count too, for getattr
    tallied: set[str]  # as x is in `x += 1`, `x[0] += 1` and `x.append(y)`
    read: set[str]  # in any other way


@functools.lru_cache(1024)
def names_in(code: CodeType) -> Names:
    """Those of its inner functions are included."""
    strings = {x for x in code.co_consts if isinstance(x, str)}
    names = Names(set(), {*code.co_names, *strings}, set(), set())
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    for op, second, third in zip(ops, ops[1:], [*ops[2:], ops[-1]]):
        if op.opname.endswith("_GLOBAL"):
            names.variables.add(op.argval)
        if op.opname in _LOADS:
            counts = second.opname in _CONSTANTS and (
                third.argrepr == "+=" or third.opname == "COPY"
            )
            (names.tallied if counts or second.argval == "append" else names.read).add(op.argval)
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, CodeType)):
        for ours, theirs in zip(names, inner):
            ours.update(theirs)
    return names
