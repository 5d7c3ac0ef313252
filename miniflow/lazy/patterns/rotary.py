"""Replaces a hand-written rotary position embedding by the fused rotary op.

    before:  x * cos + cat([-x[..., n:], x[..., :n]], -1) * sin
    after:   fused_apply_rotary_emb(x, cos=cos, sin=sin)

Rotary rotates pairs of a head's channels, the *leading* and the *trailing* channel of each pair. In
"plane" mode these are the two halves of the head, and `cat` joins them. In "interval" mode they are
the even and the odd channels, and `stack` joins them. The *tables* hold the cosines and sines by
position, with a column for each channel (full width) or for each pair (half width).
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from miniflow.base import dtypes
from miniflow.base.strides import broadcast_strides, memory_order
from miniflow.core.node import edge_meta
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction, Ref
from miniflow.lazy.patterns.rewriter import Rewriter, Use, either_order
from miniflow.ops.arithmetic import ADD, MUL, NEG, SUB
from miniflow.ops.concatenation import Cat, cat, stack
from miniflow.ops.fused.rotary import Rotary, fused_apply_rotary_emb

_LAYOUT_BY_POSITION_AXIS = ("MBHK", "BMHK", "BHMK")
_FEW_TOKENS = 8
DEVICES = ("cuda",)


class _Pair(NamedTuple):
    """The tensor x that the leading and the trailing channels come from, and how they pair up."""

    x: Use
    mode: str


class _Product(NamedTuple):
    sign: int
    channels: Use
    table: Use

    def same_as(self, other: _Product) -> bool:
        factors_agree = self.channels.same_as(other.channels) and self.table.same_as(other.table)
        return self.sign == other.sign and factors_agree


def full_width(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches x * cos + join(-trailing, leading) * sin."""
    if not instruction.is_a(ADD):
        return False
    for straight, crossed in either_order(rewriter.operands(instruction)):
        for swapped, sin in either_order(crossed.made_by(MUL)):
            join = swapped.producer(Cat, reshaped=True)
            parts = _joined(rewriter, join) if join else []
            if not parts or not (negated := parts[0].made_by(NEG, reshaped=True)):
                continue
            pair = _pair(parts[1], negated[0], join)
            for x, cos in either_order(straight.made_by(MUL)):
                fits = pair and x.same_as(pair.x) and swapped.meta.shape == x.meta.shape
                if pair and fits and _replace(rewriter, instruction, pair, cos, sin):
                    return True
    return False


def half_width(rewriter: Rewriter, instruction: Instruction) -> bool:
    """Matches join(leading * cos - trailing * sin, trailing * cos + leading * sin).

    The same with -sin in place of sin matches too.
    """
    parts = _joined(rewriter, instruction) if instruction.is_a(Cat) else []
    if not parts:
        return False
    seconds = _sums_of_products(parts[1])
    for (plus, leading, cos), (sign, trailing, sin) in _sums_of_products(parts[0]):
        wanted = (_Product(1, trailing, cos), _Product(-sign, leading, sin))
        if plus == 1 and any(all(map(_Product.same_as, found, wanted)) for found in seconds):
            pair = _pair(leading, trailing, instruction)
            if pair and _replace(rewriter, instruction, pair, cos, sin, backwards=sign == 1):
                return True
    return False


def few_tokens(rewriter: Rewriter, instruction: Instruction) -> bool:
    """In decoding, look up or compute each token's row of the tables outside the rotary op.

    All layers can then share those rows, and what is left of the op is a formula, which can fuse.
    """
    if not instruction.is_a(Rotary):
        return False
    op, (x, cos, sin, positions, base) = instruction.expr, rewriter.operands(instruction)
    assert isinstance(op, Rotary)
    batch, length, heads, size = x.meta.shape
    is_few = x.meta.device.type in DEVICES and 0 < batch * length <= _FEW_TOKENS
    if not (is_few and positions.ref and positions.meta.shape[1] == 1 and op.rotary_size == size):
        return False
    at, wide = positions.tensor().flatten(), dtypes.compute_type(x.meta.dtype)
    if cos.ref:
        tables = [table.tensor().index_select(0, at) for table in (cos, sin)]
    else:
        tables = [table.to(wide) for table in op.angles(at, size, base.tensor())]
    tokens = x.tensor().reshape(1, batch * length, heads, size)
    y = op.replace(order=(0, 1, 2, 3))(tokens, *tables, None, base.tensor())
    return rewriter.replace(instruction, y)


def _sums_of_products(part: Use) -> list[tuple[_Product, _Product]]:
    """Every way to read `part` as the sum of two products."""
    terms = part.made_by(ADD, SUB, reshaped=True)
    if len(terms) != 2:
        return []
    firsts = _products(terms[0], 1)
    seconds = _products(terms[1], -1 if part.producer(SUB, reshaped=True) else 1)
    return [*itertools.product(firsts, seconds), *itertools.product(seconds, firsts)]


def _products(term: Use, sign: int) -> list[_Product]:
    factors = []
    for factor in term.made_by(MUL):
        negated = factor.made_by(NEG)
        factors.append(negated[0] if negated else factor)
        sign *= -1 if negated else 1
    return [_Product(sign, a, b) for a, b in either_order(factors)]


def _joined(rewriter: Rewriter, join: Instruction) -> list[Use]:
    """The two parts of a `cat` or `stack` along the last axis, if they have the same shape."""
    parts, whole = rewriter.operands(join), join.outputs[0].meta
    is_last = join.expr.axis == whole.ndim - 1  # type: ignore[attr-defined]
    alike = len(parts) == 2 and parts[0].meta.shape == parts[1].meta.shape
    return parts if is_last and alike and whole.numel else []


def _pair(leading: Use, trailing: Use, join: Instruction | None) -> _Pair | None:
    """Find the tensor of which these are the two halves, or the even and the odd channels."""
    if not (join and leading.ref and trailing.ref) or leading.ref.value is not trailing.ref.value:
        return None
    half, is_stack = trailing.meta, join.outputs[0].meta.ndim > trailing.meta.ndim
    if not half.ndim or not leading.meta.view(half.shape, half.strides).same_layout(half):
        return None
    expected = half.view((*half.shape, 1), (*half.strides, 1)) if is_stack else half
    if not (leading.meta.same_layout(half) or leading.meta.same_layout(expected)):
        return None
    step = half.strides[-1] // 2 if is_stack else half.strides[-1]
    distance = step if is_stack else step * half.shape[-1]
    apart = trailing.ref.offset - leading.ref.offset == distance * half.dtype.itemsize
    if not (apart and step) or (is_stack and half.strides[-1] % 2):
        return None
    meta = leading.meta.view((*half.shape[:-1], 2 * half.shape[-1]), (*half.strides[:-1], step))
    # The gradients of both parts must lead to that same tensor on the tape.
    theirs = {(id(edge[0]), edge[1]) for edge in trailing.lineage()}
    common = [edge for edge in leading.lineage() if (id(edge[0]), edge[1]) in theirs]
    edge = next((edge for edge in common if edge_meta(edge).same_layout(meta)), None)
    if edge is None and (leading.edge or trailing.edge):
        return None
    x = leading.with_window(Ref(leading.ref.value, meta, leading.ref.offset), edge)
    return _Pair(x, "interval" if is_stack else "plane")


def _replace(
    rewriter: Rewriter,
    instruction: Instruction,
    pair: _Pair,
    cos: Use,
    sin: Use,
    backwards: bool = False,
) -> bool:
    x, result = pair.x.meta, instruction.outputs[0].meta
    is_table = cos.ref and sin.ref and not cos.edge and not sin.edge and cos.meta.ndim <= x.ndim
    if not is_table or cos.meta.shape != sin.meta.shape or not 2 <= x.ndim <= 4:
        return False
    width = x.shape[-1] // (2 if instruction.is_a(Cat) else 1)
    shape = (*x.shape[:-1], width)
    steps = [broadcast_strides(t.meta.shape, t.meta.strides, shape) for t in (cos, sin)]
    varying = {i for each in steps for i in range(x.ndim - 1) if each[i] and shape[i] > 1}
    floats = x.dtype.is_floating_point and result.dtype.is_floating_point
    if len(varying) > 1 or cos.meta.shape[-1:] != (width,) or result.numel != x.numel or not floats:
        return False

    # Give the op its axes in the order that the old result had them in memory.
    order = memory_order(result.shape, result.strides) if result.shape == x.shape else range(x.ndim)
    order = [*(axis for axis in order if axis != x.ndim - 1), x.ndim - 1]
    seen = pair.x.tensor().to(result.dtype).permute(order)
    position = varying.pop() if varying else order[-2]

    def table(use: Use, strides: tuple[int, ...]) -> Tensor:
        meta = use.meta.view((shape[position], width), (strides[position], strides[-1]))
        rows = use.with_window(use.ref._replace(meta=meta), None).tensor().to(result.dtype)
        if width == x.shape[-1]:
            return rows
        return cat([rows, rows], 1) if pair.mode == "plane" else stack([rows, rows], 2).flatten(1)

    y = fused_apply_rotary_emb(
        seen.view(*[1] * (4 - x.ndim), *seen.shape),
        cos=table(cos, steps[0]),
        sin=-table(sin, steps[1]) if backwards else table(sin, steps[1]),
        x_layout=_LAYOUT_BY_POSITION_AXIS[order.index(position) + 4 - x.ndim],
        mode=pair.mode,
    )
    y = y.view(seen.shape).permute([order.index(axis) for axis in range(x.ndim)])
    return rewriter.replace(instruction, y)
