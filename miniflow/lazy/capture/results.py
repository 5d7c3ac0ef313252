"""Finds the tensors that leave a trace, by being returned or by being assigned to Python state.

These tensors become the program's results. A traced tensor has no data, so after each replay a real
tensor takes its place in the returned and assigned objects.
"""

from __future__ import annotations

import collections
import gc
from collections.abc import Callable
from enum import Enum
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from miniflow.base.errors import ReplayError
from miniflow.base.meta import Meta
from miniflow.core.protocols import ModuleBase
from miniflow.core.pytree import is_record, record_items
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.capture.tracer import is_traced


class Results(NamedTuple):
    tensors: list[Tensor]  # the program's results, before any gradients of a compiled backward
    views: dict[Tensor, Tensor]  # for tensors that share memory, the result that covers all of it
    gradients: dict[Tensor, Tensor]  # the `.grad` of each result that has one
    fresh_objects: set[int]  # the ids of the objects that each call makes anew
    stored_arguments: dict[Tensor, int]  # arguments that are stored unchanged, and their positions
    returns_a_view: bool  # a result is a view of an argument or of state; a replay gives a copy

    def real(self, values: list[Tensor]) -> dict[Tensor, Tensor]:
        """Map each traced tensor to its real tensor, given a replay's values for `tensors`."""
        real = dict(zip(self.tensors, values))
        for view, whole in self.views.items():
            real[view] = wrap(real[whole]._storage, view._meta, view._offset)
        for x, gradient in self.gradients.items():
            real[x]._grad = real[gradient]
        return real


def find_results(
    returned: Any, assigned: Any, arguments: list[Tensor], is_old: Callable[[Any], bool]
) -> Results:
    """`is_old(x)` says whether a container or an object existed before the call."""
    fresh: set[int] = set()
    stored = list(filter(is_traced, tensors_in(assigned, is_old, fresh)))
    positions = {x: i for i, x in enumerate(arguments) if any(x is y for y in stored)}
    stored = [x for x in stored if x not in positions]
    if any(x._requires_grad and x._edge is None for x in stored):
        raise ReplayError("it makes a parameter, and keeps it")
    given_back = tensors_in(returned, is_old, fresh)
    is_view = any(not is_traced(x) or x._storage.value.home for x in given_back)  # type: ignore[attr-defined]
    leaving = list(dict.fromkeys(given_back + stored))
    gradients = {x: x._grad for x in leaving if is_traced(x) and x._grad is not None}
    leaving = list(dict.fromkeys([*leaving, *gradients.values()]))

    # A tensor that is stored in Python state must keep sharing memory with its views, so their
    # whole storage is one result. Tensors that are only returned are copied out separately.
    sharers = collections.defaultdict(list)
    for x in filter(is_traced, leaving):
        sharers[x._storage].append(x)
    views: dict[Tensor, Tensor] = {}
    for first in stored:
        group = sharers.pop(first._storage, ())
        if len(group) > 1 and not any(x.requires_grad for x in group):
            meta = Meta([first._storage.nbytes // first.itemsize], first.dtype, first.device)
            views |= dict.fromkeys(group, wrap(first._storage, meta))
    tensors = list(dict.fromkeys(views.get(x, x) for x in leaving))
    return Results(tensors, views, gradients, fresh, positions, is_view)


def tensors_in(tree: Any, is_old: Callable[[Any], bool], fresh: set[int]) -> list[Tensor]:
    """The tensors in `tree`, including those in the attributes of objects that the call made.

    The ids of those objects are added to `fresh`, because each replay must copy them.
    """
    found, pending, seen = [], [tree], set()
    while pending:
        if isinstance(x := pending.pop(), Tensor):
            found.append(x)
        elif id(x) not in seen and not is_old(x):
            seen.add(id(x))
            if isinstance(x, tuple | list | dict):
                pending += reversed(list(x.values() if isinstance(x, dict) else x))
            elif is_record(x):
                pending += record_items(x).values()
            elif isinstance(x, ModuleBase) or not _can_be_copied(x):
                _refuse_if_traced(x)
            else:
                fresh.add(id(x))
                pending += getattr(x, "__dict__", {}).values()
    return found


def _can_be_copied(x: Any) -> bool:
    is_users = hasattr(x, "__dict__") and not isinstance(x, type | FunctionType | ModuleType | Enum)
    is_engines = type(x).__module__.startswith(("miniflow.base", "miniflow.core", "miniflow.ops"))
    return (is_users and not is_engines) or isinstance(x, set | np.ndarray)


def _refuse_if_traced(x: Any) -> None:
    inside = x.parameters() if isinstance(x, ModuleBase) else gc.get_referents(x)  # type: ignore[attr-defined]
    if any(isinstance(y, Tensor) and is_traced(y) for y in inside):
        raise ReplayError(f"it gives out a new {type(x).__name__} with tensors in it")
