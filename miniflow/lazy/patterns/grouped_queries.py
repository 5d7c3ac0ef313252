"""Lets attention read keys and values directly, where the model code first repeats their heads.

    before:  attention(q, k.repeat_interleave(n, heads), v.repeat_interleave(n, heads))
    after:   attention(q, k, v)

In grouped-query attention, several query heads share one key head. The fused op supports that
itself, so the repeated copies are not needed.
"""

from __future__ import annotations

from typing import Any

from miniflow.base.strides import dense_strides
from miniflow.core.node import edge_meta
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction
from miniflow.lazy.patterns.rewriter import Rewriter, Use
from miniflow.ops.convert import Copy
from miniflow.ops.fused.attention import Attention
from miniflow.ops.views import Expand

_ORDERS = ((0, 1, 2, 3), (0, 2, 1, 3))  # each is its own inverse


def repeated_heads(rewriter: Rewriter, instruction: Instruction) -> bool:
    if not instruction.is_a(Attention):
        return False
    q, k, v, *others = rewriter.operands(instruction)
    keys, values = (_before_repeating(x.uncast()) for x in (k, v))
    if keys is None or values is None or keys.shape[2] != values.shape[2]:
        return False
    keys, values = keys.to(k.meta.dtype), values.to(v.meta.dtype)
    out, _ = instruction.expr(q.tensor(), keys, values, *(x.tensor() for x in others))
    return rewriter.replace(instruction, out)


def _before_repeating(use: Use) -> Tensor | None:
    """The tensor whose heads were repeated to make `use`, or None.

    In a trace, repeating is a broadcast along a new axis, a copy of that 5-d tensor, and a view
    that merges the new axis into the heads.
    """
    copy: Any = use.ref.value.producer
    if not (copy and copy.is_a(Copy) and use.ref.is_whole and copy.outputs[0].meta.is_contiguous):
        return None
    sources = use.with_window(copy.outputs[0], use.edge).made_by(Copy)
    if not sources or sources[0].meta.ndim != 5:
        return None
    for order in _ORDERS:
        axis, sizes = order[2] + 1, list(sources[0].meta.shape)
        sizes[axis - 1 : axis + 1] = [sizes[axis - 1] * sizes[axis]]
        shape = tuple(sizes[a] for a in order)
        is_merged = use.meta.same_layout(use.meta.view(shape, dense_strides(shape, order)))
        if is_merged and (once := _before_broadcasting(sources[0], axis)):
            return once.tensor().squeeze(axis).permute(order)
    return None


def _before_broadcasting(use: Use, axis: int) -> Use | None:
    meta = use.meta
    once = meta.view([1 if a == axis else n for a, n in enumerate(meta.shape)], meta.strides)
    edges: list[Any] = list(use.lineage())  # none, if it needs no gradient
    if meta.strides[axis] or len(edges) == 1:
        return None
    if edges and not (
        isinstance(edges[0][0].call.expr, Expand) and edge_meta(edges[1]).shape == once.shape
    ):
        return None
    return use.with_window(use.ref._replace(meta=once), edges[1] if edges else None)
