"""Picks among ways to do the same work by timing them, once for each kind of GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from miniflow.runtime.cuda import disk_cache

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext

Way = Callable[[int], None]  # enqueues the work on a stream


def quickest(context: CudaContext, key: object, ways: Sequence[Way], repeats: int) -> int:
    """Return the index of the quickest way. `key` identifies the work in the disk cache."""
    from miniflow.runtime.cuda.capture import time_each

    path = disk_cache.cached_path(context.name, context.target, key, len(ways))
    if (known := disk_cache.read_cached(path)) is not None:
        return known[0]

    def run(way: Way, stream: int) -> None:
        for _ in range(repeats):
            way(stream)

    count = len(ways)
    times = time_each(context, [functools.partial(run, way) for way in ways] * 3)
    best = [min(times[count + i :: count]) for i in range(count)]  # the first round warms up
    best[0] *= 0.97  # noise in the timing must not displace the first choice
    disk_cache.write_cached(path, bytes([winner := best.index(min(best))]))
    return winner
