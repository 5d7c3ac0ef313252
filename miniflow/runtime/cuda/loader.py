"""Starts CUDA on first use, or says what is missing."""

from __future__ import annotations

import functools
import importlib.util
import threading
from typing import TYPE_CHECKING

from miniflow.base.errors import ArgumentError

if TYPE_CHECKING:
    from miniflow.runtime.cuda.backend import CudaBackend

_INSTALL = 'install the {0} extra, with pip install ".[{0}]" in a checkout of miniflow'
_backends: dict[int, CudaBackend] = {}
_lock = threading.Lock()


@functools.cache
def probe() -> tuple[int, str]:
    """The number of usable GPUs and, if that is zero, the reason."""
    try:
        from cuda import pathfinder
        from cuda.bindings import driver, nvrtc
    except ImportError:
        return 0, "cuda-bindings is not installed (it exists for Linux and Windows)"
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        return 0, "no NVIDIA driver was found"
    if status:
        return 0, f"the NVIDIA driver found no usable GPU ({status.name})"
    supported, bindings = driver.cuDriverGetVersion()[1] // 1000, driver.CUDA_VERSION // 1000
    if supported < 12:
        return 0, f"the driver supports CUDA {supported}; CUDA 12 (driver 525) or later is needed"
    install = _INSTALL.format("cuda12" if min(supported, bindings) == 12 else "cuda")
    if importlib.util.find_spec("nvmath") is None:
        return 0, f"nvmath-python is missing: {install}"
    try:
        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except pathfinder.DynamicLibNotFoundError:
        return 0, f"NVRTC is missing: {install}"
    if (needed := max(bindings, nvrtc.nvrtcVersion()[1])) > supported:
        return 0, f"the driver supports CUDA {supported}, and the packages need {needed}: {install}"
    from miniflow.runtime.cuda import gpus

    if count := len(gpus.usable_ordinals()):
        return count, ""
    found, oldest = gpus.real_gpu(0).capability / 10, gpus.OLDEST / 10
    return 0, f"the GPU has compute capability {found}, and {oldest} or later is needed"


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
