"""Samplers, which choose the order in which to visit a dataset. They yield indices lazily."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, Generic, TypeVar

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.ops.composed.sampling import multinomial
from miniflow.ops.generator import Generator, draw_key
from miniflow.ops.host import as_tensor
from miniflow.ops.random import randint, randperm

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

Index = TypeVar("Index", covariant=True)

_PIECE = 4096  # indices that are drawn, or turned into Python's ints, at a time


def check_count(owner: str, name: str, value: Any) -> None:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value > 0
    require(is_count, f"{owner}: {name} must be a positive integer, got {value!r}")


def _for_one_epoch(generator: Generator | None) -> Generator:
    """A separate generator, so that random draws during training do not affect the order."""
    return Generator().manual_seed(draw_key(generator))


def _shuffled(count: int, generator: Generator) -> Iterator[int]:
    order = randperm(count, generator=generator, device="cpu")
    for first in range(0, count, _PIECE):
        yield from order[first : first + _PIECE].tolist()


def in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        if len(batch) == size or not drop_last:
            yield batch


def batch_count(items: int, size: int, drop_last: bool) -> int:
    return items // size if drop_last else -(-items // size)


class Sampler(Generic[Index]):
    """The base class of samplers. Define `__iter__`, and `__len__` if `len(loader)` should work."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__")


class SequentialSampler(Sampler[int]):
    """Yields every index of the dataset, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Yields the indices in a new random order each epoch, or draws them with `replacement`."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        check_count("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        """The number of indices in an epoch, which by default is the length of the dataset."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._endless(_for_one_epoch(self.generator)), self.num_samples)

    def __len__(self) -> int:
        return self.num_samples

    def _endless(self, generator: Generator) -> Iterator[int]:
        count = len(self.data_source)
        require(count, "RandomSampler: the dataset is empty")
        while True:
            if self.replacement:
                yield from randint(0, count, (_PIECE,), generator=generator, device="cpu").tolist()
            else:
                yield from _shuffled(count, generator)


class SubsetRandomSampler(Sampler[int]):
    """Yields the given indices, in a new random order each epoch."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in _shuffled(len(self), _for_one_epoch(self.generator)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws index i with a probability in proportion to `weights[i]`."""

    def __init__(
        self,
        weights: Any,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        check_count("WeightedRandomSampler", "num_samples", num_samples)
        self.weights = as_tensor(weights, dtypes.float64)
        shape = tuple(self.weights.shape)
        require(len(shape) == 1, f"WeightedRandomSampler: weights must be 1D, got {shape}")
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator

    def __iter__(self) -> Iterator[int]:
        generator, total = _for_one_epoch(self.generator), self.num_samples
        piece = max(_PIECE, len(self.weights)) if self.replacement else total
        for first in range(0, total, piece):
            count = min(piece, total - first)
            yield from multinomial(
                self.weights, count, self.replacement, generator=generator
            ).tolist()

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Groups the indices of another sampler into lists of `batch_size`."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        check_count("BatchSampler", "batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return in_batches(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)
