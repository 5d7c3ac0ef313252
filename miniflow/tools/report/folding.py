"""Finds stretches of ops that repeat, such as a model's layers or the turns of a loop.

It compares ops and not modules, since fusion moves ops across the edges of a module.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_FEWEST_SAVED = 4  # ops; a smaller fold is harder to read than what it hides


class Item(NamedTuple):
    look: Hashable  # equal for ops that may stand for each other
    sources: Sequence[int]  # the position of the op behind each operand, or -1
    seam: int  # the lower, the better a place to start a turn


class Fold(NamedTuple):
    start: int
    period: int
    turns: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.turns


def find_folds(items: Sequence[Item]) -> list[Fold]:
    """Each fold comes before those within its first turn."""
    numbers: dict[Hashable, int] = {}
    looks = np.array([numbers.setdefault(item.look, len(numbers)) for item in items])
    folds, pending = [], [(0, len(items))]
    while pending:
        low, high = pending.pop()
        if fold := _best_fold(items, looks, low, high):
            folds.append(fold)
            pending += [(low, fold.start), (fold.start, fold.start + fold.period), (fold.end, high)]
    return folds


def _best_fold(items: Sequence[Item], looks: np.ndarray, low: int, high: int) -> Fold | None:
    """The one that hides the most ops."""
    best, saved = None, _FEWEST_SAVED - 1
    for period in range(1, (high - low) // 2 + 1):
        repeats = looks[low : high - period] == looks[low + period : high]
        runs = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2) + low
        for first, last in runs[(runs[:, 1] - runs[:, 0]) // period * period > saved].tolist():
            more, slack = divmod(last - first, period)
            start = min(range(first, first + slack + 1), key=lambda i: items[i].seam)
            # The first turn may be wired unlike the others, having no turn before it.
            for begin in (start, start + period):
                turns = _turns_wired_alike(items, begin, period, start + period * (more + 1))
                if period * (turns - 1) > saved:
                    best, saved = Fold(begin, period, turns), period * (turns - 1)
    return best


def _turns_wired_alike(items: Sequence[Item], start: int, period: int, end: int) -> int:
    def wiring(first: int) -> list[list[int]]:
        turn = items[first : first + period]
        return [[max(source - first, -1) for source in item.sources] for item in turn]

    wanted, starts = wiring(start), range(start, end, period)
    return next((n for n, first in enumerate(starts) if wiring(first) != wanted), len(starts))


def shown_as(position: int, folds: Sequence[Fold]) -> tuple[int, dict[Fold, int]]:
    """The op of a first turn that stands for this one, and its turn in each fold around it."""
    turns = {}
    for fold in folds:
        if fold.start <= position < fold.end:
            turns[fold] = (position - fold.start) // fold.period
            position -= turns[fold] * fold.period
    return position, turns
