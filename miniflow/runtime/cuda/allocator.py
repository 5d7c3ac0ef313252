"""A caching allocator for one GPU.

All work runs on one stream, in order, so a block may be handed out again as soon as its last
tensor dies: whatever still reads it was enqueued before whatever will write it.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import defaultdict
from collections.abc import Callable

from miniflow.base.errors import OutOfMemoryError
from miniflow.runtime.cuda.driver import check, cu

_SMALLEST, _PAGE = 512, 2 << 20


@functools.lru_cache(4096)
def _block_size(nbytes: int) -> int:
    """Eight sizes to each doubling, so that like requests share blocks; whole pages beyond that."""
    step = min(max(1 << nbytes.bit_length() >> 4, _SMALLEST), _PAGE)
    return -(-nbytes // step) * step or _SMALLEST


class DeviceStorage:
    __slots__ = ("_release", "address", "nbytes", "version")

    def __init__(self, address: int, nbytes: int, release: Callable[[], None]) -> None:
        self.address, self.nbytes, self.version, self._release = address, nbytes, 0, release

    # Dying runs no Python code, since a Ctrl-C that lands inside a finaliser is thrown away.
    __del__ = property(operator.attrgetter("_release"))


class Allocator:
    def __init__(self, name: str, activate: Callable[[], None]) -> None:
        self.free_blocks: defaultdict[int, list[int]] = defaultdict(list)
        self._allocated = self.peak = self.reserved = self.peak_reserved = 0
        self._released: list[tuple[int, int]] = []  # (size, address), not yet among the free blocks
        self._name, self._activate = name, activate

    @property
    def allocated(self) -> int:
        self._collect()
        return self._allocated

    def allocate(self, nbytes: int) -> DeviceStorage:
        if self._released:
            self._collect()
        size = _block_size(nbytes)
        try:
            # The lowest, so that every step gets the same addresses: some launches cache by them.
            address = heapq.heappop(self.free_blocks[size])
        except IndexError:
            address = self._reserve(size)
        self._allocated += size
        if self._allocated > self.peak:
            self.peak = self._allocated
        release = functools.partial(self._released.append, (size, address))
        return DeviceStorage(address, nbytes, release)

    def _collect(self) -> None:
        while self._released:
            try:
                size, address = self._released.pop()
            except IndexError:  # another thread took the last
                return
            self._allocated -= size
            heapq.heappush(self.free_blocks[size], address)

    def _reserve(self, size: int) -> int:
        self._activate()
        result = cu.cuMemAlloc(size)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            self.empty_cache()
            result = cu.cuMemAlloc(size)
        if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"out of memory on {self._name}: asked for {size} bytes, "
                f"with {self.allocated} held by tensors and {cu.cuMemGetInfo()[1]} free"
            )
        address = int(check(result))
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return address

    def empty_cache(self) -> None:
        self._collect()
        self._activate()
        for size, blocks in list(self.free_blocks.items()):
            while blocks:
                check(cu.cuMemFree(blocks.pop()))  # waits for the kernels that use it
                self.reserved -= size
