"""Turns a dataset into batches of tensors."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.pytree import tree_map
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import stack
from miniflow.ops.generator import Generator, draw_key
from miniflow.ops.host import as_tensor, tensor
from miniflow.runtime.cuda.loader import probe
from miniflow.utils.data.dataset import IterableDataset, Sample
from miniflow.utils.data.fetcher import Fetcher, get_worker_info
from miniflow.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    batch_count,
    check_count,
)

if TYPE_CHECKING:
    from miniflow.utils.data.pool import Pool

__all__ = ["DataLoader", "default_collate", "default_convert", "get_worker_info"]


class DataLoader(Generic[Sample]):
    """Iterates over a dataset in batches. Each pass over the loader is one epoch.

    With `batch_size=None`, samples come one at a time. With `num_workers` above 0, that many
    processes each load `prefetch_factor` batches ahead, and the batches keep their order even with
    `in_order=False`. If there is a GPU, `pin_memory` puts the batches' tensors in pinned memory.

    >>> from miniflow.utils.data import DataLoader, TensorDataset
    >>> dataset = TensorDataset(flow.zeros(5, 3), flow.arange(5))
    >>> [labels.tolist() for inputs, labels in DataLoader(dataset, batch_size=2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        is_gpu = pin_memory_device.partition(":")[0] in ("", "cuda")
        require(is_gpu, f"DataLoader: memory is pinned for cuda, got {pin_memory_device!r}")
        self.pin_memory_device, self.in_order = pin_memory_device, in_order
        _check_workers(num_workers, timeout, prefetch_factor)
        tuned = timeout or multiprocessing_context or prefetch_factor or persistent_workers
        require(
            num_workers or not tuned,
            "DataLoader: timeout, multiprocessing_context, prefetch_factor and "
            "persistent_workers need num_workers > 0",
        )
        chooses_order = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        require(chooses_order <= 1, "DataLoader: give one of shuffle, sampler and batch_sampler")
        if batch_sampler is not None:
            is_default = batch_size == 1 and not drop_last
            require(is_default, "DataLoader: batch_sampler excludes batch_size and drop_last")
            batch_size = None
        elif batch_size is None:
            require(not drop_last, "DataLoader: drop_last needs a batch_size")
        else:
            check_count("DataLoader", "batch_size", batch_size)
        if isinstance(dataset, IterableDataset):
            require(
                not chooses_order, "DataLoader: an IterableDataset cannot be shuffled or sampled"
            )
        else:
            if shuffle:
                sampler = RandomSampler(dataset, generator=generator)
            elif sampler is None:
                sampler = SequentialSampler(dataset)
            if batch_size is not None:
                batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        is_batched = batch_size is not None or batch_sampler is not None
        self.collate_fn = collate_fn or (default_collate if is_batched else default_convert)
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler: Any = sampler
        self.batch_sampler: Any = batch_sampler
        self.num_workers, self.pin_memory, self.generator = num_workers, pin_memory, generator
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self.prefetch_factor = prefetch_factor or (2 if num_workers else None)
        self.multiprocessing_context = multiprocessing_context
        self.persistent_workers = persistent_workers
        # Persistent workers between epochs, by process id: a forked loader needs its own workers.
        self._idle_pools: dict[int, Pool] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_pools": {}}

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    def __len__(self) -> int:
        if not isinstance(self.dataset, IterableDataset):
            return len(self.sampler if self.batch_sampler is None else self.batch_sampler)
        return batch_count(len(self.dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]

    def _batches(self, pins: bool) -> Iterator[Any]:
        # The workers' seed is drawn even without workers, so that `num_workers` does not change
        # later shuffles.
        key = draw_key(self.generator)
        is_batched = self.batch_sampler is not None
        requests = self.batch_sampler if is_batched else self.sampler
        if isinstance(self.dataset, IterableDataset):
            requests = itertools.repeat(None)
        is_sent = self.num_workers and self.collate_fn is default_collate
        collate = _collate_for_sending if is_sent else self.collate_fn
        fetcher = Fetcher(self.dataset, collate, is_batched, self.batch_size, self.drop_last)
        if not self.num_workers:
            yield from fetcher.batches(requests)
            return
        pool = self._idle_pools.pop(os.getpid(), None) or self._new_pool(fetcher)
        keep = self.persistent_workers
        try:
            yield from pool.epoch(requests, key, self.timeout, pins)
        except BaseException as error:
            # GeneratorExit means that the caller left the loop early, so the workers are healthy.
            keep = keep and isinstance(error, GeneratorExit)
            raise
        finally:
            if keep:
                self._idle_pools[os.getpid()] = pool
            else:
                pool.stop()

    def _new_pool(self, fetcher: Fetcher) -> Pool:
        from miniflow.utils.data.pool import Job, Pool  # multiprocessing is slow to import

        job = Job(fetcher, self.num_workers, self.prefetch_factor or 2, self.worker_init_fn)
        return Pool(job, self.multiprocessing_context)


class _Epoch:
    """An iterator with a length, which progress bars ask for."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._pins = bool(loader.pin_memory and probe()[0])
        self._loader, self._batches, self._has_failed = loader, loader._batches(self._pins), False

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        if self._has_failed:  # otherwise a caller that catches the error would see a short epoch
            raise RuntimeError("DataLoader: this epoch ended in an error; start another")
        try:
            batch = next(self._batches)
            return tree_map(_pinned, batch) if self._pins else batch
        except BaseException as error:
            self._has_failed = not isinstance(error, StopIteration)
            raise

    def __len__(self) -> int:
        return len(self._loader)


def _pinned(x: Any) -> Any:
    """Pin any value that has a `pin_memory` method. As in PyTorch, a user's class may have one."""
    return x.pin_memory() if hasattr(x, "pin_memory") else x


def _check_workers(count: int, timeout: float, prefetch_factor: int | None) -> None:
    is_count = isinstance(count, int) and count >= 0
    require(is_count, f"DataLoader: num_workers must be an integer of at least 0, got {count!r}")
    require(timeout >= 0, f"DataLoader: timeout must be at least 0, got {timeout}")
    if prefetch_factor is not None:
        check_count("DataLoader", "prefetch_factor", prefetch_factor)


def default_collate(batch: Sequence[Any]) -> Any:
    """Combine a list of samples into one batch, by stacking their tensors, arrays and numbers.

    The batch has the same structure of dicts and sequences as each sample.
    """
    return _collate(batch, stack)


def _collate_for_sending(batch: Sequence[Any]) -> Any:
    from miniflow.utils.data.shared import stack_on_arrival  # only workers need it

    return _collate(batch, stack_on_arrival)


def _collate(batch: Sequence[Any], join: Callable[[list[Tensor]], Any]) -> Any:
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Tensor | np.ndarray):
        return join([as_tensor(sample) for sample in batch])
    if isinstance(first, int | float | np.number | np.bool_):
        return tensor(batch, dtypes.float64 if isinstance(first, float) else None)
    # Stack right away, because the constructor of a user's container may inspect the values.
    if type(first) not in (dict, list, tuple):
        join = stack
    if isinstance(first, Mapping):
        return _like(first, {key: _collate([x[key] for x in batch], join) for key in first})
    if isinstance(first, Sequence):
        lengths = sorted({len(sample) for sample in batch})
        require(
            len(lengths) == 1, f"default_collate: expected samples of equal size, got {lengths}"
        )
        return _like(first, [_collate(column, join) for column in zip(*batch)])
    raise TypeError(
        "default_collate: expected tensors, arrays, numbers, strings, dicts or lists, got "
        f"{type(first).__name__}"
    )


def default_convert(data: Any) -> Any:
    """Convert the NumPy values of one sample to tensors, without batching."""
    if isinstance(data, np.ndarray | np.number | np.bool_) and data.dtype.kind not in "OSU":
        return as_tensor(data)
    if isinstance(data, Mapping):
        return _like(data, {key: default_convert(value) for key, value in data.items()})
    if isinstance(data, tuple | list):
        return _like(data, [default_convert(value) for value in data])
    return data


def _like(sample: Any, contents: Any) -> Any:
    """Put `contents` in a container like `sample`.

    A named tuple or a mapping keeps its type if possible. Other sequences become lists.
    """
    kind = type(sample)
    if hasattr(sample, "_fields"):
        return kind(*contents)
    try:
        return kind(contents) if isinstance(sample, Mapping) else contents
    except TypeError:
        return contents
