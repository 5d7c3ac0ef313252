"""Batches from sequences of unequal length."""

from __future__ import annotations

from collections.abc import Iterable

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.ops.composed.padding import pad
from miniflow.ops.concatenation import stack

__all__ = ["pad_sequence"]


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Pad the sequences to the length of the longest, and stack them into one tensor.

    The result is shaped (length, batch, ...), or (batch, length, ...) with `batch_first`.
    """
    rows, sides = list(sequences), ("left", "right")
    require(rows, "pad_sequence: expected at least one sequence, got none")
    require(padding_side in sides, f"pad_sequence: expected one of {sides}, got {padding_side!r}")
    longest, padded = max(map(len, rows)), []
    for x in rows:
        margins = (longest - len(x), 0) if padding_side == "left" else (0, longest - len(x))
        amounts = (0, 0) * (x.ndim - 1) + margins
        padded.append(pad(x.to(rows[0].dtype), amounts, value=padding_value))
    return stack(padded, 0 if batch_first else 1)
