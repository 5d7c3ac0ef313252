"""The profiler. It launches in the backends' stead, and times each step."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from miniflow.base import devices
from miniflow.base.errors import require
from miniflow.core.modes import switched, thread
from miniflow.runtime.backend import backend_of
from miniflow.runtime.plan import BoundPlan


class ProfilerActivity:
    """For `profile(activities=...)`: the kinds of device to report on."""

    CPU, CUDA = "cpu", "cuda"


class Event(NamedTuple):
    """One op's run, or one `record_function` block."""

    name: str
    device: str
    start: float  # seconds of device time before it
    kernels: list[tuple[str, float]]  # each with its seconds

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.kernels)


class Average(NamedTuple):
    key: str
    calls: int
    seconds: float


class Averages(list[Average]):
    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The longest first, or with `sort_by="count"` the most frequent. There is one clock, so
        each of PyTorch's "..._time_total" names means the same."""
        known = sort_by in (None, "count") or "time" in str(sort_by)
        require(known, f'table: sort_by must be "count" or name a time, got {sort_by!r}')
        rows = sorted(self, key=lambda row: -(row.calls if sort_by == "count" else row.seconds))
        total = sum(row.seconds for row in rows) or 1
        lines = [f"{'name':<60}{'calls':>7}{'total ms':>11}{'each us':>11}{'share':>8}"]
        for key, calls, seconds in rows[: row_limit if row_limit >= 0 else None]:
            figures = f"{1e3 * seconds:>11.3f}{1e6 * seconds / calls:>11.1f}{seconds / total:>8.1%}"
            lines.append(f"{key[:59]:<60}{calls:>7}{figures}")
        return "\n".join([*lines, f"{'total':<67}{1e3 * sum(row.seconds for row in rows):>11.3f}"])


class profile:
    """Times every kernel that this thread plans inside the block.

    Kernels then run one at a time, and the host waits for them: the figures are the device's time
    alone, with no Python and no overlap. On a GPU each includes a few microseconds of timing.
    """

    def __init__(self, activities: Sequence[str] | None = None) -> None:
        self._devices = {devices.device(kind).type for kind in activities or ("cpu", "cuda")}
        self._events: list[Event] = []
        self._blocks: list[Event] = []
        self._clock = 0.0

    def __enter__(self) -> Self:
        self._switch = switched(profiler=self)
        self._switch.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._switch.__exit__(None, None, None)

    def launch(self, device: devices.device, launches: Sequence[BoundPlan]) -> None:
        times = iter(backend_of(device).timed(launches))
        for bound in launches:
            kernels = [(step.name, next(times)) for step in bound.steps]
            if kernels and device.type in self._devices:
                self._events.append(Event(bound.name, str(device), self._clock, kernels))
                self._clock += self._events[-1].seconds

    def events(self) -> list[Event]:
        return list(self._events)

    def key_averages(self, group_by_kernel: bool = False) -> Averages:
        """Calls and total time for each op, or for each kernel."""
        times = collections.defaultdict(list)
        for event in self._events:
            for name, seconds in (
                event.kernels if group_by_kernel else [(event.name, event.seconds)]
            ):
                times[name].append(seconds)
        return Averages(Average(name, len(each), sum(each)) for name, each in times.items())

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for chrome://tracing or Perfetto, with kernels nested in their ops."""
        spans = []

        def span(name: str, kind: str, event: Event, start: float, seconds: float) -> None:
            times = {"ts": 1e6 * start, "dur": 1e6 * seconds}
            spans.append(
                {"name": name, "cat": kind, "ph": "X", "pid": 0, "tid": event.device} | times
            )

        for block in self._blocks:
            span(block.name, "block", block, block.start, block.seconds)
        for event in self._events:
            span(event.name, "op", event, start := event.start, event.seconds)
            for name, seconds in event.kernels:
                span(name, "kernel", event, start, seconds)
                start += seconds
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": spans}, file)


@contextlib.contextmanager
def record_function(name: str) -> Iterator[None]:
    """Mark a block of eager code in the Chrome trace."""
    profiler: Any = thread.modes.profiler
    start = profiler._clock if profiler else 0
    yield
    if profiler:
        profiler._blocks.append(Event(name, "blocks", start, [(name, profiler._clock - start)]))
