"""The DataLoader's worker processes."""

import functools
import multiprocessing
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest

import miniflow as flow
from miniflow.utils.data import DataLoader, IterableDataset, get_worker_info

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Forking is quicker. Windows cannot fork, so all that a worker gets here can also be pickled.
CONTEXTS = multiprocessing.get_all_start_methods()
QUICKEST = "fork" if "fork" in CONTEXTS else "spawn"
KILLED = "exit code 9" if sys.platform == "win32" else "signal 9"


class Calls:
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def in_workers(dataset, batch_size=None, **options):
    options = {"num_workers": 2, "multiprocessing_context": QUICKEST, **options}
    return DataLoader(dataset, batch_size, **options)


def epoch(loader):
    return [batch.tolist() for batch in loader]


@pytest.mark.parametrize("context", CONTEXTS)
def test_workers_change_neither_batches_nor_order(context):
    def two_epochs(**options):
        flow.manual_seed(3)
        loader = DataLoader(range(50), 4, shuffle=True, **options)
        return epoch(loader), epoch(loader)

    options = {"multiprocessing_context": context, "persistent_workers": context != "fork"}
    assert two_epochs(num_workers=2, prefetch_factor=3, **options) == two_epochs()
    assert not multiprocessing.active_children()


def tensors(i):
    x = flow.arange(6 * i).reshape(2, 3 * i)
    return [x.T, x.bfloat16(), x > 2, x.sum(), flow.full((300_000 >> i,), i), flow.ones(2)[::2]]


def mixed_sample(i):
    return {"tensors": tensors(i), "array": np.full((2, 3), i).T, "text": "a" * 300_000}


def test_any_batch_arrives_whole_and_can_be_kept():
    for i, batch in enumerate(list(in_workers(Calls(mixed_sample), collate_fn=dict))):
        for got, expected in zip(batch["tensors"], tensors(i), strict=True):
            assert got.dtype == expected.dtype and flow.equal(got, expected)
        assert batch["array"].tolist() == [[i, i]] * 3 and len(batch["text"]) == 300_000


def test_large_requests_and_answers_do_not_block_each_other():
    loader = in_workers(range(600_000), 100_000, collate_fn=list)
    assert [index for batch in loader for index in batch] == list(range(600_000))


def draws(_):
    return flow.rand((), dtype=flow.float64).item(), np.random.rand(), random.random()


@pytest.mark.parametrize("persistent", [False, True])
def test_fresh_seeds_for_each_worker_and_epoch(persistent):
    def run():
        flow.manual_seed(1)
        loader = in_workers(Calls(draws), persistent_workers=persistent)
        return [value for _ in range(3) for sample in loader for value in sample]

    values = run()
    assert len(set(values)) == 54 and run() == values


class Stream(IterableDataset):
    def __iter__(self):
        return iter(self.share)


def choose_share(worker_id):
    info = get_worker_info()
    assert (info.id, info.num_workers, info.seed) == (worker_id, 2, flow.initial_seed())
    assert not hasattr(info.dataset, "share")
    info.dataset.share = [[0], range(1, 8)][worker_id]


def test_an_iterable_dataset_is_shared_out():
    loader = in_workers(Stream(), 2, worker_init_fn=choose_share, persistent_workers=True)
    assert epoch(loader) == epoch(loader) == [[0], [1, 2], [3, 4], [5, 6], [7]]


def with_pid(i):
    return i, os.getpid()


def test_persistent_workers_outlive_an_early_exit_but_not_the_loader():
    loader = in_workers(Calls(with_pid), persistent_workers=True)
    whole = list(loader)
    first = next(iter(loader))
    assert first == whole[0] and list(loader) == whole
    assert [(a[0], b[0]) for a, b in zip(loader, loader)] == [(i, i) for i in range(6)]
    del loader
    assert not multiprocessing.active_children()


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


def throw(error):
    raise error


FAILURES = {
    "error": (lambda: {}["key"], KeyError, "(?s)worker 1.*Traceback"),
    "odd error": (lambda: throw(Unpicklable("a", "b")), RuntimeError, "Unpicklable: ab"),
    "stop": (lambda: throw(StopIteration()), RuntimeError, "StopIteration"),
    "odd sample": (lambda: (x for x in ()), TypeError, "pickle"),
    "exit": (lambda: sys.exit(0), RuntimeError, "worker 1 .* exit code 0"),
    "kill": (lambda: os.kill(os.getpid(), 9), RuntimeError, f"worker 1 .* {KILLED}"),
}


def fail_at_three(failure, i):
    return FAILURES[failure][0]() if i == 3 else i


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_reaches_the_caller_in_its_turn(failure):
    _, kind, message = FAILURES[failure]
    dataset = Calls(functools.partial(fail_at_three, failure))
    batches = iter(in_workers(dataset, persistent_workers=True))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(kind, match=message):
        next(batches)
    assert not multiprocessing.active_children()
    with pytest.raises(RuntimeError, match="ended in an error"):
        next(batches)


def test_a_stuck_worker_and_a_failed_start():
    with pytest.raises(RuntimeError, match="timed out"):
        list(in_workers([600, 600], collate_fn=time.sleep, timeout=0.05))
    with pytest.raises(ZeroDivisionError):
        list(in_workers(range(4), worker_init_fn=functools.partial(divmod, 1)))
    assert not multiprocessing.active_children()


def test_a_dataset_that_cannot_be_sent_is_refused():
    with pytest.raises(TypeError, match="pickle"):
        list(in_workers([(x for x in ())], multiprocessing_context="spawn"))
    assert not multiprocessing.active_children()


def test_busy_workers_end_with_a_killed_parent():
    script = f"""
import os, time
from miniflow.utils.data import DataLoader
options = dict(num_workers=2, collate_fn=time.sleep, multiprocessing_context={QUICKEST!r})
batches = iter(DataLoader([0, 0, 600, 600, 600], None, **options))
next(batches), next(batches)  # so both workers have started
os.kill(os.getpid(), 9)
"""
    # The workers hold the output's pipe, so this returns only when they have all gone.
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=40)
    assert (abs(result.returncode), result.stderr) == (9, b"")


def test_workers_stack_as_the_main_process_does():
    def sample(i):
        strided = flow.arange(6.0).view(2, 3).t().bfloat16() + i
        mixed = flow.tensor([i], dtype=flow.float32 if i % 2 else flow.int8)
        return {"a": (strided, flow.tensor(i), flow.empty(0, 2)), "b": [np.full(3, i), mixed]}

    samples = [sample(i) for i in range(5)]
    batches = zip(DataLoader(samples, 2), DataLoader(samples, 2, num_workers=1), strict=True)
    for expected, got in batches:
        flow.testing.assert_close(got, expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="shapes must be equal"):
        list(DataLoader([flow.ones(1), flow.ones(2)], 2, num_workers=1))
