"""Finds the assignments that traced code made to Python state, such as `self.cache = k`.

The assigned tensors are traced and have no data. So the assignments are undone after the trace, and
are made again with real tensors after each replay.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.base.errors import ReplayError, TracingError
from miniflow.core.live import Live
from miniflow.core.pytree import tree_leaves
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import is_traced
from miniflow.lazy.guards.code import is_only_appended_to
from miniflow.lazy.guards.slots import ABSENT, Watched, put, same
from miniflow.lazy.guards.watch import Watch


class Assignment(NamedTuple):
    """`container[key] = value`."""

    container: Any
    key: Any
    value: Any  # a pytree of traced tensors, live numbers and plain values


def find_assignments(watch: Watch) -> list[Assignment]:
    """Compare each watched container with its old contents, and list what a replay must assign."""
    assignments = []
    held = {id(x) for watched in watch.seen.values() for x in watched.before.values()}
    for watched in list(watch.seen.values()):
        changes = watched.changes()
        if watched.is_reordered():
            raise ReplayError(f"it changes the order of {watched.name}")
        if changes and _is_a_log(watched, changes, watch):
            watch.logs.append(watched.name)
            watched.only, watched.is_namespace = set(), True
            watched.adopted = dict.fromkeys(changes, ABSENT)
            continue
        for key, new in changes.items():
            leaves = tree_leaves(new)
            if watched.keeps_new_tensors and all(
                isinstance(x, Tensor) and not is_traced(x) and id(x) not in held for x in leaves
            ):  # a built-in optimizer creates real state tensors once, so they stay in place
                watched.adopted[key], watched.before[key] = watched.before.get(key, ABSENT), new
                watched.live.pop(key, None)
                watch.add(new, watched.name)
            elif _is_only_a_copy(new, watched.before.get(key), watch):
                put(watched.container, key, watched.before[key])
            elif key in watched.live and not (
                watched.keeps_new_tensors or any(isinstance(x, Live) for x in leaves)
            ):
                raise TracingError(
                    f"{watched.name}[{key!r}] is set inside the graph, where that would happen "
                    "only once. Set it between calls, or pass the scheduler to add_optimizer "
                    "as lr_sch."
                )
            else:
                assignments.append(Assignment(watched.container, key, new))
    return assignments


def _is_a_log(watched: Watched, changes: dict[Any, Any], watch: Watch) -> bool:
    """Whether this is a list that the code only appends plain values to, and never reads.

    Such a log changes no result, so appending is treated like `print`: replays leave it out.
    """
    is_plain = all(isinstance(x, int | float | str | None) for x in tree_leaves(changes))
    if not (isinstance(watched.container, list) and is_plain) or watched.is_shared:
        return False
    return is_only_appended_to(watched.name.rpartition(".")[2], watch.ran.values())


def _is_only_a_copy(new: Any, old: Any, watch: Watch) -> bool:
    """Whether an object was replaced by an equal copy, as einx does at every call."""
    if type(new) is not type(old) or watch.has_met(new) or not hasattr(new, "__dict__"):
        return False
    watched = watch.seen.get(id(vars(old)))
    was_read_whole = watched is not None and watched.used().keys() >= vars(new).keys()
    return was_read_whole and _are_alike(vars(new), vars(old))


def _are_alike(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not isinstance(a, dict | list | set):
        return same(a, b)
    if isinstance(a, dict):
        return _are_alike(list(a), list(b)) and _are_alike(list(a.values()), list(b.values()))
    return a == b if isinstance(a, set) else len(a) == len(b) and all(map(_are_alike, a, b))
