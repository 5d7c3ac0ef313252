"""The process group: how a rank joins it, and how a failure on one rank stops all the others."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from miniflow.base import devices
from miniflow.base.errors import require
from miniflow.runtime import backend as backends
from miniflow.runtime.cpu import get_num_threads, set_num_threads
from miniflow.runtime.cuda.loader import probe

__all__ = [
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "is_available",
    "is_initialized",
]

_ALL_THREADS = get_num_threads()
_ENDED = "has ended"
# The variables in which the launchers of MPICH, Open MPI and torchrun give the number of ranks.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")

_world: Any = None  # MPI's communicator, while the group exists
_allows_nccl = True


def is_available() -> bool:
    """Whether the `mpi` extra is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Whether `init_process_group` has been called, and the group has not been destroyed."""
    return _world is not None


def init_process_group(backend: str | None = None, *, world_size: int = -1, rank: int = -1) -> None:
    """Join the ranks that `mpiexec` started. A process that was started alone is a group of one.

    GPU tensors travel through NCCL, unless several ranks share a GPU or `backend` is "mpi" ("gloo"
    also selects MPI). `mpiexec` decides the world size and the rank, so `world_size` and `rank` are
    only checked against its values.
    """
    global _world, _allows_nccl
    if is_initialized():
        raise RuntimeError("init_process_group: there is a process group already")
    is_known = backend in (None, "nccl", "mpi", "gloo")
    require(is_known, f"init_process_group: backend must be 'nccl' or 'mpi', got {backend!r}")
    if backend == "nccl" and not probe()[0]:
        raise RuntimeError(f"init_process_group: nccl needs a GPU, but {probe()[1]}")
    if not is_available():
        raise ImportError('init_process_group needs mpi4py: pip install ".[mpi]" in a clone')
    world = _connect()
    for name in _SIZE_VARIABLES:
        if os.environ.get(name, str(world.size)) != str(world.size):
            raise RuntimeError(
                f"init_process_group: {name} is {os.environ[name]}, but MPI has {world.size} "
                "rank(s); start the script with the mpiexec of the MPI that mpi4py uses"
            )
    require(
        world_size in (-1, world.size) and rank in (-1, world.rank),
        f"init_process_group: this is rank {world.rank} of {world.size}, got {rank} of "
        f"{world_size}; mpiexec sets both, so leave out rank and world_size",
    )
    _share_machine(world)
    _world, _allows_nccl = world, backend in (None, "nccl")


def destroy_process_group() -> None:
    """Leave the process group. Collectives then raise until `init_process_group` is called."""
    global _world
    communicator("destroy_process_group")
    _world = None


def get_rank() -> int:
    """The number of this process within the group, from 0 to `get_world_size() - 1`."""
    return communicator("get_rank").rank


def get_world_size() -> int:
    """The number of ranks (processes) in the group."""
    return communicator("get_world_size").size


def communicator(caller: str) -> Any:
    """The group's MPI communicator. Without a group, raise an error that names `caller`."""
    if _world is None:
        raise RuntimeError(f"{caller}: there is no process group; call init_process_group() first")
    return _world


def allows_nccl() -> bool:
    """Whether the `backend` that was given to `init_process_group` permits NCCL."""
    return _allows_nccl


def is_launched() -> bool:
    """Whether the environment shows that a launcher started several ranks. MPI is not needed."""
    return any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)


def abort(status: int) -> NoReturn:
    """End all ranks, whatever they are doing."""
    from mpi4py import MPI

    try:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # otherwise mpiexec may exit before it has forwarded the last output
        _unlink_shared_memory()
    finally:
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)


def agree(world: Any, action: str) -> None:
    """Wait for all ranks, and raise unless each is about to perform the same `action`.

    Without this check, MPI would hang when the ranks call different collectives.
    """
    actions = world.allgather(action)
    for rank, other in enumerate(actions):
        if other != action:
            raise RuntimeError(f"rank {world.rank} {action}, but rank {rank} {other}")


@functools.cache
def _connect() -> Any:
    from mpi4py import MPI  # importing it starts MPI

    world = MPI.COMM_WORLD.Dup()  # a duplicate keeps our messages apart from the script's own
    pid, show = os.getpid(), sys.excepthook

    def stop_all(*error: Any) -> None:
        if os.getpid() != pid or MPI.Is_finalized():
            return show(*error)
        try:
            print(f"Rank {world.rank} failed, so all ranks stop:", file=sys.stderr)
            show(*error)
        finally:
            abort(1)

    def take_leave() -> None:
        """At exit, answer the ranks that still wait for this rank, so that their `agree` raises."""
        if os.getpid() == pid and not MPI.Is_finalized():
            while set(world.allgather(_ENDED)) != {_ENDED}:
                pass

    if world.size > 1:
        sys.excepthook = stop_all
        atexit.register(take_leave)
    return world


def _unlink_shared_memory() -> None:
    """Remove MPICH's shared-memory files, which MPICH itself removes only on a clean exit."""
    with contextlib.suppress(OSError):
        for name in re.findall(r"/dev/shm/mpich_shm_\w+", Path("/proc/self/maps").read_text()):
            Path(name).unlink(missing_ok=True)


def _share_machine(world: Any) -> None:
    """Divide a machine's cores among its ranks, and give each rank a GPU.

    A thread count or a GPU that the user has chosen is left as it is.
    """
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    place = (platform.node(), cores)
    agree(world, "calls init_process_group")
    places = world.allgather(place)
    if not os.environ.get("OMP_NUM_THREADS") and get_num_threads() == _ALL_THREADS:
        set_num_threads(max(1, _ALL_THREADS // places.count(place)))
    local_rank = [machine for machine, _ in places[: world.rank]].count(place[0])
    if local_rank and (gpus := probe()[0]) > 1 and not backends.default_gpu().index:
        backends.set_default_gpu(devices.device("cuda", local_rank % gpus))
