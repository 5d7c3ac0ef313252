"""The steps of a plan on a GPU. NVIDIA's libraries are imported only when a step is prepared."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from miniflow.runtime import _native
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.faults import ERROR_SLOT
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Arguments, Step

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext

# Enqueues one step, given a stream and the plan's arguments.
Enqueue: TypeAlias = Callable[[int, Arguments], None]


class CudaStep(Step):
    """One piece of work for a stream: a kernel of ours, or a library call."""

    kernel: Kernel | None = None

    def prepare(self, context: CudaContext) -> Enqueue:
        """Do all the slow set-up. What is returned must be safe to capture in a CUDA graph."""
        raise NotImplementedError

    def tuned(self, context: CudaContext, arguments: Arguments) -> Enqueue | None:
        """The quickest way found by trying them, on arguments whose outputs it may overwrite."""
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

    def prepare(self, context: CudaContext) -> Enqueue:
        from miniflow.runtime.cuda.driver import check, cu

        function = context.function(self.kernel, self.shared_bytes)
        shape = (function, *self.grid, *self.block, self.shared_bytes)
        encoded = self.params.encode(0, {ERROR_SLOT: context.error_word})
        launch, pack = cu.cuLaunchKernel, _native.pack

        def enqueue(stream: int, arguments: Arguments) -> None:
            result = launch(*shape, stream, pack(encoded, *arguments), 0)
            if result[0]:
                check(result)

        return enqueue


def three_axes(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    return ((sizes, 1, 1) if isinstance(sizes, int) else (*sizes, 1, 1))[:3]
