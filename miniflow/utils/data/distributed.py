"""Divides a dataset among the ranks of a distributed run."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from miniflow.base.errors import require
from miniflow.distributed import get_rank, get_world_size
from miniflow.ops.generator import Generator
from miniflow.ops.random import randperm
from miniflow.utils.data.sampler import Sampler, batch_count, check_count

__all__ = ["DistributedSampler"]


class DistributedSampler(Sampler[int]):
    """Yields this rank's share of the indices. Call `set_epoch` before each epoch to reshuffle.

    Every rank gets the same number of indices. To make the shares equal, the first few indices are
    repeated or, with `drop_last`, the last few are left out.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = count = get_world_size() if num_replicas is None else num_replicas
        self.rank = rank = get_rank() if rank is None else rank
        check_count("DistributedSampler", "num_replicas", count)
        require(0 <= rank < count, f"DistributedSampler: rank must be in [0, {count}), got {rank}")
        self.dataset, self.shuffle, self.seed, self.drop_last = dataset, shuffle, seed, drop_last
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch number, which is added to `seed` so that each epoch has a new shuffle."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        count, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        shuffled = randperm(count, generator=generator, device="cpu") if self.shuffle else None
        order = range(count) if shuffled is None else shuffled.tolist()
        places = range(self.rank, len(self) * self.num_replicas, self.num_replicas)
        return (order[place % count] for place in places)

    def __len__(self) -> int:
        return batch_count(len(self.dataset), self.num_replicas, self.drop_last)
