"""Find and select GPUs, inspect their memory, and wait for their work to finish."""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.base import devices
from miniflow.base.errors import ArgumentError, OutOfMemoryError
from miniflow.cuda import amp
from miniflow.cuda.downloads import download_later
from miniflow.cuda.events import Event
from miniflow.ops.generator import manual_seed as _manual_seed
from miniflow.runtime import backend
from miniflow.runtime.cuda import loader

__all__ = [
    "Event",
    "OutOfMemoryError",
    "amp",
    "current_device",
    "device_count",
    "download_later",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_device",
    "synchronize",
]


def _resolved(device: devices.DeviceLike | None) -> devices.device:
    resolved = backend.resolve("cuda" if device is None else device)
    if resolved.type != "cuda":
        raise ArgumentError(f"expected a cuda device, got {resolved}")
    return resolved


def _backend(device: devices.DeviceLike | None) -> Any:
    return backend.backend_of(_resolved(device))


def device_count() -> int:
    """The number of GPUs that miniflow can use."""
    return loader.probe()[0]


def is_available() -> bool:
    """Whether there is a GPU, a driver, and the libraries of the `cuda` extra."""
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the GPU computes in bfloat16. On Turing miniflow emulates it, which is slow."""
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def current_device() -> int:
    """The index of the current GPU, which is the device that "cuda" without an index names."""
    return _resolved(None).index or 0


def set_device(device: devices.DeviceLike) -> None:
    """Choose the GPU that "cuda" without an index names. The choice holds for the whole process."""
    backend.set_default_gpu(_resolved(device))


def get_device_name(device: devices.DeviceLike | None = None) -> str:
    """The product name of a GPU, by default the current GPU."""
    return _backend(device).name


def get_device_capability(device: devices.DeviceLike | None = None) -> tuple[int, int]:
    """The compute capability of a GPU as (major, minor), such as (9, 0) for an H100."""
    return divmod(_backend(device).gpu.capability, 10)


def synchronize(device: devices.DeviceLike | None = None) -> None:
    """Wait for the GPU, and raise any error that a kernel has reported."""
    _backend(device).synchronize()


class _DeviceProperties(NamedTuple):
    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    shared_memory_per_block_optin: int


def get_device_properties(device: devices.DeviceLike | None = None) -> _DeviceProperties:
    """A GPU's `name`, `major`, `minor`, `total_memory` and `multi_processor_count`."""
    name, gpu, total = get_device_name(device), _backend(device).gpu, mem_get_info(device)[1]
    major, minor = get_device_capability(device)
    return _DeviceProperties(name, major, minor, total, gpu.multiprocessors, gpu.shared_bytes)


def mem_get_info(device: devices.DeviceLike | None = None) -> tuple[int, int]:
    """The GPU's free and total bytes, as its driver counts them."""
    with _backend(device).entered():
        from miniflow.runtime.cuda.driver import check, cu

        result = cu.cuMemGetInfo()
    check(result[:1])
    return int(result[1]), int(result[2])


def _counter(name: str, device: devices.DeviceLike | None) -> int:
    return getattr(_backend(device).allocator, name) if is_available() else 0


def memory_allocated(device: devices.DeviceLike | None = None) -> int:
    """The bytes that tensors, workspaces and graphs' arenas hold. Without a GPU, 0."""
    return _counter("allocated", device)


def max_memory_allocated(device: devices.DeviceLike | None = None) -> int:
    """The peak of `memory_allocated` since the start or the last `reset_peak_memory_stats`."""
    return _counter("peak", device)


def memory_reserved(device: devices.DeviceLike | None = None) -> int:
    """`memory_allocated`, plus the free blocks that the allocator keeps."""
    return _counter("reserved", device)


def max_memory_reserved(device: devices.DeviceLike | None = None) -> int:
    """The peak of `memory_reserved` since the start or the last `reset_peak_memory_stats`."""
    return _counter("peak_reserved", device)


def reset_peak_memory_stats(device: devices.DeviceLike | None = None) -> None:
    """Reset `max_memory_allocated` and `max_memory_reserved` to the current usage."""
    if is_available():
        allocator = _backend(device).allocator
        allocator.peak, allocator.peak_reserved = allocator.allocated, allocator.reserved


def empty_cache() -> None:
    """Give the allocator's free blocks back to the driver."""
    if is_available():
        _backend(None).allocator.empty_cache()


def manual_seed(seed: int) -> None:
    """The same as `miniflow.manual_seed`: one generator serves every device."""
    _manual_seed(seed)


manual_seed_all = manual_seed
