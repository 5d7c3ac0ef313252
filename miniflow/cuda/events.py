"""CUDA events: markers in a GPU's queue of work, used to time the work or to wait for it."""

from __future__ import annotations

import weakref
from typing import Any

from miniflow.base.errors import TracingError, require
from miniflow.core.modes import thread
from miniflow.runtime.backend import backend_of, resolve


class Event:
    """A marker in a GPU's stream. miniflow exposes one stream for each GPU.

    An event belongs to the GPU that is current when the event is first recorded.
    """

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        require(not interprocess, "Event: interprocess events are not supported")
        self._is_timed, self._blocks = enable_timing, blocking
        self._backend: Any = None
        self._handle: Any = None

    def record(self, stream: None = None) -> None:
        """Place the event in the stream, after all the work that has been launched so far."""
        require(stream is None, "Event.record: miniflow has one stream, so leave out `stream`")
        if thread.modes.tracer:
            raise TracingError("a graph cannot record an Event: record it around the call")
        self._record_on(self._backend or backend_of(resolve("cuda")))

    def _record_on(self, backend: Any) -> None:
        from miniflow.runtime.cuda.driver import cu

        if self._handle is None:
            flags = 0 if self._is_timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            flags |= int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC) if self._blocks else 0
            self._backend, self._handle = backend, backend.call(cu.cuEventCreate, flags)
            weakref.finalize(self, cu.cuEventDestroy, self._handle).atexit = False
        backend.call(cu.cuEventRecord, self._handle, backend.stream)

    def query(self) -> bool:
        """Whether the GPU has reached the event. True if the event was never recorded."""
        if self._handle is None:
            return True
        from miniflow.runtime.cuda.driver import check, cu

        with self._backend.entered():
            status = cu.cuEventQuery(self._handle)
        if status[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(status)
        return True

    def synchronize(self) -> None:
        """Wait until the GPU has reached the event."""
        if self._handle is not None:
            from miniflow.runtime.cuda.driver import cu

            self._backend.call(cu.cuEventSynchronize, self._handle)

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this event to `end_event`. The GPU must have reached both."""
        both = (self, end_event)
        require(all(x._is_timed for x in both), "elapsed_time: both events need enable_timing=True")
        require(all(x._handle is not None for x in both), "elapsed_time: record both events first")
        require(all(x.query() for x in both), "elapsed_time: call synchronize() first")
        from miniflow.runtime.cuda.driver import cu

        return self._backend.call(cu.cuEventElapsedTime, self._handle, end_event._handle)
