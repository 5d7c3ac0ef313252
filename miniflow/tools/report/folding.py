"""Finds stretches of ops that repeat, such as a model's layers, so that each is drawn only once.

Such a stretch is a *fold*, and each repetition is a *turn* of `period` ops. The search compares ops
and not modules, since fusion moves ops across the boundaries of modules.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_FEWEST_SAVED = 4  # a fold that hides fewer ops is harder to read than the ops themselves


class Item(NamedTuple):
    look: Hashable  # equal for ops that may stand for each other
    sources: Sequence[int]  # the position of the op that produces each operand, or -1
    seam: int  # the depth of the module shared with the previous op; turns start where it is low


class Fold(NamedTuple):
    start: int
    period: int
    turns: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.turns


def find_folds(items: Sequence[Item]) -> list[Fold]:
    """Find all the folds. A fold is listed before the folds that are nested in its first turn."""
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
    """The fold between positions `low` and `high` that hides the most ops."""
    best, saved = None, _FEWEST_SAVED - 1
    for period in range(1, (high - low) // 2 + 1):
        repeats = looks[low : high - period] == looks[low + period : high]
        runs = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2) + low
        for first, last in runs[(runs[:, 1] - runs[:, 0]) // period * period > saved].tolist():
            more, slack = divmod(last - first, period)
            start = min(range(first, first + slack + 1), key=lambda i: items[i].seam)
            # The first turn has no turn before it, so its operands may come from other places.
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
    """The position of the op that is drawn for this op, and this op's turn in each fold."""
    turns = {}
    for fold in folds:
        if fold.start <= position < fold.end:
            turns[fold] = (position - fold.start) // fold.period
            position -= turns[fold] * fold.period
    return position, turns
