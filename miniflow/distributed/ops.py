"""The ops behind the collectives. They write in place, and no pass may move or merge them."""

from __future__ import annotations

import functools
from typing import Any

from miniflow.base import devices
from miniflow.base.meta import Meta
from miniflow.core.modes import thread
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.distributed import group
from miniflow.distributed.transport import Transport
from miniflow.runtime.backend import backend_of
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.host import Check
from miniflow.runtime.plan import Plan


class Agree(OpExpr):
    """Waits for all ranks, and raises unless each is about to perform the same `action`."""

    action: str
    is_collective = True

    def infer(self) -> tuple[()]:
        return ()

    def plan(self, plan: Plan) -> None:
        def run(arguments: object) -> None:
            group.agree(group.communicator(self.action), self.action)

        plan.add(Check("agree", run))


class Exchange(OpExpr):
    """Exchanges tensors between ranks, by calling the method `name` of an MPI or NCCL transport."""

    name: str
    transport: Transport
    settings: tuple[Any, ...]
    writes = (0,)
    is_collective = True

    def infer(self, *tensors: Meta) -> tuple[()]:
        assert all(x.is_contiguous for x in tensors)
        return ()

    def plan(self, plan: Plan, *buffers: Buffer) -> None:
        plan.add(self.transport.step(self.name, buffers, self.settings))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.settings))})"


def agree(action: str) -> None:
    """Check that all ranks are about to perform `action`. A graph checks at every replay."""
    if group.get_world_size() > 1:
        Agree(action + " in a graph" * bool(thread.modes.tracer))()


def has_peers(device: devices.device) -> bool:
    """Whether a collective on this device must call a transport.

    A group of one rank has nothing to exchange, but still calls NCCL on a GPU, as PyTorch does.
    """
    return group.get_world_size() > 1 or (device is not devices.CPU and group.allows_nccl())


def exchange(method: str, tensors: list[Tensor], *settings: Any) -> None:
    """Run a method of the transport for the tensors' device. `Transport` lists the methods."""
    transport = _transport(tensors[0].device, group.allows_nccl())
    if tensors[0].numel():
        Exchange(method, transport, settings)(*tensors)


@functools.cache
def _transport(device: devices.device, allows_nccl: bool) -> Transport:
    """Create a device's transport. All ranks do so together, at their first exchange there."""
    from miniflow.distributed.mpi import Mpi

    world = group.communicator("a collective")
    group.agree(world, f"starts to exchange {device.type} tensors")
    if device is devices.CPU or not allows_nccl:
        return Mpi(world)
    backend: Any = backend_of(device)
    if len(set(world.allgather(backend.uuid()))) < world.size:  # NCCL refuses a shared GPU
        return Mpi(world)
    from miniflow.distributed.nccl import Nccl

    return Nccl(world, backend)
