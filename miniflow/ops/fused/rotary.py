"""Rotary position embedding: turns pairs of a head's channels by angles that grow with position."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.base.strides import Shape, dense_strides, memory_order
from miniflow.core.call import CACHE_SIZE
from miniflow.core.live import as_float
from miniflow.core.node import Context
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import cat, stack
from miniflow.ops.creation import arange, filled
from miniflow.ops.fused import layouts
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.formula.expr import load
from miniflow.primitives.formula.rows import quarter_turn
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.faults import fault
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div

__all__ = ["fused_apply_rotary_emb", "fused_apply_rotary_emb_grad"]

_THREADS = 128
_WIDEST_FUSED = 1024  # the largest head size that a graph fuses with other formulas
_HEADS_PER_THREAD = 2  # a thread reads cos and sin once for this many heads


class Rotary(LoopOp):
    """Rotates pairs among the first `rotary_size` channels of each head, by the token's position.

    Operands: (x, cos, sin, position_ids, base). x is [batch, sequence, head, channel], with any
    strides. If the tables cos and sin are None, the angles are computed from `base`. If
    position_ids is None, the positions are 0, 1, 2 and so on.
    """

    name = "fused_apply_rotary_emb"
    mode: str
    rotary_size: int
    order: Shape  # of the output's axes in memory

    saved_inputs = (1, 2, 3, 4)
    any_output_strides = True
    is_transposed = False

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        x, cos, sin = metas[:3]
        follow = autocast and cos and sin and not (cos.dtype is sin.dtype is dtypes.float32)
        return [None, *[x.dtype if follow else None] * 2, None, None]

    def infer(
        self, x: Meta, cos: Meta | None, sin: Meta | None, positions: Meta | None, base: Meta
    ) -> Meta:
        batch, length, _, head_size = x.shape
        require(x.dtype.is_floating_point, f"expected floats, got {x.dtype}")
        known = self.mode in ("interval", "plane")
        require(known, f'mode must be "interval" or "plane", got {self.mode!r}')
        if positions:
            is_index = positions.dtype in (dtypes.int32, dtypes.int64)
            require(is_index, f"position_ids must be int32 or int64, got {positions.dtype}")
            fits = positions.shape in ((batch, 1, length), (batch, 2, length))
            require(fits, f"position_ids must be [{batch}, 1 or 2, {length}], got {positions}")
        planes, size = positions.shape[1] if positions else 1, self.rotary_size
        require(0 < size <= head_size, f"rotary_size must be in [1, {head_size}], got {size}")
        require(size % (2 * planes) == 0, f"rotary_size must divide by {2 * planes}, got {size}")
        require(bool(cos) == bool(sin), "cos and sin must come together, got only one")
        if cos and sin:
            _check_tables(x, cos, sin, 0 if positions else length, size // planes)
        return Meta(x.shape, x.dtype, x.device, dense_strides(x.shape, self.order))

    def plan(self, plan: Plan, *buffers: Any) -> None:
        x, cos, sin, positions, base, y = buffers
        planes, rows = positions.shape[1] if positions else 1, cos.shape[0] if cos else 0
        params = Params(
            "RotaryParams",
            x=_strided(x),
            y=_strided(y),
            cos=_strided(cos),
            sin=_strided(sin),
            positions=_strided(positions),
            base=base,
            sizes=x.shape,
            planes=planes,
            width=self.rotary_size // planes,
            has_tables=bool(cos),
            table_rows=rows,
            is_interval=self.mode == "interval",
            is_transposed=self.is_transposed,
            fault=fault(f"{self.name}: position {{value}} is outside the tables' {rows} rows"),
        )
        if not plan.is_cuda:
            plan.add(CpuStep("rotary", params))
            return
        batch, length, heads, head_size = x.shape
        unturned = head_size - self.rotary_size
        pack = _pack_size([x, y, cos, sin], self.rotary_size // planes // 2, unturned)
        per_head = (self.rotary_size // 2 + unturned) // pack
        threads = batch * length * ceil_div(heads, _HEADS_PER_THREAD) * per_head
        table, index = cos.dtype if cos else "void", "u32" if threads < 2**31 else "u64"
        options = (x.dtype, table, index, pack, _HEADS_PER_THREAD, self.mode == "interval")
        function = kernel("rotary.cu", "rotary", *options)
        plan.add(KernelStep(function, params, ceil_div(threads, _THREADS), _THREADS))

    def loops(self, x: Meta, cos: Any, sin: Any, positions: Any, base: Meta) -> list[Loop]:
        """The op can fuse if it rotates whole heads, has tables, and has no position_ids."""
        if not cos or positions or not self.rotary_size == x.shape[3] <= _WIDEST_FUSED:
            return []
        v, c, s = (load(i, meta.dtype) for i, meta in enumerate((x, cos, sin)))
        neighbours = self.mode == "interval"
        if self.is_transposed:
            y = v * c - quarter_turn(v * s, neighbours)
        else:
            y = v * c + quarter_turn(v, neighbours) * s
        return [Loop(x.shape, [y.cast(x.dtype)], (3,), dict.fromkeys((1, 2), (1, 3)))]

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        """The map is linear, so its gradient is its transpose, laid out as the operand was."""
        transpose = Rotary if self.is_transposed else RotaryGrad
        expr = _expr(transpose, self.mode, self.rotary_size, _order_in_memory(ctx.metas[0]))
        return expr(dy, *ctx.inputs[1:])

    def decompose(self, x: Tensor, cos: Any, sin: Any, positions: Any, base: float) -> Tensor:
        planes = 1 if positions is None else positions.shape[1]
        width = self.rotary_size // planes
        *parts, unturned = x.split([width] * planes + [x.shape[3] - self.rotary_size], dim=3)
        turned = []
        for plane, part in enumerate(parts):
            at = arange(x.shape[1], device=x.device) if positions is None else positions[:, plane]
            c, s = self.angles(at, width, base) if cos is None else (cos[at], sin[at])
            v, c, s = (t.to(dtypes.compute_type(x.dtype)) for t in (part, c, s))
            c, s = c.unsqueeze(-2), s.unsqueeze(-2)  # the same for every head
            cross = -self._quarter_turn(v * s) if self.is_transposed else self._quarter_turn(v) * s
            turned.append((v * c + cross).to(x.dtype))
        return cat([*turned, unturned], dim=3)

    def angles(self, positions: Tensor, width: int, base: float) -> tuple[Tensor, Tensor]:
        channel = arange(width, device=positions.device)
        frequency = channel // 2 if self.mode == "interval" else channel % (width // 2)
        angle = positions.unsqueeze(-1) * base ** (-2 * frequency.double() / width)
        return angle.cos(), angle.sin()

    def _quarter_turn(self, v: Tensor) -> Tensor:
        """Each pair (a, b) becomes (-b, a)."""
        if self.mode == "interval":
            return stack([-v[..., 1::2], v[..., ::2]], dim=-1).flatten(-2)
        leading, trailing = v.chunk(2, dim=-1)
        return cat([-trailing, leading], dim=-1)


class RotaryGrad(Rotary):
    """The gradient of the rotary embedding, which is its transpose.

    Operands: (dy, cos, sin, position_ids, base). It runs the forward op's kernels, with each
    channel taking its partner's sine.
    """

    name = "fused_apply_rotary_emb_grad"
    is_transposed = True


def _check_tables(x: Meta, cos: Meta, sin: Meta, rows: int, width: int) -> None:
    fits = cos.shape == sin.shape and cos.shape[1:] == (width,) and cos.shape[0] >= rows
    require(fits, f"cos and sin must both be [{rows} or more, {width}], got {cos} and {sin}")
    allowed = cos.dtype is sin.dtype and cos.dtype in (x.dtype, dtypes.compute_type(x.dtype))
    wanted = f"{x.dtype}{' or float32' * (x.dtype in dtypes.HALF_FLOATS)}"
    require(allowed, f"cos and sin must both be {wanted}, got {cos.dtype} and {sin.dtype}")


def _strided(buffer: Buffer | None) -> dict[str, Any] | None:
    return buffer and {"data": buffer, "dtype": buffer.dtype._code, "strides": buffer.strides}


def _pack_size(buffers: list[Any], *lengths: int) -> int:
    """The most channels that a CUDA thread can move at once."""
    pack = math.gcd(ALIGNMENT // buffers[0].dtype.itemsize, *lengths)
    for buffer in filter(None, buffers):
        if not buffer.meta.aligned or buffer.strides[-1] != 1:
            return 1
        outer = zip(buffer.shape[:-1], buffer.strides)
        pack = math.gcd(pack, *(stride for size, stride in outer if size > 1))
    return pack


@functools.lru_cache(CACHE_SIZE)
def _expr(op: type[Rotary], mode: str, rotary_size: int, order: Shape) -> Rotary:
    return op(mode, rotary_size, order)


@functools.lru_cache(CACHE_SIZE)
def _order_in_memory(x: Meta) -> Shape:
    return tuple(memory_order(x.shape, x.strides))


def _role(name: str, tensor_index: int | None) -> int:
    if tensor_index not in (None, 0, 1, 2):
        raise ArgumentError(f"{name}: tensor_index must be 0, 1 or 2, got {tensor_index!r}")
    return int(tensor_index or 0)


def _turn(
    op: type[Rotary],
    x: Tensor,
    tables: tuple[Any, Any],
    position_ids: Tensor | None,
    mode: str,
    base: float,
    rotary_size: int | None,
    order: Shape,
) -> Tensor:
    cos, sin = (t.detach() if isinstance(t, Tensor) and t.requires_grad else t for t in tables)
    if cos is None and not base > 0:
        raise ArgumentError(f"{op.name}: base must be positive, got {base}")
    size = x.shape[3] if rotary_size is None else operator.index(rotary_size)
    return _expr(op, mode, size, order)(x, cos, sin, position_ids, as_float(base))


def fused_apply_rotary_emb(
    x: Tensor,
    *,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    x_layout: str = "BHMK",
    output_layout: str | None = None,
    mode: str = "plane",
    tensor_index: int | None = None,
    k_size: int | None = None,
    base: float = 1e4,
    rotary_size: int | None = None,
) -> Tensor:
    """Rotary position embedding: each channel pair (a, b) becomes (a cos - b sin, b cos + a sin).

    Mode "plane" pairs the two halves of a head and "interval" pairs neighbours. The angles come
    from the tables `cos` and `sin`, or else from `base`. Only `x` gets a gradient.

    >>> x = flow.tensor([1.0, 0.0]).repeat(1, 1, 3, 1)  # one head of two channels, at 3 positions
    >>> flow._C.fused_apply_rotary_emb(x)[0, 0]  # position n is rotated by n radians
    tensor([[ 1.0000,  0.0000],
            [ 0.5403,  0.8415],
            [-0.4161,  0.9093]])
    """
    name = Rotary.name
    source = layouts.choose(name, "x_layout", x_layout, layouts.BATCHED)
    target = layouts.choose(name, "output_layout", output_layout or x_layout, layouts.UNPACKED)
    (heads,) = layouts.unpack(name, x, source, _role(name, tensor_index), head_size=k_size)
    y = _turn(Rotary, heads, (cos, sin), position_ids, mode, base, rotary_size, target.order)
    return layouts.pack(y, target)


def fused_apply_rotary_emb_grad(
    x: Tensor,
    dy: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    x_layout: str = "BHMK",
    output_layout: str | None = None,
    mode: str = "plane",
    tensor_index: int | None = None,
    k_size: int | None = None,
    base: float = 1e4,
    rotary_size: int | None = None,
) -> Tensor:
    """The gradient of `x` in `fused_apply_rotary_emb`, given the result's gradient `dy`.

    The values of `x` are not read. If `x` packs several tensors, the others get zeros.
    """
    name, role = RotaryGrad.name, _role(RotaryGrad.name, tensor_index)
    source = layouts.choose(name, "x_layout", x_layout, layouts.BATCHED)
    target = layouts.choose(name, "output_layout", output_layout or x_layout, layouts.UNPACKED)
    like = layouts.unpack(name, x, source, role, head_size=k_size)[0]._meta
    (heads,) = layouts.unpack(name, dy, target, role, head_size=like.shape[3])
    alike = (heads.shape, heads.dtype, heads.device) == (like.shape, like.dtype, like.device)
    require(alike, f"{name}: dy must be like the output for x = {x._meta}, got {dy._meta}")
    dx = _turn(RotaryGrad, heads, (cos, sin), position_ids, mode, base, rotary_size, source.order)
    if source.slots == 1:
        return layouts.pack(dx, source)
    packed = filled(x._meta.new(), 0)
    layouts.unpack(name, packed, source, role, head_size=k_size)[0].copy_(dx)
    return packed
