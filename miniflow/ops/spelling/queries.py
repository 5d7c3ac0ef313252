"""Questions that PyTorch's programs ask of a tensor, such as `is_signed` and `is_meta`."""

from __future__ import annotations

from miniflow.base import devices
from miniflow.core.methods import attach, method
from miniflow.core.tensor import Tensor
from miniflow.runtime.backend import resolve

__all__ = [
    "detach", "get_default_device", "is_complex", "is_floating_point", "is_signed", "numel",
    "set_default_device",
]  # fmt: skip

detach, is_floating_point, numel = Tensor.detach, Tensor.is_floating_point, Tensor.numel


@method
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex64 or complex128."""
    return input.dtype.is_complex


@method
def is_signed(input: Tensor) -> bool:
    """Whether the dtype holds negative numbers."""
    return input.dtype.is_signed


def get_default_device() -> devices.device:
    """The device on which this thread makes tensors when no device is given."""
    return resolve(None)


def set_default_device(device: devices.DeviceLike | None) -> None:
    """Choose where this thread makes tensors, outside any `with device(...)`. None is the CPU."""
    if device is not None:
        resolve(device)  # raises if the device cannot be used
    devices.defaults.stack[0] = None if device is None else devices.device(device)


@method
def get_device(self: Tensor) -> int:
    """The number of the tensor's GPU, or -1 on the CPU."""
    return -1 if self.device.index is None else self.device.index


def _is_cpu(self: Tensor) -> bool:
    """Whether the tensor is on the CPU."""
    return self.device is devices.CPU


def _is_meta(self: Tensor) -> bool:
    """Whether the tensor is on the meta device, where it has a shape and a dtype but no values."""
    return self.device is devices.META


def _never(self: Tensor) -> bool:
    """Always False: miniflow has no sparse, nested, quantized or MPS tensors."""
    return False


def _version(self: Tensor) -> int:
    return self._storage.version


attach("_version", property(_version))
attach("is_cpu", property(_is_cpu))
attach("is_sparse", property(_never))
attach("is_mps", property(_never))
attach("is_meta", property(_is_meta))
attach("is_nested", property(_never))
attach("is_quantized", property(_never))
