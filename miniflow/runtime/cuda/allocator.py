"""A caching allocator for one GPU.

All work runs in order on one stream, so a block may be reused as soon as its last tensor dies: any
kernel that still reads the block was enqueued before any kernel that will write it.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from miniflow.base.errors import OutOfMemoryError
from miniflow.runtime.cuda.driver import check, cu

_SMALLEST, _PAGE = 512, 2 << 20


@functools.lru_cache(4096)
def _block_size(nbytes: int) -> int:
    """Round a request up, so that similar requests can reuse each other's blocks.

    There are eight sizes between powers of two, but the step is never more than a page.
    """
    step = min(max(1 << nbytes.bit_length() >> 4, _SMALLEST), _PAGE)
    return -(-nbytes // step) * step or _SMALLEST


class DeviceStorage:
    __slots__ = ("_release", "address", "nbytes", "version")

    def __init__(self, address: int, nbytes: int, release: Callable[[], None]) -> None:
        self.address, self.nbytes, self.version, self._release = address, nbytes, 0, release

    # Freeing must run no Python code, since a Ctrl-C that lands inside a finaliser is discarded. So
    # `__del__` resolves straight to `_release`, a list's built-in `append`.
    __del__ = property(operator.attrgetter("_release"))


class Allocator:
    def __init__(self, name: str, entered: Callable[[], AbstractContextManager[None]]) -> None:
        self.free_blocks: defaultdict[int, list[int]] = defaultdict(list)
        self._allocated = self.peak = self.reserved = self.peak_reserved = 0
        self._released: list[tuple[int, int]] = []  # (size, address), not yet among the free blocks
        self._name, self._entered = name, entered

    @property
    def allocated(self) -> int:
        self._collect()
        return self._allocated

    def allocate(self, nbytes: int) -> DeviceStorage:
        if self._released:
            self._collect()
        size = _block_size(nbytes)
        try:
            # Take the lowest address, so that every training step gets the same addresses. Some
            # launches cache their set-up by address.
            address = heapq.heappop(self.free_blocks[size])
        except IndexError:
            with self._entered():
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
            except IndexError:  # another thread took the last entry
                return
            self._allocated -= size
            heapq.heappush(self.free_blocks[size], address)

    def _reserve(self, size: int) -> int:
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
        for size, blocks in list(self.free_blocks.items()):
            while blocks:
                with self._entered():
                    check(cu.cuMemFree(blocks.pop()))  # waits for the kernels that use it
                self.reserved -= size
