"""The C++ extension, built from csrc/cpu."""

from collections.abc import Callable
from typing import Any, NoReturn

class HostStorage:
    """Host memory that goes back to the caching allocator when this object dies."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    version: int

def set_error_handlers(
    out_of_memory: Callable[[int], NoReturn], complaint: Callable[[int, int], NoReturn], /
) -> None:
    """What raises when so many bytes cannot be had, and when a kernel reports (site, value)."""

def allocate(nbytes: int, /) -> HostStorage: ...
def run(steps: bytes, /, *arguments: float | None) -> None:
    """Run encoded steps without the GIL."""

def pack(step: bytes, /, *arguments: float | None) -> int:
    """The `void**` for cuLaunchKernel, valid until this thread calls again."""

def symbol(name: str, /) -> int:
    """The address of an exported kernel, or 0."""

def first_changed(
    containers: list[Any], contents: list[tuple[Any, ...]], start: int, /
) -> int | None:
    """The first dict or list from `start` on that no longer holds the very objects in its tuple."""

def instruction_sets() -> list[str]:
    """Those that this processor runs, the best last."""

def set_thread_count(count: int, /) -> None: ...
def thread_count() -> int: ...
def live_bytes() -> int: ...

_Ints = tuple[int, ...]

def export_dlpack(
    owner: object,
    address: int,
    device: _Ints,
    dtype: _Ints,
    shape_and_strides: _Ints,
    versioned: bool,
    copied: bool,
    /,
) -> object:
    """A DLPack capsule, which keeps `owner` alive until its consumer is done."""

def import_dlpack(
    capsule: object, /
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], _Ints, _Ints | None, int]:
    """Uses up a capsule: (owner, address, device, dtype, shape, strides, whether read-only)."""
