"""Arenas: the blocks of memory that hold a program's temporaries during a replay.

All the traces of one function share an arena, since only one trace runs at a time. But a forward
whose backward is still to come keeps its activations there, so another call then gets a new arena.
"""

from __future__ import annotations

import weakref

from miniflow.base import devices
from miniflow.lazy.ir import Program
from miniflow.lazy.replay.executor import Executor, Schedule
from miniflow.runtime.backend import backend_of
from miniflow.runtime.storage import Storage


class Arena:
    """One block of memory for each device, which grows to fit the largest program that uses it."""

    def __init__(self) -> None:
        self._memory: dict[devices.device, Storage] = {}
        self._executors: weakref.WeakKeyDictionary[object, Executor] = weakref.WeakKeyDictionary()

    def executor(self, owner: object, program: Program, schedule: Schedule, tune: bool) -> Executor:
        """The program's executor for this arena's addresses. It is cached while `owner` lives."""
        if owner not in self._executors:
            sizes = {devices.CPU: schedule.host_bytes, schedule.device: schedule.arena_bytes}
            for device, nbytes in sizes.items():
                if device in self._memory and self._memory[device].nbytes < nbytes:
                    self._executors.clear()  # the executors hold the old addresses
                    del self._memory[device]
                if device not in self._memory:
                    self._memory[device] = backend_of(device).allocate(nbytes)
            self._executors[owner] = Executor(program, schedule, dict(self._memory), tune)
        return self._executors[owner]


class Arenas(list[Arena]):
    """The arenas of one function that are not in use."""

    def take(self) -> Arena:
        return self.pop() if self else Arena()
