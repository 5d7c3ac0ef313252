"""Turns dropout off while a model generates, even if several threads generate with it."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from miniflow import nn

_lock = threading.Lock()
# For each module, the number of generating calls that currently hold it in eval mode.
_holders: collections.Counter[nn.Module] = collections.Counter()


def training_modules(model: nn.Module) -> list[nn.Module]:
    """The submodules that are in training mode, or will be again once no thread is generating."""
    with _lock:
        return [module for module in model.modules() if module.training or module in _holders]


@contextmanager
def in_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode. The last thread to leave restores their training mode."""
    with _lock:
        for module in modules:
            if module not in _holders:
                module.training = False
        _holders.update(modules)
    try:
        yield
    finally:
        with _lock:
            _holders.subtract(modules)
            for module in modules:
                if not _holders[module]:
                    del _holders[module]
                    module.training = True
