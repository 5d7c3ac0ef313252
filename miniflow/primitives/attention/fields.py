"""Describes a buffer as the struct `AttentionTensor` of csrc/common/attention.h."""

from __future__ import annotations

from typing import Any

from miniflow.runtime.buffer import Buffer


def tensor_fields(x: Buffer) -> dict[str, Any]:
    """The AttentionTensor of a [batch, row, head, column] buffer."""
    names = ("batch_stride", "row_stride", "head_stride", "column_stride")
    strides = (stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides))
    return {"data": x, **dict(zip(names, strides))}


def by_head_fields(x: Buffer | None) -> dict[str, Any] | None:
    """The AttentionTensor of a [batch, head, row, column] buffer."""
    return x and tensor_fields(x.permute((0, 2, 1, 3)))
