"""The group of all ranks: joining it, and seeing to it that no rank waits for ever."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import os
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
# Where launchers say how many ranks they started: MPICH's, Open MPI's and torchrun.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")

_world: Any = None  # MPI's communicator, while the group exists
_allows_nccl = True


def is_available() -> bool:
    """Whether the `mpi` extra is installed."""
    return importlib.util.find_spec("mpi4py") is not None


def is_initialized() -> bool:
    return _world is not None


def init_process_group(backend: str | None = None, *, world_size: int = -1, rank: int = -1) -> None:
    """Join the ranks that `mpiexec` started. A process that was started alone is a group of one.

    GPUs use NCCL, unless ranks share one or `backend` is "mpi" ("gloo" is taken to mean that).
    `world_size` and `rank` are only checked.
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
        f"{world_size}; mpiexec sets both",
    )
    _share_machine(world)
    _world, _allows_nccl = world, backend in (None, "nccl")


def destroy_process_group() -> None:
    global _world
    communicator("destroy_process_group")
    _world = None


def get_rank() -> int:
    return communicator("get_rank").rank


def get_world_size() -> int:
    return communicator("get_world_size").size


def communicator(caller: str) -> Any:
    if _world is None:
        raise RuntimeError(f"{caller}: there is no process group; call init_process_group() first")
    return _world


def allows_nccl() -> bool:
    return _allows_nccl


def is_launched() -> bool:
    """Whether a launcher says that it has started several ranks. This needs no MPI."""
    return any(os.environ.get(name, "1") != "1" for name in _SIZE_VARIABLES)


def abort(status: int) -> NoReturn:
    """End all ranks, whatever they are doing."""
    from mpi4py import MPI

    try:
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.2)  # or mpiexec may end before it has passed the last words on
        _unlink_shared_memory()
    finally:
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)


def agree(world: Any, action: str) -> None:
    """Wait for all ranks, and check that they are about to do the same. MPI itself would hang."""
    actions = world.allgather(action)
    for rank, other in enumerate(actions):
        if other != action:
            raise RuntimeError(f"rank {world.rank} {action}, but rank {rank} {other}")


@functools.cache
def _connect() -> Any:
    from mpi4py import MPI  # importing it starts MPI

    world = MPI.COMM_WORLD.Dup()  # apart from the script's own messages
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
        """Answer the ranks that still count on this one, which then fail in `agree`."""
        if os.getpid() == pid and not MPI.Is_finalized():
            while set(world.allgather(_ENDED)) != {_ENDED}:
                pass

    if world.size > 1:
        sys.excepthook = stop_all
        atexit.register(take_leave)
    return world


def _unlink_shared_memory() -> None:
    """MPICH removes the files that this process has mapped only when it ends in good order."""
    with contextlib.suppress(OSError):
        for name in re.findall(r"/dev/shm/mpich_shm_\w+", Path("/proc/self/maps").read_text()):
            Path(name).unlink(missing_ok=True)


def _share_machine(world: Any) -> None:
    """The ranks on a machine divide its cores and take a GPU each, unless the user has chosen."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    place = (os.uname().nodename, cores)
    agree(world, "calls init_process_group")
    places = world.allgather(place)
    if not os.environ.get("OMP_NUM_THREADS") and get_num_threads() == _ALL_THREADS:
        set_num_threads(max(1, _ALL_THREADS // places.count(place)))
    local_rank = [machine for machine, _ in places[: world.rank]].count(place[0])
    if local_rank and (gpus := probe()[0]) > 1 and not backends.default_gpu().index:
        backends.set_default_gpu(devices.device("cuda", local_rank % gpus))
