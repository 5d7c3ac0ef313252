"""The CUDA backend: runs steps on a GPU's stream, one by one or as a CUDA graph."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from miniflow.runtime.cuda.capture import capture, enqueue_all, time_each
from miniflow.runtime.cuda.context import CudaContext, current
from miniflow.runtime.cuda.steps import CudaStep, Enqueue
from miniflow.runtime.host import HostStep, replayer_in_parts
from miniflow.runtime.plan import Arguments, BoundPlan, Step


class CudaBackend(CudaContext):
    def _prepare(self, steps: Iterable[Any]) -> dict[Step, Enqueue]:
        steps = dict.fromkeys(steps)
        self.load(step.kernel for step in steps if isinstance(step, CudaStep))
        return {
            step: step.prepare(self) if isinstance(step, CudaStep) else _on_the_host(step)
            for step in steps
        }

    def launcher(self, steps: Sequence[Step]) -> Callable[..., None]:
        prepared = list(self._prepare(steps).values())

        def run(*arguments: float | None) -> None:
            if current.context is not self:
                self.activate()
            for enqueue in prepared:
                enqueue(self.stream, arguments)

        return run

    def replayer(self, plans: Sequence[BoundPlan], tune: bool = False) -> Callable[[], None]:
        prepared = self._prepare(step for bound in plans for step in bound.steps)
        for bound in plans if tune else ():
            for step in bound.steps:
                if isinstance(step, CudaStep):
                    prepared[step] = step.tuned(self, bound.arguments) or prepared[step]

        def as_graph(part: Sequence[BoundPlan]) -> Callable[[], None]:
            return capture(self, functools.partial(enqueue_all, self, part, prepared))

        return replayer_in_parts(self.launcher, plans, as_graph)

    def timed(self, plans: Sequence[BoundPlan]) -> list[float]:
        prepared = self._prepare(step for bound in plans for step in bound.steps)
        work = [
            functools.partial(_enqueue, prepared[step], bound.arguments)
            for bound in plans
            for step in bound.steps
        ]
        if all(step.can_be_captured for step in prepared):
            return time_each(self, work)
        times = []
        for enqueue in work:
            self.synchronize()
            start = time.perf_counter()
            enqueue(self.stream)
            self.synchronize()
            times.append(time.perf_counter() - start)
        return times


def _enqueue(enqueue: Enqueue, arguments: Arguments, stream: int) -> None:
    enqueue(stream, arguments)


def _on_the_host(step: HostStep) -> Enqueue:
    return lambda stream, arguments: step.run(arguments)
