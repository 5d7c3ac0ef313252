"""Anomaly mode: stop at the op that makes the first NaN, and name the user's line that ran it."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any

from miniflow.base.frames import user_line
from miniflow.core.call import Call
from miniflow.core.modes import switched, thread
from miniflow.core.node import Node
from miniflow.core.tensor import Tensor

__all__ = ["detect_anomaly", "is_anomaly_enabled", "set_detect_anomaly"]


class set_detect_anomaly(contextlib.ContextDecorator):
    """Turn anomaly mode on or off for this thread: at once when called, or for a block.

    In anomaly mode, a forward op raises an error if it makes a NaN from operands without NaNs. In
    backward any NaN raises, and the error names the line that ran the forward op. The checks make
    every op wait for the device.
    """

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._mode = bool(mode and check_nan)
        self._before = _switch(self._mode)

    def __enter__(self) -> None:
        _switch(self._mode)

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)

    def __call__(self, function: Any) -> Any:
        _switch(self._before)
        return super().__call__(function)


class detect_anomaly(contextlib.ContextDecorator):
    """Raise an error at the first NaN in a block or a function. See `set_detect_anomaly`."""

    def __init__(self, check_nan: bool = True) -> None:
        self._mode = check_nan
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(_switch(self._mode))

    def __exit__(self, *exception: object) -> None:
        _switch(self._before.pop())


def is_anomaly_enabled() -> bool:
    """Whether this thread is in anomaly mode."""
    return _inspect in thread.modes.observers


def _switch(mode: bool) -> bool:
    """Turn anomaly mode on or off, and return whether it was on before."""
    before = is_anomaly_enabled()
    others = tuple(observer for observer in thread.modes.observers if observer is not _inspect)
    thread.modes.observers = (*others, _inspect) if mode else others
    return before


def _inspect(
    call: Call, operands: Sequence[Any], outputs: Sequence[Any], node: Node | None
) -> None:
    if thread.modes.tracer:
        warnings.warn("anomaly mode cannot see inside a graph: run it eagerly", stacklevel=1)
        return
    if node is not None:
        node.note = user_line()
    if call.view_offsets is not None or not operands:  # nothing was computed
        return
    written = set(call.expr.writes)
    if not _hold_nan([*outputs, *(operands[i] for i in written)]):
        return
    if (forward := thread.modes.node_in_backward) is not None:
        place = getattr(forward, "note", "a line that ran before anomaly mode was on")
        raise RuntimeError(
            f"the backward of {forward.name()} gave nan values (in {call.expr.name}). "
            f"Its forward ran at\n  {place}"
        )
    if not _hold_nan([x for i, x in enumerate(operands) if i not in written]):
        raise RuntimeError(f"{call.expr.name} gave nan values, at\n  {user_line()}")


def _hold_nan(values: Sequence[Any]) -> bool:
    with switched(observers=(), grad_enabled=False):
        return any(
            bool(x.is_floating_point() and (x != x).sum())
            if isinstance(x, Tensor)
            else isinstance(x, float) and math.isnan(x)
            for x in values
        )
