"""Softmaxes of scaled and masked scores. They are compositions, which a graph may fuse."""

from __future__ import annotations

import math
import operator

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import broadcasts_to, require_tensor
from miniflow.ops.arithmetic import where
from miniflow.ops.creation import arange
from miniflow.ops.fused.elements import widened
from miniflow.ops.generator import Generator
from miniflow.ops.random import Dropout, dropout_operands

__all__ = ["fused_scale_mask_softmax", "fused_scale_tril_softmax_mask_scale"]


def _check_scores(name: str, x: Tensor, least: int) -> None:
    require_tensor(name, x)
    if not x.dtype.is_floating_point or x.ndim < least:
        raise ArgumentError(f"{name}: expected floats in {least} or more dims, got {x._meta}")


def _masked_softmax(x: Tensor, mask: Tensor, fill_value: float, scale: float) -> Tensor:
    """The result is in the compute type, which can hold a fill value too large for float16."""
    scores = where(mask, widened(x) * scale, fill_value)
    if fill_value != -math.inf:
        return scores.softmax(-1)
    sees_any = mask.sum(-1, keepdim=True) > 0  # as in attention, a hidden row gives zeros
    return where(sees_any, scores, 0).softmax(-1) * sees_any


def fused_scale_mask_softmax(
    x: Tensor, mask: Tensor, *, fill_value: float = 0.0, scale: float = 1.0
) -> Tensor:
    """softmax(where(mask, x * scale, fill_value)) along the last dim."""
    name = "fused_scale_mask_softmax"
    _check_scores(name, x, 1)
    require_tensor(name, mask, "the mask")
    require(mask.dtype is dtypes.bool_, f"{name}: the mask must be bool, got {mask.dtype}")
    fits = broadcasts_to(mask.shape, x.shape) and mask.shape[-1:] == x.shape[-1:]
    require(fits, f"{name}: the mask must broadcast to {x._meta} in whole rows, got {mask._meta}")
    return _masked_softmax(x, mask, fill_value, scale).to(x.dtype)


def fused_scale_tril_softmax_mask_scale(
    a: Tensor,
    *,
    p: float = 0.5,
    diagonal: int,
    tril_scale_value: float,
    tril_fill_value: float = 0.0,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """A causal softmax and its dropout: returns (dropout(s, p), s).

    s is `fused_scale_mask_softmax` of `a`, with a mask that keeps column <= row + diagonal.
    """
    name = "fused_scale_tril_softmax_mask_scale"
    _check_scores(name, a, 2)
    dropout = None if p == 0 else dropout_operands(name, p, generator)
    row, column = (arange(size, device=a.device) for size in a.shape[-2:])
    lower = column - row.unsqueeze(1) <= operator.index(diagonal)
    weights = _masked_softmax(a, lower, tril_fill_value, tril_scale_value)
    kept = Dropout()(weights, *dropout) if dropout else weights
    return kept.to(a.dtype, copy=kept is weights), weights.to(a.dtype)
