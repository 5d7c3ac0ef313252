"""The main loop of a DataLoader worker. It answers a request with a Parcel, a Failure or None."""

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


def serve(job: Job, worker_id: int, connection: Connection, memories: list[int]) -> None:
    """Answer requests for batches until the parent closes the connection."""
    gc.freeze()  # the parent, and not this process, must finalize the inherited objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent, which stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    thread.modes, devices.defaults.stack = Modes(), [None]
    set_num_threads(1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, requests), daemon=True).start()

    def current_indices() -> Iterator[Any]:
        while True:
            yield request.indices

    init = job.init
    while message := requests.get():
        answer: Any = None  # stays None if an IterableDataset has run out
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
        # the parent has exited, and this worker will too
        with contextlib.suppress(ConnectionError):
            connection.send(answer)


def _listen(connection: Connection, requests: queue.SimpleQueue[bytes]) -> None:
    """Read requests on a separate thread, and end the process when the connection closes.

    Because the worker is always reading, the parent and the worker can never both block on a send.
    """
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
    # NumPy uses the same algorithm as `random`, so it needs a different seed.
    np.random.seed(mixed[1:].view(np.uint32))
    fetching.this_worker = fetching.WorkerInfo(
        worker_id, job.num_workers, seed, job.fetcher.dataset
    )


def _portable(error: Exception, worker_id: int) -> Exception:
    """A picklable version of the error. Pickling drops tracebacks, so a note holds the text."""
    story = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"Raised in DataLoader worker {worker_id}:\n{story}")
    return error
