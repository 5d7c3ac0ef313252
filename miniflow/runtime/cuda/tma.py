"""Steps whose kernels use Hopper's tensor memory accelerator (TMA), which needs tensor maps."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from miniflow.runtime import _native
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.cuda.steps import Enqueue, KernelStep
from miniflow.runtime.faults import ERROR_SLOT
from miniflow.runtime.params import Params

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext
    from miniflow.runtime.plan import Arguments

_MAP_BYTES = 128
_BOX = 64  # rows and columns that one copy moves


def can_be_read(x: Buffer) -> bool:
    """Whether TMA can read x."""
    fits = x.meta.numel > 0 and x.meta.nbytes < 2**40 and max(x.shape) < 2**31
    return fits and x.dtype.itemsize == 2 and x.rows_aligned and not x.meta.has_repeats


def can_be_mapped(x: Buffer) -> bool:
    """Whether TMA can both read and write x."""
    return can_be_read(x) and x.shape[-1] % 8 == 0


class TensorMapStep(KernelStep):
    """Launches a kernel whose second argument holds a tensor map for each buffer in `mapped`.

    A tensor map describes a buffer of 16-bit elements to TMA, which copies its last two axes in
    swizzled boxes of 64 x 64. The kernel's third argument is the stream's task counter.
    """

    def __init__(
        self,
        kernel: Kernel,
        params: Params,
        launch_shape: tuple[int, int, int],  # blocks, threads and bytes of shared memory
        mapped: Sequence[Buffer],
    ) -> None:
        super().__init__(kernel, params, *launch_shape)
        self.mapped = mapped

    def prepare(self, context: CudaContext) -> Enqueue:
        launch = self.launcher(context)
        encoded = self.params.encode(0, {ERROR_SLOT: context.error_word})
        # A map contains an address. The allocator reuses a few addresses, so their maps are cached.
        encoders = [(x.slot, functools.lru_cache(256)(_encoder(x))) for x in self.mapped]
        maps_type = ctypes.c_char * (len(encoders) * _MAP_BYTES)
        pointers_type = ctypes.c_void_p * 3

        def enqueue(stream: int, arguments: Arguments) -> None:
            maps = maps_type()
            maps.raw = b"".join([encode(arguments[slot]) for slot, encode in encoders])
            params = ctypes.c_void_p.from_address(_native.pack(encoded, *arguments))
            counter = ctypes.c_void_p(context.task_counter(stream))
            pointers = pointers_type(params, ctypes.addressof(maps), ctypes.addressof(counter))
            launch(stream, ctypes.addressof(pointers))

        return enqueue


def _encoder(x: Buffer) -> Any:
    """Return a function that makes x's tensor map, given the address in x's launch argument."""
    from miniflow.runtime.cuda.driver import check, cu

    rank = x.meta.ndim
    sizes = x.shape[::-1]  # the driver lists axes innermost first, and omits the first stride
    steps = [2 * stride if size > 1 else 16 for size, stride in zip(sizes, x.strides[::-1])]
    layout = (
        [cu.cuuint64_t(size) for size in sizes],
        [cu.cuuint64_t(step) for step in steps[1:]],
        [cu.cuuint32_t(_BOX if axis < 2 else 1) for axis in range(rank)],
        [cu.cuuint32_t(1)] * rank,
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    element = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16

    def encode(address: int) -> bytes:
        tensor_map = check(cu.cuTensorMapEncodeTiled(element, rank, address + x.offset, *layout))
        return ctypes.string_at(tensor_map.getPtr(), _MAP_BYTES)

    return encode
