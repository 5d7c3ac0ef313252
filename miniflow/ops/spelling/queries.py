"""Questions that PyTorch's programs ask of a tensor, such as `is_signed` and `is_meta`."""

from __future__ import annotations

from miniflow.base import devices
from miniflow.core.methods import attach, method
from miniflow.core.tensor import Tensor

__all__ = ["detach", "get_default_device", "is_complex", "is_floating_point", "is_signed", "numel"]

detach, is_floating_point, numel = Tensor.detach, Tensor.is_floating_point, Tensor.numel


@method
def is_complex(input: Tensor) -> bool:
    """False: there are no complex dtypes."""
    return False


@method
def is_signed(input: Tensor) -> bool:
    """Whether the dtype holds negative numbers."""
    return input.dtype.is_signed


def get_default_device() -> devices.device:
    """The CPU: where tensors are made unless a device is given."""
    return devices.CPU


@method
def get_device(self: Tensor) -> int:
    """The number of the tensor's GPU, or -1 on the CPU."""
    return -1 if self.device.index is None else self.device.index


def _is_cpu(self: Tensor) -> bool:
    return self.device is devices.CPU


def _never(self: Tensor) -> bool:
    return False


def _version(self: Tensor) -> int:
    return self._storage.version


attach("_version", property(_version))
attach("is_cpu", property(_is_cpu))
attach("is_sparse", property(_never))
attach("is_mps", property(_never))
attach("is_meta", property(_never))
attach("is_nested", property(_never))
