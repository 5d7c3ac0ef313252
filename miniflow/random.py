"""The default random generator, under the names that `torch.random` has for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from miniflow.ops.generator import (
    at_each_run,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(devices: object = None, enabled: bool = True) -> Iterator[None]:
    """A context manager that restores the default generator's state when the block ends.

    One generator serves every device, so `devices` has no effect.
    """
    stream, before = default_generator, dict[str, int]()
    at_each_run(lambda: before.update(seed=stream._seed, draws=stream._draws))
    try:
        yield
    finally:
        if enabled:
            at_each_run(lambda: stream._restore(**before))
