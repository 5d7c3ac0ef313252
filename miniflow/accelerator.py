"""PyTorch's device-neutral names for the GPU."""

from __future__ import annotations

from miniflow.base import devices
from miniflow.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> devices.device | None:
    """`device("cuda")`, or None without a usable GPU. Availability is always checked."""
    return devices.device("cuda") if is_available() else None
