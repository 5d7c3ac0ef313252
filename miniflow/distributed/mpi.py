"""Tensors through MPI. Those of a GPU go by way of host memory."""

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


class Mpi:
    def __init__(self, world: Any) -> None:
        self._world = world.Dup()  # so that tensors never meet the messages of `agree`
        self._begun: dict[int, tuple[Any, Tensor]] = {}  # (request, host values), by address

    def step(self, method: str, buffers: Sequence[Buffer], settings: tuple[Any, ...]) -> HostStep:
        def run(arguments: Arguments) -> None:
            with switched(profiler=None, observers=()):  # to them, all of this is one op
                getattr(self, method)(*tensors_at(buffers, arguments), *settings)

        return HostStep(f"mpi_{method}", run)

    def all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        self.begin_all_reduce(x, op)
        self.end_all_reduce(x, op)

    def begin_all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        # MPI has no arithmetic for 16-bit floats.
        values = x.to(devices.CPU, dtypes.float32 if x.dtype in dtypes.HALF_FLOATS else x.dtype)
        request = self._world.Iallreduce(MPI.IN_PLACE, values.numpy(), _OPS[op])
        self._begun[x.data_ptr()] = request, values
        MPI.Request.Testall([each for each, _ in self._begun.values()])  # only calls move them on

    def end_all_reduce(self, x: Tensor, op: ReduceOp) -> None:
        request, values = self._begun.pop(x.data_ptr())
        request.Wait()
        if op is ReduceOp.AVG:
            values.div_(self._world.size)
        _hand_back(x, values)

    def broadcast(self, x: Tensor, src: int) -> None:
        is_source = self._world.rank == src
        values = x.cpu() if is_source else _room_for(x)
        self._world.Bcast(_bytes(values), src)
        if not is_source:
            _hand_back(x, values)

    def all_gather(self, gathered: Tensor, x: Tensor) -> None:
        values = _room_for(gathered)
        self._world.Allgather(_bytes(x.cpu()), _bytes(values))
        _hand_back(gathered, values)


def _room_for(x: Tensor) -> Tensor:
    return empty(x.shape, dtype=x.dtype, device="cpu") if x.is_cuda else x


def _hand_back(x: Tensor, values: Tensor) -> None:
    if x.is_cuda or values.dtype is not x.dtype:
        x.copy_(values)


def _bytes(x: Tensor) -> np.ndarray[Any, Any]:
    return x.numpy().reshape(-1).view(np.uint8)
