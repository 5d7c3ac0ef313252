"""Starts CUDA on first use, or says what is missing."""

from __future__ import annotations

import functools
import importlib.util
import threading
from typing import TYPE_CHECKING

from miniflow.base.errors import ArgumentError

if TYPE_CHECKING:
    from miniflow.runtime.cuda.backend import CudaBackend

_INSTALL = 'install the cuda extra, with pip install ".[cuda]" in a checkout of miniflow'
_backends: dict[int, CudaBackend] = {}
_lock = threading.Lock()


@functools.cache
def probe() -> tuple[int, str]:
    """The number of usable GPUs and, if that is zero, the reason."""
    try:
        from cuda import pathfinder
        from cuda.bindings import driver
    except ImportError:
        return 0, "the cuda-python package is not installed (it exists for Linux)"
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return 0, "no NVIDIA driver was found"
    if status:
        return 0, f"the NVIDIA driver found no usable GPU ({status.name})"
    if (version := driver.cuDriverGetVersion()[1]) < 13000:
        return 0, f"the driver supports CUDA {version // 1000}; CUDA 13 (driver 580) is needed"
    if importlib.util.find_spec("nvmath") is None:
        return 0, f"nvmath-python is missing: {_INSTALL}"
    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        return 0, f"NVRTC is missing: {_INSTALL}"
    return driver.cuDeviceGetCount()[1], ""


def cuda_backend(index: int) -> CudaBackend:
    count, reason = probe()
    if not count:
        raise RuntimeError(f"cuda is not available: {reason}")
    if index >= count:
        raise ArgumentError(f"there is no cuda:{index}: this machine has {count} GPU(s)")
    from miniflow.runtime.cuda.backend import CudaBackend

    with _lock:
        if index not in _backends:
            _backends[index] = CudaBackend(index)
    return _backends[index]
