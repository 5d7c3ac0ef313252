"""The steps of a plan on a GPU. NVIDIA's libraries are imported only when a step is prepared."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from miniflow.runtime import _native
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.faults import ERROR_SLOT
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Arguments, Step

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext

# Enqueues one step, given a stream and the plan's arguments.
Enqueue: TypeAlias = Callable[[int, Arguments], None]

_FEW_THREADS = 1 << 15


class CudaStep(Step):
    """One piece of work for a stream: a kernel of ours, or a library call."""

    kernel: Kernel | None = None

    def prepare(self, context: CudaContext) -> Enqueue:
        """Do all the slow set-up, and return a function that is safe to capture in a CUDA graph."""
        raise NotImplementedError

    def tuned(self, context: CudaContext, arguments: Arguments) -> Enqueue | None:
        """Like `prepare`, but time the alternatives first. Returns None if there are none.

        Timing runs the step on `arguments`, and so may overwrite its outputs.
        """
        return None


class KernelStep(CudaStep):
    """Launches a kernel of csrc/cuda, which takes one struct."""

    kernel: Kernel

    def __init__(
        self,
        kernel: Kernel,
        params: Params,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        shared_bytes: int = 0,
    ) -> None:
        self.name, self.kernel, self.params = kernel.name, kernel, params
        self.grid, self.block = three_axes(grid), three_axes(block)
        self.shared_bytes, self.is_empty = shared_bytes, not all(self.grid)
        # A large kernel that starts early would only take resources from the previous kernel.
        self.starts_early = math.prod(self.grid + self.block) <= _FEW_THREADS

    def launcher(self, context: CudaContext) -> Callable[[int, int], None]:
        """Return a function of a stream and the address of the kernel's argument pointers."""
        from miniflow.runtime.cuda.driver import check, cu

        function = context.function(self.kernel, self.shared_bytes)
        shape = (function, *self.grid, *self.block, self.shared_bytes)
        may_start_early = self.starts_early and self.kernel in context.waiting_kernels
        early = context.early_streams if may_start_early else ()
        launch_in_turn = cu.cuLaunchKernel

        def launch(stream: int, pointers: int) -> None:
            if stream in early:
                result = cu.cuLaunchKernelEx(self._early_start(stream), function, pointers, 0)
            else:
                result = launch_in_turn(*shape, stream, pointers, 0)
            if result[0]:
                check(result)

        return launch

    def _early_start(self, stream: int) -> Any:
        """The settings of a programmatic dependent launch. See enter_kernel in kernel.cuh."""
        from miniflow.runtime.cuda.driver import cu

        config, attribute = cu.CUlaunchConfig(), cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.gridDimY, config.gridDimZ = self.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = self.block
        config.sharedMemBytes, config.hStream = self.shared_bytes, stream
        config.attrs, config.numAttrs = [attribute], 1
        return config

    def prepare(self, context: CudaContext) -> Enqueue:
        launch, pack = self.launcher(context), _native.pack
        encoded = self.params.encode(0, {ERROR_SLOT: context.error_word})
        return lambda stream, arguments: launch(stream, pack(encoded, *arguments))


def three_axes(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    return ((sizes, 1, 1) if isinstance(sizes, int) else (*sizes, 1, 1))[:3]
