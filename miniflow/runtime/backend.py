"""What a device offers the engine, and how to find a device's backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from miniflow.base import devices
from miniflow.base.errors import require
from miniflow.runtime.cpu import CpuBackend
from miniflow.runtime.meta_device import MetaBackend
from miniflow.runtime.plan import BoundPlan, Gpu
from miniflow.runtime.storage import Storage


class Backend(Protocol):
    """Allocates memory and runs plans on one device."""

    @property
    def gpu(self) -> Gpu | None: ...

    @property
    def allocate(self) -> Callable[[int], Storage]: ...

    def launcher(self, steps: Sequence[Any]) -> Callable[..., None]:
        """Return a function that runs the steps on the arguments that it is called with."""

    def replayer(self, plans: Sequence[BoundPlan], tune: bool = False) -> Callable[[], None]:
        """Return a function that runs all the plans in order, as cheaply as the device can.

        With `tune`, steps may first be timed on their arguments, to pick the quickest algorithm.
        """

    def quickest(self, plans: Sequence[BoundPlan]) -> list[BoundPlan]:
        """Time each plan that has a rival against that rival, and return the plans to use."""

    def timed(self, plans: Sequence[BoundPlan]) -> list[float]:
        """Run the plans, and return the seconds that each of their steps took."""

    def synchronize(self) -> None:
        """Wait for all that was launched, and raise any error that a kernel reported."""


@functools.cache
def backend_of(device: devices.device) -> Backend:
    if device is devices.CPU:
        return CpuBackend()
    if device is devices.META:
        return MetaBackend()
    require(device.type == "cuda", f'miniflow runs on "cpu" and "cuda", and not on {device}')
    from miniflow.runtime.cuda.loader import cuda_backend

    return cuda_backend(device.index or 0)


_default_gpu = devices.device("cuda:0")


def resolve(device: devices.DeviceLike | None) -> devices.device:
    """The device that a `device=` argument means. Raises if it cannot be used, and says why."""
    if device is None and (device := devices.defaults.stack[-1]) is None:
        return devices.CPU
    named = devices.device(device)
    if named.type == "cuda" and named.index is None:
        named = _default_gpu
    backend_of(named)
    return named


def default_gpu() -> devices.device:
    return _default_gpu


def set_default_gpu(device: devices.device) -> None:
    """Choose the GPU that a bare "cuda" means."""
    global _default_gpu
    _default_gpu = device
