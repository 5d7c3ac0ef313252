"""Names for the places where tensors live."""

from __future__ import annotations

import re
from typing import ClassVar, TypeAlias

from miniflow.base.errors import ArgumentError


class device:
    """`device("cpu")`, `device("cuda")`, `device("cuda:1")` or `device("cuda", 1)`.

    Equal devices are one object, so they compare by identity.
    """

    type: str
    index: int | None
    _known: ClassVar[dict[tuple[object, object], device]] = {}

    def __new__(cls, type: DeviceLike, index: int | None = None) -> device:
        if isinstance(type, device) and index is None:
            return type
        if isinstance(type, bool) or not isinstance(type, str | int):
            raise TypeError(f'device: expected "cpu", "cuda" or "cuda:N", got {type!r}')
        if (type, index) in cls._known:
            return cls._known[type, index]
        name = f"cuda:{type}" if isinstance(type, int) else type
        name += "" if index is None else f":{index}"
        match = re.fullmatch(r"(cpu)(?::0)?|(cuda)(?::(\d+))?", name)
        if not match:
            raise ArgumentError(f'device: expected "cpu", "cuda" or "cuda:N", got {name!r}')
        new = super().__new__(cls)
        new.type, new.index = match[1] or match[2], None if match[3] is None else int(match[3])
        cls._known[type, index] = cls._known.setdefault((new.type, new.index), new)
        return cls._known[type, index]

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type='{self.type}'{index})"

    def __reduce__(self) -> tuple[object, ...]:
        return device, (self.type, self.index)


DeviceLike: TypeAlias = "device | str | int"

CPU = device("cpu")
