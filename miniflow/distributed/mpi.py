"""The MPI transport. GPU tensors are copied to host memory, exchanged there, and copied back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from miniflow.base import devices, dtypes
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.distributed.transport import ReduceOp, tensors_at
from miniflow.ops.creation import empty
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.host import HostStep
from miniflow.runtime.plan import Arguments

_OPS = {
    ReduceOp.SUM: MPI.SUM,
    ReduceOp.AVG: MPI.SUM,
    ReduceOp.PRODUCT: MPI.PROD,
    ReduceOp.MIN: MPI.MIN,
    ReduceOp.MAX: MPI.MAX,
}
_MOST_AT_ONCE = 1 << 30  # elements in one call: Open MPI counts them in 32 bits


class Mpi:
    """A `Transport` over MPI. See that class for what the methods do."""

    def __init__(self, world: Any) -> None:
        self._world = world.Dup()  # a duplicate keeps tensors apart from the messages of `agree`
        # The all-reduces in progress, by tensor address: their requests and their host values.
        self._begun: dict[int, tuple[list[Any], Tensor]] = {}

    def step(self, method: str, buffers: Sequence[Buffer], settings: tuple[Any, ...]) -> HostStep:
        def run(arguments: Arguments) -> None:
            # The profiler and the observers should see the exchange as one op.
            with switched(profiler=None, observers=()):
                getattr(self, method)(*tensors_at(buffers, arguments), *settings)

        return HostStep(f"mpi_{method}", run)

    def all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        self.begin_all_reduce(x, op)
        self.end_all_reduce(x, op)

    def begin_all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        # MPI has no arithmetic for 16-bit floats.
        values = x.to(devices.CPU, dtypes.float32 if x.dtype in dtypes.HALF_FLOATS else x.dtype)
        pieces = _pieces(values.numpy().reshape(-1))
        requests = [self._world.Iallreduce(MPI.IN_PLACE, piece, _OPS[op]) for piece in pieces]
        self._begun[x.data_ptr()] = requests, values
        # MPI makes progress on pending requests only while one of its functions is running.
        MPI.Request.Testall([request for each, _ in self._begun.values() for request in each])

    def end_all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        requests, values = self._begun.pop(x.data_ptr())
        MPI.Request.Waitall(requests)
        if op is ReduceOp.AVG:
            values.div_(self._world.size)
        _hand_back(x, values)

    def broadcast(self, x: Tensor, src: int) -> None:
        is_source = self._world.rank == src
        values = x.cpu() if is_source else _room_for(x)
        for piece in _pieces(_bytes(values)):
            self._world.Bcast(piece, src)
        if not is_source:
            _hand_back(x, values)

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        values = _room_for(gathered)
        mine, room = _bytes(x.cpu()), _bytes(values)
        if len(room) <= _MOST_AT_ONCE:
            self._world.Allgather(mine, room)
        else:  # too large for one Allgather, which cannot be split: each rank broadcasts in turn
            parts = room.reshape(self._world.size, -1)
            parts[self._world.rank] = mine
            for rank, part in enumerate(parts):
                for piece in _pieces(part):
                    self._world.Bcast(piece, rank)
        _hand_back(gathered, values)


def _room_for(x: Tensor) -> Tensor:
    return empty(x.shape, dtype=x.dtype, device="cpu") if x.is_cuda else x


def _hand_back(x: Tensor, values: Tensor) -> None:
    if x.is_cuda or values.dtype is not x.dtype:
        x.copy_(values)


def _pieces(array: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
    return [array[start : start + _MOST_AT_ONCE] for start in range(0, len(array), _MOST_AT_ONCE)]


def _bytes(x: Tensor) -> np.ndarray[Any, Any]:
    return x.numpy().reshape(-1).view(np.uint8)
