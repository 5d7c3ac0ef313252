"""Descriptions of CUDA launches. Planners make them with no GPU and no NVIDIA library at hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from miniflow.base import dtypes
from miniflow.runtime.params import Params

if TYPE_CHECKING:
    from miniflow.runtime.cuda.backend import CudaBackend
    from miniflow.runtime.plan import Arguments

# Enqueues one step, given a stream and the plan's arguments.
Enqueue: TypeAlias = "Callable[[int, Arguments], None]"


class Kernel(NamedTuple):
    source: str  # may #include anything under csrc/
    name: str  # a C++ expression, such as "scale<float, 4>"


def kernel(file: str, function: str, *template_arguments: dtypes.dtype | int | str) -> Kernel:
    """An instance of a kernel in csrc/cuda. Each is compiled apart: never key one on a length."""
    return Kernel(f'#include "cuda/{file}"\n', instance_name(function, *template_arguments))


def instance_name(function: str, *template_arguments: dtypes.dtype | int | str) -> str:
    spelled = [_in_cpp(argument) for argument in template_arguments]
    return f"{function}<{', '.join(spelled)}>" if spelled else function


def _in_cpp(value: dtypes.dtype | int | str) -> str:
    if isinstance(value, dtypes.dtype):
        return value._c_type
    return str(value).lower() if isinstance(value, bool) else str(value)


class CudaStep:
    """One piece of work for a stream: a kernel of ours, or a library call."""

    name: str
    kernel: Kernel | None = None
    can_be_captured = True

    def prepare(self, backend: CudaBackend) -> Enqueue:
        """Do all the slow set-up. What is returned must be safe to capture in a CUDA graph."""
        raise NotImplementedError

    def tuned(self, backend: CudaBackend, arguments: Arguments) -> Enqueue | None:
        """The quickest way found by trying them, on arguments whose outputs it may overwrite."""
        return None


class KernelStep(CudaStep):
    kernel: Kernel

    def __init__(
        self,
        kernel: Kernel,
        params: Params,
        grid: int | tuple[int, ...],
        block: int | tuple[int, ...],
        shared_bytes: int,
    ) -> None:
        self.name, self.kernel, self.params = kernel.name, kernel, params
        self.grid, self.block = three_axes(grid), three_axes(block)
        self.shared_bytes = shared_bytes

    def prepare(self, backend: CudaBackend) -> Enqueue:
        return backend.kernel_launcher(self)


def three_axes(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    return ((sizes, 1, 1) if isinstance(sizes, int) else (*sizes, 1, 1))[:3]
