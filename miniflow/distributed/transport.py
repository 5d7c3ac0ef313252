"""The interface that the collectives need from a transport, which is either MPI or NCCL."""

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
    """How `all_reduce` combines the ranks' values: SUM, AVG, PRODUCT, MIN or MAX."""

    SUM = enum.auto()
    AVG = enum.auto()
    PRODUCT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()


class Transport(Protocol):
    """Moves tensors between ranks.

    `step` wraps one of the methods below as a step of a plan. Each method takes contiguous
    tensors, and overwrites its first tensor.

    all_reduce(x, op)
    begin_all_reduce(x, op)   starts an all-reduce, and may return before it has finished
    end_all_reduce(x, op)     waits for the result; nothing may touch `x` until then
    broadcast(x, src)
    all_gather(gathered, x)
    """

    def step(self, method: str, buffers: Sequence[Buffer], settings: tuple[Any, ...]) -> Step: ...


def tensors_at(buffers: Sequence[Buffer], arguments: Arguments) -> list[Tensor]:
    """View the buffers of one launch as tensors. The launch's caller keeps the memory alive."""
    return [
        wrap(BorrowedStorage(arguments[x.slot] + x.offset, x.meta.nbytes, None), x.meta)
        for x in buffers
    ]
