"""The CPU backend, whose steps are calls into the C++ extension.

Steps are encoded as bytes once. A launch passes those bytes and the addresses to `_native.run`,
which runs all the steps in one native loop without the GIL.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from miniflow.base.errors import ArgumentError, OutOfMemoryError
from miniflow.runtime import _native
from miniflow.runtime.cores import default_thread_count
from miniflow.runtime.faults import reported_error
from miniflow.runtime.host import in_turn, replayer_in_parts
from miniflow.runtime.params import Params
from miniflow.runtime.plan import BoundPlan, Step
from miniflow.runtime.storage import Storage

# The instruction sets that this processor runs and that the extension was built for, the best last.
AVAILABLE_SETS = [x for x in _native.instruction_sets() if _native.symbol(f"miniflow_{x}_gemm")]


def _instruction_set() -> str:
    if not AVAILABLE_SETS:
        raise ImportError(
            "miniflow was built for another processor than this one: install it again here, "
            "with `pip install .` in a clone"
        )
    chosen = os.environ.get("MINIFLOW_ISA") or AVAILABLE_SETS[-1]
    if chosen not in AVAILABLE_SETS:
        raise ArgumentError(f"MINIFLOW_ISA must be one of {AVAILABLE_SETS} here, got {chosen!r}")
    return chosen


def _out_of_memory(nbytes: int) -> NoReturn:
    raise OutOfMemoryError(f"out of memory on the cpu: asked for {nbytes} bytes")


def _complain(site: int, value: int) -> NoReturn:
    raise reported_error(site, value)


INSTRUCTION_SET = _instruction_set()
_native.set_error_handlers(_out_of_memory, _complain)
_native.set_thread_count(default_thread_count())


def get_num_threads() -> int:
    """The number of threads that CPU kernels use."""
    return _native.thread_count()


def set_num_threads(count: int, /) -> None:
    """Set the number of threads that CPU kernels use."""
    if count < 1:
        raise ArgumentError(f"set_num_threads: expected a positive count, got {count}")
    _native.set_thread_count(count)


@functools.cache
def symbol(name: str) -> int:
    """The address of `MF_EXPORT(name)`, as built for the instruction set in use."""
    address = _native.symbol(f"miniflow_{INSTRUCTION_SET}_{name}")
    if not address:
        raise LookupError(f"the extension has no kernel {name!r}; if csrc/ changed, rebuild it")
    return address


class CpuStep(Step):
    """Calls the function that csrc/cpu/kernels exports with `MF_EXPORT(name)`."""

    def __init__(self, name: str, params: Params) -> None:
        self.name, self.params = name, params


class CpuBackend:
    gpu = None
    allocate: Callable[[int], Storage] = staticmethod(_native.allocate)

    def launcher(self, steps: Sequence[Any]) -> Callable[..., None]:
        if all(step.can_be_captured for step in steps):
            return _runner(b"".join(step.params.encode(symbol(step.name), {}) for step in steps))
        if len(steps) > 1:
            return in_turn([self.launcher([step]) for step in steps])
        return lambda *arguments: steps[0].run(arguments)

    def replayer(self, plans: Sequence[BoundPlan], tune: bool = False) -> Callable[[], None]:
        return replayer_in_parts(self.launcher, plans, self._native_loop)

    def _native_loop(self, plans: Sequence[BoundPlan]) -> Callable[[], None]:
        encoded = [
            step.params.encode(symbol(step.name), dict(enumerate(bound.arguments)))
            for bound in plans
            for step in bound.steps
        ]
        return _runner(b"".join(encoded))

    def quickest(self, plans: Sequence[BoundPlan]) -> list[BoundPlan]:
        return list(plans)  # no planner offers rivals on the CPU

    def timed(self, plans: Sequence[BoundPlan]) -> list[float]:
        work = [(self.launcher([step]), each.arguments) for each in plans for step in each.steps]
        times = []
        for run, arguments in work:
            start = time.perf_counter()
            run(*arguments)
            times.append(time.perf_counter() - start)
        return times

    def synchronize(self) -> None:
        """CPU steps have finished by the time that their launch returns."""


def _runner(encoded: bytes) -> Callable[..., None]:
    return functools.partial(_native.run, encoded)  # a partial adds no Python frame to an eager op
