"""Decides whether a call that no trace fits is worth tracing, or should run eagerly.

A trace costs as much as five to twenty eager calls, so it pays only for a kind of call that keeps
coming back. A *kind* is a hash of the call's arguments' shapes and of what has changed in its
Python state, and a *sighting* is one call of a kind. The decision counts calls and never looks at
the clock, so that it is the same in every run.
"""

from __future__ import annotations

import collections

_REMEMBERED = 1024  # how many of the latest calls without a fitting trace are counted
_MOST_SIGHTINGS = 32  # the most that a kind of call can need before its first trace
_BURST = 3  # how many traces may follow one another closely
_PAUSE = 48  # after a burst, one more trace is allowed per this many calls


class Policy:
    """Counts the sightings of each kind of call, and limits how often one function is traced."""

    def __init__(self, at_once: int) -> None:
        """The first `at_once` kinds are traced at their first sighting."""
        self._at_once, self._allowance = at_once, float(_BURST)
        self._recent: collections.deque[int] = collections.deque()
        self._sightings: collections.Counter[int] = collections.Counter()
        self._wasted: collections.Counter[int] = collections.Counter()  # traces never replayed

    def note_replay(self, kind: int) -> None:
        self._allowance += 1 / _PAUSE
        self._wasted.pop(kind, None)

    def trace_next(self) -> None:
        self._at_once += 1

    def pays(self, kind: int) -> bool:
        """Count a call of this kind, and return whether to trace it."""
        self._remember(kind)
        self._allowance = min(self._allowance + 1 / _PAUSE, _BURST)
        # Among many kinds, some recur by chance, so more sightings are needed. Each trace of this
        # kind that was never replayed multiplies the number by four.
        needed = min(2 + (len(self._sightings) - 1) // 2, _MOST_SIGHTINGS) * 4 ** self._wasted[kind]
        if self._at_once:
            self._at_once -= 1
        elif self._sightings[kind] >= needed and self._allowance >= 1:
            self._allowance -= 1
        else:
            return False
        self._sightings[kind] = 0
        self._wasted[kind] += 1
        return True

    def _remember(self, kind: int) -> None:
        self._recent.append(kind)
        self._sightings[kind] += 1
        if len(self._recent) > _REMEMBERED:
            oldest = self._recent.popleft()
            self._sightings[oldest] -= 1
            if self._sightings[oldest] <= 0:
                del self._sightings[oldest]
