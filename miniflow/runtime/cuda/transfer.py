"""Copies between the host and a GPU."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING

from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.steps import CudaStep, Enqueue

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext
    from miniflow.runtime.plan import Arguments

pinned_edges: list[int] = []  # where each block of pinned memory starts and ends, in order


def is_pinned(address: int) -> bool:
    return bisect.bisect_right(pinned_edges, address) % 2 == 1


class TransferStep(CudaStep):
    """Copies a dense buffer to or from a GPU. It may wait, so no CUDA graph can capture it."""

    can_be_captured = False

    def __init__(self, target: Buffer, source: Buffer, non_blocking: bool) -> None:
        self.name = "upload" if target.meta.device.type == "cuda" else "download"
        self.target, self.source = target, source
        self.non_blocking = non_blocking

    def prepare(self, context: CudaContext) -> Enqueue:
        from miniflow.runtime.cuda.driver import check, cu

        target, source = self.target, self.source
        # The driver copies pageable memory before it returns, so the host tensor may be changed or
        # freed at once. The driver reads pinned memory later, so that upload must be waited for.
        move = cu.cuMemcpyHtoDAsync if self.name == "upload" else cu.cuMemcpyDtoHAsync

        def enqueue(stream: int, arguments: Arguments) -> None:
            to, origin = (arguments[buffer.slot] + buffer.offset for buffer in (target, source))
            check(move(to, origin, source.meta.nbytes, stream))
            if self.name == "download":
                context.synchronize()
            elif is_pinned(origin) and not self.non_blocking:
                check(cu.cuStreamSynchronize(stream))

        return enqueue
