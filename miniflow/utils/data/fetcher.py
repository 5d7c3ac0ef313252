"""Makes batches, in the main process or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from miniflow.utils.data.dataset import IterableDataset
from miniflow.utils.data.sampler import in_batches


class Fetcher(NamedTuple):
    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    def batches(self, requests: Iterable[Any]) -> Iterator[Any]:
        """One for each request: an index, a list of them, or None for an IterableDataset."""
        # In a generator, a stray StopIteration from the user's code is an error, not a short epoch.
        if isinstance(self.dataset, IterableDataset):
            size = self.batch_size
            stream = in_batches(self.dataset, size, self.drop_last) if size else self.dataset
            for _, samples in zip(requests, stream):
                yield self.collate(samples)
        else:
            for request in requests:
                yield self.collate(self._look_up(request))

    def _look_up(self, request: Any) -> Any:
        if not self.is_batched:
            return self.dataset[request]
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many(request) if fetch_many else [self.dataset[i] for i in request]


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int  # of this worker in this epoch
    dataset: Any  # this worker's copy


this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Which of a DataLoader's workers this process is. None in the main process."""
    return this_worker
