"""One GPU: its primary context, its stream, its memory and its loaded kernels."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from miniflow.runtime import _native
from miniflow.runtime.cuda.allocator import Allocator
from miniflow.runtime.cuda.capture import capture, enqueue_all, time_each
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.cuda.kernel import CudaStep, Enqueue, Kernel, KernelStep
from miniflow.runtime.cuda.nvrtc import compile_kernel
from miniflow.runtime.faults import ERROR_SLOT, reported_error
from miniflow.runtime.host import replayer_in_parts
from miniflow.runtime.plan import Arguments, Gpu

if TYPE_CHECKING:
    from miniflow.runtime.backend import Launch


class _Current(threading.local):
    backend: CudaBackend | None = None


_current = _Current()


class CudaBackend:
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
        self.allocator = Allocator(f"cuda:{index}", self.activate)
        self.allocate = self.allocator.allocate
        self._functions: dict[Kernel, Any] = {}
        self._error_word = int(check(cu.cuMemAlloc(16)))
        check(cu.cuMemsetD8Async(self._error_word, 0, 16, self.stream))

    def activate(self) -> None:
        """Make this GPU the one that the calling thread's driver calls go to."""
        if _current.backend is not self:
            check(cu.cuCtxSetCurrent(self._context))
            _current.backend = self

    def uuid(self) -> bytes:
        """Tells this GPU from all others, whatever number a process knows it by."""
        return bytes(check(cu.cuDeviceGetUuid(self.handle)).bytes)

    def new_stream(self) -> int:
        return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def synchronize(self) -> None:
        self.activate()
        error = (ctypes.c_int64 * 2)()
        check(cu.cuMemcpyDtoHAsync(ctypes.addressof(error), self._error_word, 16, self.stream))
        check(cu.cuStreamSynchronize(self.stream))
        if error[0]:
            check(cu.cuMemsetD8Async(self._error_word, 0, 16, self.stream))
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

    def function(self, kernel: Kernel, shared_bytes: int = 0) -> Any:
        """A kernel's handle, allowed at least `shared_bytes` of dynamic shared memory."""
        self.load([kernel])
        function = self._functions[kernel]
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if shared_bytes and shared_bytes > check(cu.cuFuncGetAttribute(limit, function)):
            check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        return function

    def kernel_launcher(self, step: KernelStep) -> Enqueue:
        function = self.function(step.kernel, step.shared_bytes)
        shape = (function, *step.grid, *step.block, step.shared_bytes)
        encoded = step.params.encode(0, {ERROR_SLOT: self._error_word})
        launch, pack = cu.cuLaunchKernel, _native.pack

        def enqueue(stream: int, arguments: Arguments) -> None:
            result = launch(*shape, stream, pack(encoded, *arguments), 0)
            if result[0]:
                check(result)

        return enqueue

    def launcher(self, steps: Sequence[CudaStep]) -> Callable[..., None]:
        self.load(step.kernel for step in steps)
        prepared = [step.prepare(self) for step in steps]

        def run(*arguments: float | None) -> None:
            if _current.backend is not self:
                self.activate()
            for enqueue in prepared:
                enqueue(self.stream, arguments)

        return run

    def _prepare(self, launches: Sequence[Launch]) -> dict[CudaStep, Enqueue]:
        steps = dict.fromkeys(step for launch in launches for step in launch.steps)
        self.load(step.kernel for step in steps)
        return {step: step.prepare(self) for step in steps}

    def replayer(self, launches: Sequence[Launch], tune: bool = False) -> Callable[[], None]:
        prepared = self._prepare(launches)
        for launch in launches if tune else ():
            for step in launch.steps:
                prepared[step] = step.tuned(self, launch.arguments) or prepared[step]

        def as_graph(part: Sequence[Launch]) -> Callable[[], None]:
            return capture(self, functools.partial(enqueue_all, self, part, prepared))

        return replayer_in_parts(self, launches, as_graph)

    def timed(self, launches: Sequence[Launch]) -> list[float]:
        prepared = self._prepare(launches)
        work = [
            functools.partial(_enqueue, prepared[step], launch.arguments)
            for launch in launches
            for step in launch.steps
        ]
        if all(step.can_be_captured for step in prepared):
            return time_each(self, work)
        times = []
        for enqueue in work:
            self.synchronize()
            start = time.perf_counter()
            enqueue(self.stream)
            self.synchronize()
            times.append(time.perf_counter() - start)
        return times


def _enqueue(enqueue: Enqueue, arguments: Arguments, stream: int) -> None:
    enqueue(stream, arguments)
