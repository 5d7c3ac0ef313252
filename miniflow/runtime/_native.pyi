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
    """Set the functions that raise for a failed allocation and for a kernel's (site, value)."""

def allocate(nbytes: int, /) -> HostStorage: ...
def run(steps: bytes, /, *arguments: float | None) -> None:
    """Run encoded steps without the GIL."""

def pack(step: bytes, /, *arguments: float | None) -> int:
    """Fill a step's struct, and return the `void**` that cuLaunchKernel takes.

    The pointer is valid until this thread calls `pack` again.
    """

def symbol(name: str, /) -> int:
    """The address of an exported kernel, or 0."""

def first_changed(
    containers: list[Any], contents: list[Any], absent: object, start: int, /
) -> int | None:
    """The index of the first container, from `start` on, that differs from its `contents`.

    Objects are compared by identity. Where `contents` has a tuple, that is all that the dict or
    list must hold. Where it has a list, that names some keys of a dict, each followed by its value,
    or by `absent` if the key must be missing.
    """

def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, the best last."""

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
    """Consume a capsule, and return (owner, address, device, dtype, shape, strides, read-only)."""
