"""One GPU: its primary context, its stream, its memory and its loaded kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

from miniflow.runtime.cuda.allocator import Allocator
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.gpus import acting_as, real_gpu, usable_ordinals
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.nvrtc import WAITS, compile_kernel, target_for
from miniflow.runtime.faults import reported_error


class CudaContext:
    def __init__(self, index: int) -> None:
        self.ordinal = usable_ordinals()[index]
        self.handle = check(cu.cuDeviceGet(self.ordinal))
        self.name = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        self.gpu = acting_as(real := real_gpu(self.ordinal))
        self.target = target_for(self.gpu.capability, as_ptx=self.gpu != real)
        self._context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.address = int(self._context)
        self.side_streams: set[int] = set()  # streams whose work may overlap that of `stream`
        # The streams whose next kernel may start early, if it is one of the `waiting_kernels`,
        # which wait for their predecessor in `enter_kernel`.
        self.early_streams: set[int] = set()
        self.waiting_kernels: set[Kernel] = set()
        self.allocator = Allocator(f"cuda:{index}", self.entered)
        self.allocate = self.allocator.allocate
        self._functions: dict[Kernel, Any] = {}
        self._capture_lock = threading.RLock()
        self._after_capture: list[Any] | None = None
        with self.entered():
            self.stream, self._download_stream = self.new_stream(), self.new_stream()
            # 16 bytes, followed by the task counters
            self.error_word = int(check(cu.cuMemAlloc(32)))
            check(cu.cuMemsetD8Async(self.error_word, 0, 32, self.stream))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Send this thread's driver calls to this GPU, then restore another library's context."""
        current = int(check(cu.cuCtxGetCurrent()))
        is_another = current not in (0, self.address)
        if current != self.address:
            check((cu.cuCtxPushCurrent if is_another else cu.cuCtxSetCurrent)(self._context))
        try:
            yield
        finally:
            if is_another:
                cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a driver function in this GPU's context, and return its checked result."""
        with self.entered():
            return check(function(*arguments))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        kept: list[Any] = []
        with self._capture_lock:
            self._after_capture = kept
            try:
                yield
            finally:
                self._after_capture = None
                if kept:
                    check(cu.cuCtxSynchronize())

    def wait_for_all_streams(self, kept: object = None) -> None:
        """Wait for all work on this GPU, including that of other libraries.

        Such a wait would ruin a graph capture, so it takes place after any capture in progress. A
        finaliser may call this in the middle of its own thread's capture. The wait is then
        deferred, and `kept` stays alive until it is over.
        """
        with self._capture_lock:
            if self._after_capture is None:
                self.call(cu.cuCtxSynchronize)
            else:
                self._after_capture.append(kept)

    def uuid(self) -> bytes:
        """An identifier of this GPU that is the same in every process, unlike its index."""
        return bytes(check(cu.cuDeviceGetUuid(self.handle)).bytes)

    def new_stream(self) -> int:
        return int(self.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def task_counter(self, stream: int) -> int:
        """The address of a zeroed 32-bit counter, which a kernel on `stream` uses and resets."""
        return self.error_word + 16 + 4 * (stream in self.side_streams)

    def synchronize(self) -> None:
        if (error := self._error_after(self.stream))[0]:
            self.call(cu.cuMemsetD8Async, self.error_word, 0, 16, self.stream)
            raise reported_error(*error)

    def download_now(self, to: int, source: int, nbytes: int) -> None:
        """Copy to the host, without waiting for the work that is queued on `stream`."""
        self.call(cu.cuMemcpyDtoHAsync, to, source, nbytes, self._download_stream)
        if self._error_after(self._download_stream)[0]:
            self.synchronize()  # the queued optimizer steps must still find the error set

    def _error_after(self, stream: int) -> Any:
        """Wait for the stream, and return the two words of the error that a kernel has reported."""
        error = (ctypes.c_int64 * 2)()
        with self.entered():
            check(cu.cuMemcpyDtoHAsync(ctypes.addressof(error), self.error_word, 16, stream))
            check(cu.cuStreamSynchronize(stream))
        return error

    def load(self, kernels: Iterable[Kernel | None]) -> None:
        """Compile, in parallel, the kernels that are not loaded yet, and load them."""
        missing = list({kernel for kernel in kernels if kernel and kernel not in self._functions})
        compile_one = functools.partial(compile_kernel, target=self.target)
        if len(missing) > 1:
            # Unlike an executor, a pool still takes work once the main thread has returned.
            with ThreadPool(min(len(missing), os.cpu_count() or 1)) as pool:
                binaries = pool.map(compile_one, missing, chunksize=1)
        else:
            binaries = list(map(compile_one, missing))
        for kernel, binary in zip(missing, binaries):
            module = self.call(cu.cuModuleLoadData, binary.image)
            self._functions[kernel] = self.call(cu.cuModuleGetFunction, module, binary.symbol)
            if binary.entry == WAITS:
                self.waiting_kernels.add(kernel)

    def function(self, kernel: Kernel, shared_bytes: int = 0) -> Any:
        """A kernel's handle, allowed at least `shared_bytes` of dynamic shared memory."""
        self.load([kernel])
        function, attribute = self._functions[kernel], cu.CUfunction_attribute
        if shared_bytes:
            fixed = attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            needed = shared_bytes + self.call(cu.cuFuncGetAttribute, fixed, function)
            if needed > self.gpu.shared_bytes:
                raise RuntimeError(f"this GPU has too little shared memory for {kernel.name}")
            if shared_bytes > self.call(cu.cuFuncGetAttribute, limit, function):
                self.call(cu.cuFuncSetAttribute, function, limit, shared_bytes)
        return function
