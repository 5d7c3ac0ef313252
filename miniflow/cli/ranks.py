"""A run's processes under `mpiexec`. Rank 0 is the leader: it alone prints and writes files."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import miniflow as flow
from miniflow import Tensor, distributed
from miniflow.distributed import group

T = TypeVar("T")

_LEADERS_HEAD_START = 1.0  # seconds


class Ranks(NamedTuple):
    """This process's rank, and the number of ranks. A single process leads, and needs no MPI."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        return group.communicator("train").allgather(value) if self.size > 1 else [value]

    def by_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader only. The other ranks wait for it, and get its result."""
        return self.gather(action() if self.leads else None)[0]  # type: ignore[return-value]

    def share(self, batch: list[Tensor]) -> list[Tensor]:
        return [x.chunk(self.size)[self.rank] for x in batch] if self.size > 1 else batch

    def reduced(self, x: Tensor, op: distributed.ReduceOp) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(x, op)
        return x

    def part_random_streams(self) -> None:
        """Mix the rank into the random state, so that each rank draws its own dropout masks.

        The leader's state is unchanged, so it is the only state that a checkpoint has to store.
        """
        seed, position = flow.get_rng_state().tolist()
        flow.set_rng_state(flow.tensor([seed ^ (self.rank << 32), position]))


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Join the other ranks, if there are any. An exception in the block ends all the ranks."""
    if not group.is_launched():
        yield Ranks()
        return
    try:
        distributed.init_process_group()
    except RuntimeError as error:  # the wrong launcher
        raise ValueError(error) from None
    ranks = Ranks(distributed.get_rank(), distributed.get_world_size())
    try:
        with contextlib.nullcontext() if ranks.leads else _silence():
            yield ranks
    except BaseException as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        atexit.register(group.abort, status)
        if not ranks.leads:  # most errors reach every rank, and one report is enough
            time.sleep(_LEADERS_HEAD_START)
        raise
    distributed.destroy_process_group()


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with (
        open(os.devnull, "w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        contextlib.redirect_stderr(nowhere),
    ):
        yield
