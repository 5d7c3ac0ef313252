"""What MPI and NCCL each offer the collectives."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Protocol

from miniflow.core.tensor import Tensor, wrap
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Arguments, Step
from miniflow.runtime.storage import BorrowedStorage

__all__ = ["ReduceOp"]


class ReduceOp(enum.Enum):
    SUM = enum.auto()
    AVG = enum.auto()
    PRODUCT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


class Transport(Protocol):
    """Has a method for each of these, on contiguous tensors of which it overwrites the first:

    all_reduce(x, op)
    begin_all_reduce(x, op)   may return at once, and nothing may then touch `x` ...
    end_all_reduce(x, op)     ... until this
    broadcast(x, src)
    all_gather(gathered, x)
    """

    def step(self, method: str, buffers: Sequence[Buffer], settings: tuple[Any, ...]) -> Step: ...


def tensors_at(buffers: Sequence[Buffer], arguments: Arguments) -> list[Tensor]:
    """The buffers of one launch. The caller of the launch keeps their memory alive."""
    return [
        wrap(BorrowedStorage(arguments[x.slot] + x.offset, x.meta.nbytes, None), x.meta)
        for x in buffers
    ]
