"""Replaces an optimizer's numbers by live numbers for the duration of a trace.

A learning rate or a step count changes at every step, and a guard on its value would force a new
trace each time. A live number (core/live.py) is a *stand-in* that each replay reads again.
"""

from __future__ import annotations

from types import FunctionType
from typing import Any

from miniflow.core.live import Guard, Live
from miniflow.core.protocols import OptimizerBase
from miniflow.lazy.guards.code import global_names, is_followed
from miniflow.lazy.guards.watch import Watch


def watch_optimizer(watch: Watch, optimizer: OptimizerBase, guards: list[Guard]) -> None:
    """Put stand-ins into the optimizer's groups, state and attributes, before code reads them."""
    name, attributes = type(optimizer).__name__, vars(optimizer)
    groups, state = attributes.get("param_groups", []), attributes.get("state", {})
    states = [x for x in state.values() if isinstance(x, dict)]
    # A dict that is already watched may already have been read, so it keeps its plain numbers.
    tables = [x for x in (*groups, *states, attributes) if id(x) not in watch.seen]
    for group in groups:
        watch.container(group, f"{name}.param_groups", set())
    watch.container(attributes, name, set()).keeps_new_tensors = True
    for table in (state, *states):
        watch.container(table, f"{name}.state", set()).keeps_new_tensors = True
    for table in () if _could_tell_a_stand_in(type(optimizer)) else tables:
        stand_ins = {key: _stand_in(table, key, guards) for key in table}
        watch.seen[id(table)].live = live = {k: x for k, x in stand_ins.items() if x is not None}
        table.update(live)


def _could_tell_a_stand_in(kind: type) -> bool:
    """Whether the user's optimizer class uses `type`, the only way to notice a stand-in."""
    bases = [base for base in kind.__mro__ if is_followed(base.__module__)]
    functions = [getattr(x, "__wrapped__", x) for base in bases for x in vars(base).values()]
    codes = [x.__code__ for x in functions if isinstance(x, FunctionType)]
    return any("type" in (global_names(code) or ()) for code in codes)


def _stand_in(table: dict[Any, Any], key: Any, guards: list[Guard]) -> Any:
    value = table[key]
    if _is_number(value):
        return Live(lambda: table[key], value, guards)
    if type(value) is tuple and value and all(map(_is_number, value)):
        return tuple(
            Live(lambda i=i: table[key][i], x, guards)  # type: ignore[misc]
            for i, x in enumerate(value)
        )
    return None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
