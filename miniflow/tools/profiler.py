"""The profiler. While it is on, the engine hands it each plan to launch and time."""

from __future__ import annotations

import collections
import contextlib
import html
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
    """One run of an op, or one `record_function` block."""

    name: str
    device: str
    start: float  # the total device time of the earlier events, in seconds
    kernels: list[tuple[str, float]]  # each kernel's name and seconds

    @property
    def seconds(self) -> float:
        """The total time of the event's kernels."""
        return sum(seconds for _, seconds in self.kernels)


class Average(NamedTuple):
    """The number of calls of an op or a kernel, and their total time."""

    key: str
    calls: int
    seconds: float


class Averages(list[Average]):
    """An `Average` for each op or kernel. A notebook shows it as a table."""

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The table as text, sorted by total time or, with `sort_by="count"`, by calls.

        Only device time is measured, so all of PyTorch's "..._time_total" names sort alike.
        """
        known = sort_by in (None, "count") or "time" in str(sort_by)
        require(known, f'table: sort_by must be "count" or name a time, got {sort_by!r}')
        widths = (7, 11, 11, 8)
        return "\n".join(
            f"{name[:59]:<60}{''.join(map(str.rjust, figures, widths))}".rstrip()
            for name, *figures in self._cells(sort_by == "count", row_limit)
        )

    def _repr_html_(self) -> str:
        lines = []
        for number, row in enumerate(self._cells(by_count=False, row_limit=100)):
            tag = "td" if number else "th"
            lines.append("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row))
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

    def _cells(self, by_count: bool, row_limit: int) -> Iterator[tuple[str, ...]]:
        rows = sorted(self, key=lambda row: -(row.calls if by_count else row.seconds))
        total = sum(row.seconds for row in rows)
        yield "name", "calls", "total ms", "each us", "share"
        for key, calls, seconds in rows[: row_limit if row_limit >= 0 else None]:
            times = f"{1e3 * seconds:.3f}", f"{1e6 * seconds / calls:.1f}"
            yield key, str(calls), *times, f"{seconds / (total or 1):.1%}"
        yield "total", "", f"{1e3 * total:.3f}", "", ""


class profile:
    """A context manager that times every kernel which this thread launches in its block.

    Kernels then run one at a time, and the host waits for them. So the figures are device time
    alone, with no Python and no overlap. On a GPU, the timing itself adds a few microseconds to
    each kernel. A notebook shows the finished profile as a table.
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
        """Run these plans and record their times. The engine calls this."""
        times = iter(backend_of(device).timed(launches))
        for bound in launches:
            kernels = [(step.name, next(times)) for step in bound.steps]
            if kernels and device.type in self._devices:
                self._events.append(Event(bound.name, str(device), self._clock, kernels))
                self._clock += self._events[-1].seconds

    def _repr_html_(self) -> str:
        return self.key_averages()._repr_html_()

    def events(self) -> list[Event]:
        """Each run of an op, in order."""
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
