"""One GPU: its primary context, its stream, its memory and its loaded kernels."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from miniflow.runtime.cuda.allocator import Allocator
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.nvrtc import WAITS, compile_kernel
from miniflow.runtime.faults import reported_error
from miniflow.runtime.plan import Gpu


class _Current(threading.local):
    context: CudaContext | None = None


current = _Current()


class CudaContext:
    def __init__(self, index: int) -> None:
        self.handle = check(cu.cuDeviceGet(index))
        self.name = check(cu.cuDeviceGetName(256, self.handle)).split(b"\0")[0].decode()
        major, minor, multiprocessors, shared_bytes = (
            check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, name), self.handle))
            for name in (
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
                "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
                "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
                "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
            )
        )
        if major < 8:
            raise RuntimeError(f"{self.name} has compute capability {major}.{minor}; 8.0 is needed")
        self.gpu = Gpu(10 * major + minor, multiprocessors, shared_bytes)
        self._context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self.activate()
        self.stream = self.new_stream()
        self.side_streams: set[int] = set()  # whose work may run at the same time as `stream`'s
        self.early_streams: set[int] = set()  # whose next kernel may start early, if it waits
        self.waiting_kernels: set[Kernel] = set()
        self.allocator = Allocator(f"cuda:{index}", self.activate)
        self.allocate = self.allocator.allocate
        self._functions: dict[Kernel, Any] = {}
        self.error_word = int(check(cu.cuMemAlloc(32)))  # and then the task counters
        check(cu.cuMemsetD8Async(self.error_word, 0, 32, self.stream))

    def activate(self) -> None:
        """Make this GPU the one that the calling thread's driver calls go to."""
        if current.context is not self:
            check(cu.cuCtxSetCurrent(self._context))
            current.context = self

    def uuid(self) -> bytes:
        """Tells this GPU from all others, whatever number a process knows it by."""
        return bytes(check(cu.cuDeviceGetUuid(self.handle)).bytes)

    def new_stream(self) -> int:
        return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def task_counter(self, stream: int) -> int:
        """The address of a 32-bit zero, which a kernel on `stream` counts with and resets."""
        return self.error_word + 16 + 4 * (stream in self.side_streams)

    def synchronize(self) -> None:
        self.activate()
        error = (ctypes.c_int64 * 2)()
        check(cu.cuMemcpyDtoHAsync(ctypes.addressof(error), self.error_word, 16, self.stream))
        check(cu.cuStreamSynchronize(self.stream))
        if error[0]:
            check(cu.cuMemsetD8Async(self.error_word, 0, 16, self.stream))
            raise reported_error(*error)

    def load(self, kernels: Iterable[Kernel | None]) -> None:
        """Compile, side by side, the kernels that are not loaded yet."""
        self.activate()
        missing = list({kernel for kernel in kernels if kernel and kernel not in self._functions})
        if not missing:
            return
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            binaries = pool.map(lambda kernel: compile_kernel(kernel, self.gpu.capability), missing)
            for kernel, binary in zip(missing, binaries):
                module = check(cu.cuModuleLoadData(binary.cubin))
                self._functions[kernel] = check(cu.cuModuleGetFunction(module, binary.symbol))
                if binary.entry == WAITS:
                    self.waiting_kernels.add(kernel)

    def function(self, kernel: Kernel, shared_bytes: int = 0) -> Any:
        """A kernel's handle, allowed at least `shared_bytes` of dynamic shared memory."""
        self.load([kernel])
        function = self._functions[kernel]
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes and shared_bytes > check(cu.cuFuncGetAttribute(limit, function)):
            check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        return function
