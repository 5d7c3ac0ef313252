"""CUDA graphs: many launches recorded once, and then sent to the GPU as one."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.steps import Enqueue

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext
    from miniflow.runtime.plan import Arguments, BoundPlan, Step


def capture(context: CudaContext, record: Callable[[int], None]) -> Callable[[], None]:
    """Capture what `record(stream)` enqueues as a graph, and return a function that replays it.

    The stream is a private one, so that other threads' launches stay out of the graph.
    """
    with context.entered(), _stream(context) as stream, context.capturing():
        relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        check(cu.cuStreamBeginCapture(stream, relaxed))
        try:
            record(stream)
        finally:
            captured = cu.cuStreamEndCapture(stream)
    graph = check(captured)
    executable = context.call(cu.cuGraphInstantiate, graph, 0)
    context.call(cu.cuGraphDestroy, graph)

    def replay() -> None:
        context.call(cu.cuGraphLaunch, executable, context.stream)

    weakref.finalize(replay, cu.cuGraphExecDestroy, executable)
    return replay


def enqueue_all(
    context: CudaContext,
    plans: Sequence[BoundPlan],
    prepared: Mapping[Step, Enqueue],
    main: int,
) -> None:
    """Enqueue the plans in order, putting those that may overlap on a second stream.

    A kernel may start early only if it directly follows a step of its own stream.
    """
    with _stream(context) as side, _events(2 * len(plans)) as unused:

        def mark(stream: int) -> Any:
            check(cu.cuEventRecord(event := unused.pop(), stream))
            return event

        def wait(stream: int, event: Any) -> None:
            check(cu.cuStreamWaitEvent(stream, event, 0))
            context.early_streams.discard(stream)

        def enqueue(stream: int, steps: Sequence[Step], arguments: Arguments) -> None:
            for step in steps:
                prepared[step](stream, arguments)
                if stream == main:
                    context.early_streams.add(main)

        joins: dict[int, Any] = {}
        context.side_streams.add(side)
        try:
            for position, bound in enumerate(plans):
                if position in joins:
                    wait(main, joins.pop(position))
                fork = bound.first_overlapping if bound.overlaps else len(bound.steps)
                enqueue(main, bound.steps[:fork], bound.arguments)
                if bound.steps[fork:]:
                    wait(side, mark(main))
                    enqueue(side, bound.steps[fork:], bound.arguments)
                    joins[position + bound.overlaps] = mark(side)
        finally:
            context.side_streams.remove(side)
            context.early_streams.discard(main)
        # Join what is left. Its readers lie beyond a step that no graph can capture.
        for event in joins.values():
            check(cu.cuStreamWaitEvent(main, event, 0))


def time_each(context: CudaContext, work: Sequence[Callable[[int], None]]) -> list[float]:
    """Run each piece of work once, and return the seconds that the GPU took over each.

    All go in one graph, so that the time which the host takes to launch them does not count.
    """
    with context.entered(), _events(len(work) + 1) as events:

        def record(stream: int) -> None:
            visible = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            check(cu.cuEventRecordWithFlags(events[0], stream, visible))
            for enqueue, event in zip(work, events[1:]):
                enqueue(stream)
                check(cu.cuEventRecordWithFlags(event, stream, visible))

        replay = capture(context, record)
        replay()
        check(cu.cuStreamSynchronize(context.stream))
        return [check(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(events)]


@contextlib.contextmanager
def _stream(context: CudaContext) -> Iterator[int]:
    stream = context.new_stream()
    try:
        yield stream
    finally:
        cu.cuStreamDestroy(stream)


@contextlib.contextmanager
def _events(count: int) -> Iterator[list[Any]]:
    events = [check(cu.cuEventCreate(0)) for _ in range(count)]
    try:
        yield list(events)
    finally:
        for event in events:
            cu.cuEventDestroy(event)
