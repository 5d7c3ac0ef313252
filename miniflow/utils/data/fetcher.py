"""Makes batches, in the main process or in a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from miniflow.utils.data.dataset import IterableDataset
from miniflow.utils.data.sampler import in_batches


class Fetcher(NamedTuple):
    """Reads samples from a dataset and collates them into batches."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    batch_size: int | None
    drop_last: bool

    def batches(self, requests: Iterable[Any]) -> Iterator[Any]:
        """Yield a batch for each request: an index, a list of indices, or None for a stream."""
        # This method is a generator on purpose: a stray StopIteration from the user's code then
        # becomes an error, instead of silently ending the epoch.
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
    """What `get_worker_info` returns inside a DataLoader's worker process."""

    id: int
    num_workers: int
    seed: int  # of this worker in this epoch
    dataset: Any  # this worker's copy


this_worker: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """The `id`, `num_workers`, `seed` and `dataset` of this worker, or None in the main process."""
    return this_worker
