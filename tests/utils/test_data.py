"""Datasets, samplers and the DataLoader."""

import collections
import itertools

import numpy as np
import pytest

import miniflow as flow
from miniflow.utils import data
from miniflow.utils.data.dataloader import DataLoader, default_collate


def epoch(loader):
    return [batch.tolist() for batch in loader]


class Stream(data.IterableDataset):
    def __iter__(self):
        assert data.get_worker_info() is None
        return iter(range(5))


def test_batches_and_lengths():
    assert epoch(DataLoader(range(5), 2)) == [[0, 1], [2, 3], [4]]
    assert epoch(DataLoader(Stream(), 2, drop_last=True)) == [[0, 1], [2, 3]]
    assert list(DataLoader(Stream() + Stream(), None)) == [0, 1, 2, 3, 4] * 2
    assert epoch(DataLoader(np.eye(2), None)) == [[1, 0], [0, 1]]
    assert epoch(DataLoader(range(5), batch_sampler=[[4], [0, 0]])) == [[4], [0, 0]]
    assert list(DataLoader("abc", 2, sampler=[2, 1, 0], collate_fn="".join)) == ["cb", "a"]
    assert [len(DataLoader(range(5), 2, drop_last=drop)) for drop in (False, True)] == [3, 2]
    assert epoch(DataLoader([], 2)) == []


def test_each_sample_comes_once_in_a_fresh_seeded_order():
    def two_epochs(disturb=False, **options):
        loader, seen = DataLoader(range(5000), 512, shuffle=True, **options), [[], []]
        for order in seen:
            for batch in loader:
                order += batch.tolist()
                if disturb:
                    flow.rand(1)
        return seen

    flow.manual_seed(1)
    first, second = two_epochs()
    assert sorted(first) == sorted(second) == list(range(5000)) != first != second
    flow.manual_seed(1)
    assert two_epochs(disturb=True)[0] == first
    own = two_epochs(generator=flow.Generator().manual_seed(2))
    assert two_epochs(disturb=True, generator=flow.Generator().manual_seed(2)) == own


def test_random_samplers():
    endless = data.RandomSampler(range(3), replacement=True, num_samples=10**10)
    counts = collections.Counter(itertools.islice(endless, 9000))
    assert len(DataLoader(range(3), 10, sampler=endless)) == 10**9
    assert sorted(counts) == [0, 1, 2] and min(counts.values()) > 2800
    assert sorted(data.RandomSampler(range(2), num_samples=6)) == [0, 0, 0, 1, 1, 1]
    assert sorted(data.SubsetRandomSampler([9, 4, 6])) == [4, 6, 9]
    counts = collections.Counter(data.WeightedRandomSampler([1, 0, 3], 6000))
    assert counts[0] + counts[2] == 6000 and 1350 < counts[0] < 1650
    assert sorted(data.WeightedRandomSampler([1, 0, 3], 2, replacement=False)) == [0, 2]


def test_datasets_made_of_others(device):
    pairs = data.TensorDataset(flow.arange(3, device=device), flow.ones(3, 2, device=device))
    x, y = next(iter(DataLoader(pairs + pairs, 4, pin_memory=device == "cpu")))
    assert (x.tolist(), y.shape, y.device.type) == ([0, 1, 2, 0], (4, 2), device)
    assert list(data.ConcatDataset(["ab", "", "c"])) == ["a", "b", "c"]
    for lengths in ([4, 3, 3], [0.33, 0.33, 0.34]):
        parts = data.random_split(range(10), lengths)
        assert [len(part) for part in parts] == [4, 3, 3]
        assert sorted(itertools.chain(*parts)) == list(range(10))


def test_collating_keeps_the_structure():
    Point = collections.namedtuple("Point", "x y")
    sample = {"point": Point(0.5, True), "pair": (np.ones(2, np.float32), np.int32(3)), "name": "a"}
    batch = default_collate([sample, sample])
    tensors = [*batch["point"], *batch["pair"]]
    assert [x.dtype for x in tensors] == [flow.float64, flow.bool, flow.float32, flow.int32]
    assert (batch["point"].x.tolist(), batch["pair"][0].shape) == ([0.5, 0.5], (2, 2))
    assert batch["name"] == ["a", "a"]
    with pytest.raises(RuntimeError, match="equal size"):
        default_collate([[1], [1, 2]])
    with pytest.raises(TypeError, match="NoneType"):
        default_collate([None])


def test_an_error_never_passes_for_the_end_of_an_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(range(3), collate_fn=lambda batch: next(iter(()))))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader([1], 0), "positive integer"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), "give one of"),
        (lambda: DataLoader([1], 2, batch_sampler=[[0]]), "excludes"),
        (lambda: DataLoader([1], None, drop_last=True), "needs a batch_size"),
        (lambda: DataLoader([1], prefetch_factor=2), "num_workers > 0"),
        (lambda: DataLoader([1], num_workers=1, prefetch_factor=0), "prefetch_factor"),
        (lambda: DataLoader([1], num_workers=1, timeout=-1), "timeout"),
        (lambda: DataLoader([], shuffle=True), "num_samples"),
        (lambda: DataLoader(Stream(), shuffle=True), "IterableDataset"),
        (lambda: data.TensorDataset(flow.ones(2), flow.ones(3)), "equal lengths"),
        (lambda: data.random_split(range(3), [2, 2]), "add up"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_newer_arguments_of_the_loader():
    loader = flow.utils.data.DataLoader(range(4), 2, in_order=False, pin_memory_device="cuda")
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]] and not loader.in_order
    with pytest.raises(flow.ArgumentError, match="pinned for cuda"):
        flow.utils.data.DataLoader(range(4), pin_memory_device="xpu")
