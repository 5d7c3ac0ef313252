"""Lists the GPUs that miniflow can use, and describes each of them for the planners."""

from __future__ import annotations

import functools
import os
from typing import Any

from miniflow.base.errors import require
from miniflow.runtime.cuda.driver import check, cu
from miniflow.runtime.plan import Gpu

OLDEST = 75
_SHARED_KIB = {"75": 64, "80": 163, "86": 99, "89": 99}  # of the GPUs that a later one can act as


@functools.cache
def usable_ordinals() -> list[int]:
    """The driver's number for each GPU that is not too old. cuda:i is the i-th of these."""
    return [i for i in range(check(cu.cuDeviceGetCount())) if real_gpu(i).capability >= OLDEST]


def real_gpu(ordinal: int) -> Gpu:
    def attribute(name: str) -> Any:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(cu.cuDeviceGetAttribute(key, check(cu.cuDeviceGet(ordinal))))

    return Gpu(
        10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        attribute("MULTIPROCESSOR_COUNT"),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


def acting_as(gpu: Gpu) -> Gpu:
    """The earlier GPU that MINIFLOW_CUDA_ARCH asks `gpu` to act as, or else `gpu` itself."""
    name = os.environ.get("MINIFLOW_CUDA_ARCH") or str(gpu.capability)
    if name == str(gpu.capability):
        return gpu
    choices = [each for each in _SHARED_KIB if int(each) <= gpu.capability]
    require(name in choices, f"MINIFLOW_CUDA_ARCH must be one of {choices} here, got {name!r}")
    return Gpu(int(name), gpu.multiprocessors, min(_SHARED_KIB[name] << 10, gpu.shared_bytes))
