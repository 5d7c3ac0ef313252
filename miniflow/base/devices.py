"""Devices: the CPU, the GPUs, and the meta device."""

from __future__ import annotations

import re
import threading
from typing import ClassVar, TypeAlias

from miniflow.base.errors import ArgumentError

_NAMES = '"cpu", "cuda", "cuda:N" or "meta"'


class device:
    """Where a tensor's memory is: "cpu", "cuda", "cuda:1" (or `device("cuda", 1)`) or "meta".

    A tensor on the meta device has a shape and a dtype, but no memory. Inside `with device(...)`,
    new tensors are made on that device. Equal devices are one object, so they compare by identity.
    """

    type: str
    index: int | None
    _known: ClassVar[dict[tuple[object, object], device]] = {}

    def __new__(cls, type: DeviceLike, index: int | None = None) -> device:
        if isinstance(type, device) and index is None:
            return type
        if isinstance(type, bool) or not isinstance(type, str | int):
            raise TypeError(f"device: expected {_NAMES}, got {type!r}")
        if (type, index) in cls._known:
            return cls._known[type, index]
        name = f"cuda:{type}" if isinstance(type, int) else type
        name += "" if index is None else f":{index}"
        # Other vendors' devices are accepted because libraries compare against them. No tensor can
        # be made on such a device.
        match = re.fullmatch(r"(cpu|meta)(?::0)?|(cuda|mps|xpu|xla|hpu)(?::(\d+))?", name)
        if not match:
            raise ArgumentError(f"device: expected {_NAMES}, got {name!r}")
        new = super().__new__(cls)
        new.type, new.index = match[1] or match[2], None if match[3] is None else int(match[3])
        cls._known[type, index] = cls._known.setdefault((new.type, new.index), new)
        return cls._known[type, index]

    def __enter__(self) -> device:
        defaults.stack.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        defaults.stack.pop()

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type='{self.type}'{index})"

    def __reduce__(self) -> tuple[object, ...]:
        return device, (self.type, self.index)


DeviceLike: TypeAlias = "device | str | int"

CPU, META = device("cpu"), device("meta")


class _Defaults(threading.local):
    """A stack of default devices: `set_default_device`'s choice, then one for each open `with`."""

    def __init__(self) -> None:
        self.stack: list[device | None] = [None]


defaults = _Defaults()
