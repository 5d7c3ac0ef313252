"""Steps that are Python code, which neither the native loop nor a CUDA graph can hold."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from miniflow.runtime.cuda.kernel import CudaStep, Enqueue

if TYPE_CHECKING:
    from miniflow.runtime.backend import Backend, Launch
    from miniflow.runtime.cuda.backend import CudaBackend
    from miniflow.runtime.plan import Arguments


class HostStep(CudaStep):
    """Calls `run` with the plan's arguments, for either device. Unlike other steps it may wait."""

    can_be_captured = False

    def __init__(self, name: str, run: Callable[[Arguments], None]) -> None:
        self.name, self.run = name, run

    def prepare(self, backend: CudaBackend) -> Enqueue:
        return lambda stream, arguments: self.run(arguments)


class Check(HostStep):
    """It touches no memory, so a replay makes it first and stays in one piece."""


def replayer_in_parts(
    backend: Backend,
    launches: Sequence[Launch],
    as_one: Callable[[list[Launch]], Callable[[], None]],
) -> Callable[[], None]:
    """Replays with `as_one` each run of launches that it can hold, and the others one by one."""
    checks = [launch for launch in launches if _is_check(launch)]
    # An empty launch keeps the place of each, since `overlaps` counts places.
    rest = [launch._replace(steps=()) if _is_check(launch) else launch for launch in launches]
    parts: list[Callable[[], None]] = []
    for fits, run in itertools.groupby(checks + rest, _can_be_captured):
        if fits:
            parts.append(as_one(list(run)))
        else:
            parts += [functools.partial(backend.launcher(x.steps), *x.arguments) for x in run]
    return in_turn(parts)


def in_turn(parts: Sequence[Callable[..., None]]) -> Callable[..., None]:
    def run(*arguments: float | None) -> None:
        for part in parts:
            part(*arguments)

    return parts[0] if len(parts) == 1 else run


def _is_check(launch: Launch) -> bool:
    return len(launch.steps) == 1 and isinstance(launch.steps[0], Check)


def _can_be_captured(launch: Launch) -> bool:
    return all(step.can_be_captured for step in launch.steps)
