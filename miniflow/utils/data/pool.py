"""Manages a DataLoader's workers from the main process.

The workers are asked for batches in turn, which fixes the order of the batches.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import multiprocessing
import os
import signal
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from miniflow.utils.data.shared import new_memory, unpack
from miniflow.utils.data.worker import GRACE, Failure, Job, Request, serve

_SIGKILL = 9  # Windows lacks the name
_PULSE = 0.5  # seconds between checks that a silent worker is alive


class Pool:
    """Worker processes, which run until `stop()` or until the pool is garbage-collected."""

    def __init__(self, job: Job, context: Any) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.prefetch = job.prefetch
        self.workers: list[_Worker] = []
        self.stop = weakref.finalize(self, _stop, self.workers, os.getpid())
        for worker_id in range(job.num_workers):
            self.workers.append(_Worker(job, worker_id, context))

    def epoch(self, requests: Iterable[Any], key: int, timeout: float, pins: bool) -> Iterator[Any]:
        """Yield the batches of one epoch, while each worker loads `prefetch` batches ahead."""
        for worker in self.workers:
            worker.begin_epoch(key, timeout)
        remaining = iter(requests)
        turns: collections.deque[_Worker] = collections.deque()

        def ask(worker: _Worker) -> None:
            for indices in itertools.islice(remaining, 1):
                worker.ask(indices)
                turns.append(worker)

        for worker in self.workers * self.prefetch:
            ask(worker)
        while turns:
            worker = turns.popleft()
            answer, memory = worker.answer(timeout)
            if isinstance(answer, Failure):
                raise answer.error
            if answer is not None:
                batch = unpack(answer, memory, pins)
                ask(worker)  # the worker's shared memory is free only after unpacking
                yield batch


class _Worker:
    def __init__(self, job: Job, worker_id: int, context: Any) -> None:
        self.name = f"DataLoader worker {worker_id}"
        self.asked = self.answered = 0
        self.epoch_key: int | None = None
        self.memories: list[int] = []
        self.connection, theirs = context.Pipe()
        _ours.add(self)
        memories = [new_memory() for _ in range(job.prefetch)]
        arguments = job, worker_id, theirs, memories
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        try:
            with theirs:
                self.process.start()
        except BaseException:  # such as a dataset that cannot be pickled
            for memory in memories:
                os.close(memory)
            raise
        # Stored after the start, because a forked worker closes every descriptor in this list.
        self.memories += memories

    def begin_epoch(self, key: int, timeout: float) -> None:
        while self.answered < self.asked:  # discard the batches of an epoch that was left early
            self.answer(timeout)
        self.epoch_key = key

    def ask(self, indices: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` reports a dead worker
            self.connection.send(Request(indices, self.asked % len(self.memories), self.epoch_key))
        self.asked, self.epoch_key = self.asked + 1, None

    def answer(self, timeout: float) -> tuple[Any, int]:
        """The answer to the oldest pending request, and the shared memory with its tensors."""
        deadline = time.monotonic() + (timeout or math.inf)
        try:
            while not self.connection.poll(min(_PULSE, timeout or _PULSE)):
                # A dead worker's own child process can hold the connection open, so check directly.
                if not self.process.is_alive():
                    raise self._death()
                if time.monotonic() >= deadline:
                    raise RuntimeError(f"{self.name} timed out after {timeout} seconds")
            message = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        memory = self.memories[self.answered % len(self.memories)]
        self.answered += 1
        return message, memory

    def _death(self) -> RuntimeError:
        self.process.join(GRACE)
        code = self.process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        hint = "; it may have run out of memory" if code == -_SIGKILL else ""
        return RuntimeError(f"{self.name} (pid {self.process.pid}) died with {how}{hint}")

    def hang_up(self) -> None:
        self.connection.close()
        while self.memories:
            os.close(self.memories.pop())


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.hang_up()
    for worker in workers:
        worker.process.join(GRACE if worker.answered == worker.asked else 0)
        worker.process.kill()
        worker.process.join()
    workers.clear()


def _hang_up_in_child() -> None:
    """After a fork, close the child's copies of the connections to the workers.

    A worker detects its parent's exit when the connection closes, so no other process may keep the
    parent's end open.
    """
    for worker in _ours:
        worker.hang_up()


_ours: weakref.WeakSet[_Worker] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_hang_up_in_child)
