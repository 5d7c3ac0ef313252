"""The iteration space of an elementwise launch, which both devices take in the same form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from miniflow.primitives.formula.expr import Expr, walk
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.faults import fault


def space_fields(
    formulas: Sequence[Expr], buffers: Sequence[Buffer], first_index: int
) -> dict[str, Any]:
    """The fields of ElementwiseParams in csrc/common/elementwise.h."""
    messages = {expr.payload for expr in walk(formulas) if expr.opcode == "require"}
    assert len(messages) <= 1, "a formula may have one requirement"
    whole = buffers[0].meta
    return {
        "count": whole.numel,
        "first_index": first_index,
        "axes": whole.ndim,
        "sizes": whole.shape[::-1],
        "fault": fault(*messages.pop()) if messages else None,
        "operands": [{"data": buffer, "strides": buffer.strides[::-1]} for buffer in buffers],
    }
