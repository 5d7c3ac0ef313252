"""The life of a worker process. It answers each request with a Parcel, a Failure or None."""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import queue
import random
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import numpy as np

from miniflow.base import devices
from miniflow.core.modes import Modes, thread
from miniflow.ops.generator import manual_seed
from miniflow.runtime.cpu import set_num_threads
from miniflow.utils.data import fetcher as fetching
from miniflow.utils.data.shared import pack

GRACE = 1.0  # seconds that a worker gets to end by itself


class Job(NamedTuple):
    fetcher: fetching.Fetcher
    num_workers: int
    prefetch: int
    init: Callable[[int], None] | None


class Request(NamedTuple):
    indices: Any
    memory: int  # which of the worker's shared memories takes the batch
    epoch_key: int | None  # given with the first request of an epoch


class Failure(NamedTuple):
    error: Exception


def serve(job: Job, worker_id: int, connection: Connection) -> None:
    gc.freeze()  # what was inherited is the parent's to finalize
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    thread.modes, devices.defaults.stack = Modes(), [None]
    set_num_threads(1)
    memories = [recv_handle(connection) for _ in range(job.prefetch)]
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()

    def current_indices() -> Iterator[Any]:
        while True:
            yield request.indices

    init = job.init
    while message := requests.get():
        answer: Any = None  # an IterableDataset has run out
        try:
            request: Request = pickle.loads(message)
            if request.epoch_key is not None:
                batches = job.fetcher.batches(current_indices())
                _begin_epoch(job, worker_id, request.epoch_key)
            if init:
                init(worker_id)
                init = None
            for batch in batches:
                answer = pack(batch, memories[request.memory])
                break
        except Exception as error:
            answer = Failure(_portable(error, worker_id))
        with contextlib.suppress(ConnectionError):  # the parent has gone, and we are about to
            connection.send(answer)


def _listen(connection: Connection, requests: queue.SimpleQueue[bytes]) -> None:
    """Always reads, so that the two sides never both wait to send. Ends us if the parent ends."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    requests.put(b"")
    time.sleep(GRACE)
    os._exit(1)


def _begin_epoch(job: Job, worker_id: int, key: int) -> None:
    mixed = np.random.SeedSequence([key % 2**64, worker_id]).generate_state(2, np.uint64)
    seed = int(mixed[0]) >> 1
    manual_seed(seed)
    random.seed(seed)
    np.random.seed(mixed[1:].view(np.uint32))  # Python's algorithm, so it needs another seed
    fetching.this_worker = fetching.WorkerInfo(
        worker_id, job.num_workers, seed, job.fetcher.dataset
    )


def _portable(error: Exception, worker_id: int) -> Exception:
    """The error in a form that survives pickling, which drops tracebacks."""
    story = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"Raised in DataLoader worker {worker_id}:\n{story}")
    return error
