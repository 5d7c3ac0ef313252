"""Host steps, which run Python code. Neither the native loop nor a CUDA graph can contain them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from miniflow.runtime.plan import Arguments, BoundPlan, Step


class HostStep(Step):
    """Calls `run` with the plan's arguments, for either device. Unlike other steps it may wait."""

    can_be_captured = False

    def __init__(self, name: str, run: Callable[[Arguments], None]) -> None:
        self.name, self.run = name, run


class Check(HostStep):
    """A host step that touches no memory, so a replay can run it first instead of pausing."""


def replayer_in_parts(
    launcher: Callable[[Sequence[Step]], Callable[..., None]],
    plans: Sequence[BoundPlan],
    as_one: Callable[[list[BoundPlan]], Callable[[], None]],
) -> Callable[[], None]:
    """Build a replay that pauses at the plans that cannot be captured.

    `as_one` turns each run of capturable plans into one call. The other plans launch one by one.
    """
    checks = [bound for bound in plans if _is_check(bound)]
    # An empty plan takes the place of each check, since `overlaps` counts positions in the list.
    rest = [bound._replace(steps=()) if _is_check(bound) else bound for bound in plans]
    parts: list[Callable[[], None]] = []
    for fits, run in itertools.groupby(checks + rest, _can_be_captured):
        if fits:
            parts.append(as_one(list(run)))
        else:
            parts += [functools.partial(launcher(x.steps), *x.arguments) for x in run]
    return in_turn(parts)


def in_turn(parts: Sequence[Callable[..., None]]) -> Callable[..., None]:
    def run(*arguments: float | None) -> None:
        for part in parts:
            part(*arguments)

    return parts[0] if len(parts) == 1 else run


def _is_check(bound: BoundPlan) -> bool:
    return len(bound.steps) == 1 and isinstance(bound.steps[0], Check)


def _can_be_captured(bound: BoundPlan) -> bool:
    return all(step.can_be_captured for step in bound.steps)
