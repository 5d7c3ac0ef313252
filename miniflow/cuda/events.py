"""Marks in a GPU's queue of work, for timing it and for waiting on it."""

from __future__ import annotations

import weakref
from typing import Any

from miniflow.base.errors import TracingError, require
from miniflow.core.modes import thread
from miniflow.runtime.backend import backend_of, resolve


class Event:
    """A point in the one stream of the GPU that a bare "cuda" means when it is first recorded."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        require(not interprocess, "Event: interprocess events are not supported")
        self._is_timed, self._blocks = enable_timing, blocking
        self._backend: Any = None
        self._handle: Any = None

    def record(self, stream: None = None) -> None:
        """Put the mark after all that has been launched so far."""
        require(stream is None, "Event.record: there is one stream, so pass none")
        if thread.modes.tracer:
            raise TracingError("a graph cannot record an Event: record it around the call")
        backend: Any = self._backend or backend_of(resolve("cuda"))
        from miniflow.runtime.cuda.driver import check, cu

        backend.activate()
        if self._handle is None:
            flags = 0 if self._is_timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            flags |= int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC) if self._blocks else 0
            self._backend, self._handle = backend, check(cu.cuEventCreate(flags))
            weakref.finalize(self, cu.cuEventDestroy, self._handle).atexit = False
        check(cu.cuEventRecord(self._handle, backend.stream))

    def query(self) -> bool:
        """Whether the GPU has passed the mark. True if there is none yet."""
        if self._handle is None:
            return True
        from miniflow.runtime.cuda.driver import check, cu

        self._backend.activate()
        status = cu.cuEventQuery(self._handle)
        if status[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(status)
        return True

    def synchronize(self) -> None:
        """Wait until the GPU has passed the mark."""
        if self._handle is not None:
            from miniflow.runtime.cuda.driver import check, cu

            self._backend.activate()
            check(cu.cuEventSynchronize(self._handle))

    def elapsed_time(self, end_event: Event) -> float:
        """The milliseconds from this mark to a later one, both of which the GPU has passed."""
        both = (self, end_event)
        require(all(x._is_timed for x in both), "elapsed_time: both need enable_timing=True")
        require(all(x._handle is not None for x in both), "elapsed_time: record both events first")
        require(all(x.query() for x in both), "elapsed_time: call synchronize() first")
        from miniflow.runtime.cuda.driver import check, cu

        return check(cu.cuEventElapsedTime(self._handle, end_event._handle))
