"""The memory behind tensors."""

from __future__ import annotations

from typing import Protocol


class Storage(Protocol):
    """Bytes that views share. They are freed when the last reference goes."""

    version: int  # counts in-place writes through any view

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class BorrowedStorage:
    """Memory that belongs to another object, such as a NumPy array, which this keeps alive."""

    __slots__ = ("address", "nbytes", "owner", "version")

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.address, self.nbytes, self.owner, self.version = address, nbytes, owner, 0
