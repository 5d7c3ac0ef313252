"""Random state. A generator hands out one key for each random op that runs.

The kernels use Philox, a counter-based generator, to turn the key and an element's position into
random bits.
"""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable
from typing import Any

from miniflow.base import devices
from miniflow.base.errors import ArgumentError, TracingError
from miniflow.base.frames import user_line
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor
from miniflow.ops.host import tensor

__all__ = [
    "Generator",
    "default_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
]

_WORD = 2**64
_FIRST_SEED = 67280421310721
_lock = threading.Lock()


def _scramble(x: int) -> int:
    """SplitMix64's output function: neighbouring seeds must not give neighbouring keys."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31


def _signed(x: int) -> int:
    return (x + _WORD // 2) % _WORD - _WORD // 2


def at_each_run(change: Callable[[], object]) -> None:
    """Call `change` now. In a graph, call it at every replay, in order with the random draws."""

    def draw() -> int:
        change()
        return 0

    tracer = thread.modes.tracer
    draw() if tracer is None else tracer.live(draw, int)


def _refuse_in_graph(name: str) -> None:
    if thread.modes.tracer:
        raise TracingError(
            f"{name} would give the same answer at every call of the graph, at\n  {user_line()}\n"
            "Call it outside, or use manual_seed or random.fork_rng."
        )


class Generator:
    """A stream of random numbers. One generator serves every device, with the same bits on each."""

    def __init__(self, device: devices.DeviceLike = "cpu") -> None:
        self.device = devices.device(device)
        self._restore(_FIRST_SEED, 0)
        self.manual_seed(_FIRST_SEED)  # inside a graph, this also reseeds at each replay

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream from `seed`, so that the same random numbers follow.

        `flow.manual_seed` is this method of the default generator.

        >>> _ = flow.manual_seed(0)
        >>> first = flow.rand(3)
        >>> _ = flow.manual_seed(0)
        >>> flow.equal(flow.rand(3), first)
        True
        """
        seed = operator.index(seed)
        if not -_WORD // 2 <= seed < _WORD:
            raise ArgumentError(f"manual_seed: the seed must fit in 64 bits, got {seed}")
        at_each_run(lambda: self._restore(seed, 0))
        return self

    def _restore(self, seed: int, draws: int) -> None:
        self._seed, self._draws = seed % _WORD, draws
        self._first_key = _scramble(self._seed)

    def seed(self) -> int:
        """Restart the stream from an unpredictable seed, and return that seed."""
        _refuse_in_graph("seed")
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream last started from."""
        return self._seed

    def get_state(self) -> Tensor:
        """The stream's position, as an int64 tensor for `set_state`."""
        _refuse_in_graph("get_state")
        return tensor([_signed(self._seed), self._draws], device=devices.CPU)

    def set_state(self, state: Tensor) -> Generator:
        """Return the stream to a position that `get_state` recorded."""
        values = state.tolist()
        if not (isinstance(values, list) and [type(value) for value in values] == [int, int]):
            raise ArgumentError("set_state: expected a tensor that get_state returned")
        at_each_run(lambda: self._restore(*values))
        return self

    def _next_key(self) -> int:
        with _lock:
            self._draws += 1
            return _signed(self._first_key + self._draws)


default_generator = Generator()
default_generator.seed()

manual_seed, seed = default_generator.manual_seed, default_generator.seed
initial_seed = default_generator.initial_seed
get_rng_state, set_rng_state = default_generator.get_state, default_generator.set_state


def draw_key(generator: Generator | None = None) -> Any:
    """The key operand for one random op. In a graph it is a live number: new at each replay."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be a miniflow.Generator, got {type(generator).__name__}")
    source = (generator or default_generator)._next_key
    tracer = thread.modes.tracer
    return source() if tracer is None else tracer.live(source, int)
