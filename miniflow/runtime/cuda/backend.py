"""The CUDA backend: runs steps on a GPU's stream, one by one or as a CUDA graph."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from miniflow.runtime.cuda import tuning
from miniflow.runtime.cuda.capture import capture, enqueue_all, time_each
from miniflow.runtime.cuda.context import CudaContext
from miniflow.runtime.cuda.driver import cu
from miniflow.runtime.cuda.steps import CudaStep, Enqueue
from miniflow.runtime.host import HostStep, replayer_in_parts
from miniflow.runtime.plan import Arguments, BoundPlan, Step


class CudaBackend(CudaContext):
    def _prepare(self, steps: Iterable[Any]) -> dict[Step, Enqueue]:
        steps = dict.fromkeys(steps)
        self.load(step.kernel for step in steps if isinstance(step, CudaStep))
        with self.entered():
            return {
                step: step.prepare(self) if isinstance(step, CudaStep) else _on_the_host(step)
                for step in steps
            }

    def launcher(self, steps: Sequence[Step]) -> Callable[..., None]:
        prepared = list(self._prepare(steps).values())

        def run(*arguments: float | None) -> None:
            # If this GPU's context is current already, skip `entered`, which takes a microsecond.
            if int(cu.cuCtxGetCurrent()[1] or 0) == self.address:
                for enqueue in prepared:
                    enqueue(self.stream, arguments)
                return
            with self.entered():
                for enqueue in prepared:
                    enqueue(self.stream, arguments)

        return run

    def _prepare_tuned(self, plans: Sequence[BoundPlan]) -> dict[Step, Enqueue]:
        prepared = self._prepare(step for bound in plans for step in bound.steps)
        for bound in plans:
            for step in bound.steps:
                if isinstance(step, CudaStep):
                    with self.entered():
                        prepared[step] = step.tuned(self, bound.arguments) or prepared[step]
        return prepared

    def quickest(self, plans: Sequence[BoundPlan]) -> list[BoundPlan]:
        # Repeated layers share their plans' steps, so each distinct pair is timed only once.
        # Loading all the kernels in one call compiles them in parallel.
        races = {x.steps[0]: (x, x.rival) for x in plans if x.rival}
        everything = [*plans, *(rival for _, rival in races.values())]
        self.load(step.kernel for x in everything for step in x.steps if isinstance(step, CudaStep))
        prepared = self._prepare_tuned([bound for pair in races.values() for bound in pair])

        def run(bound: BoundPlan, stream: int) -> None:
            for step in bound.steps:
                prepared[step](stream, bound.arguments)

        def winner(pair: tuple[BoundPlan, BoundPlan]) -> int:
            key = [(step.name, step.kernel) for bound in pair for step in bound.steps]
            return tuning.quickest(self, key, [functools.partial(run, x) for x in pair], repeats=3)

        lost = {first for first, pair in races.items() if winner(pair)}
        return [x.rival if x.rival and x.steps[0] in lost else x for x in plans]

    def replayer(self, plans: Sequence[BoundPlan], tune: bool = False) -> Callable[[], None]:
        steps = (step for bound in plans for step in bound.steps)
        prepared = self._prepare_tuned(plans) if tune else self._prepare(steps)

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
            with self.entered():
                enqueue(self.stream)
            self.synchronize()
            times.append(time.perf_counter() - start)
        return times


def _enqueue(enqueue: Enqueue, arguments: Arguments, stream: int) -> None:
    enqueue(stream, arguments)


def _on_the_host(step: HostStep) -> Enqueue:
    return lambda stream, arguments: step.run(arguments)
