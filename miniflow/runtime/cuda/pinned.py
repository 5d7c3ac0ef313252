"""Page-locked host memory, which a GPU reads by itself and at the link's full speed."""

from __future__ import annotations

import bisect
import collections
import functools
import threading
from typing import Any

from miniflow.base.errors import OutOfMemoryError
from miniflow.runtime.cuda.allocator import Allocator
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.transfer import pinned_edges
from miniflow.runtime.storage import Storage

_being_read: collections.deque[tuple[Any, Storage]] = collections.deque()  # (event, memory)
_lock = threading.Lock()


class _PinnedAllocator(Allocator):
    """An allocator that never returns its blocks to the system, since locking pages is slow."""

    def _reserve(self, size: int) -> int:
        result = cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"out of pinned memory: asked for {size} bytes")
        address = int(check(result))
        at = bisect.bisect_right(pinned_edges, address)
        pinned_edges[at:at] = address, address + size
        return address


@functools.cache
def _allocator(backend: Any) -> Allocator:
    return _PinnedAllocator("pinned memory", backend.entered)


def allocate(backend: Any, nbytes: int) -> Storage:
    _let_go(backend)
    return _allocator(backend).allocate(nbytes)


def hold(backend: Any, storage: Storage) -> None:
    """Keep the memory from being handed out again until the stream's work so far is done."""
    _let_go(backend)
    event = backend.call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    backend.call(cu.cuEventRecord, event, backend.stream)
    _being_read.append((event, storage))


def _let_go(backend: Any) -> None:
    with _lock, backend.entered():
        while _being_read and cu.cuEventQuery(_being_read[0][0])[0] == cu.CUresult.CUDA_SUCCESS:
            check(cu.cuEventDestroy(_being_read.popleft()[0]))
