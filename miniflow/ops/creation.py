"""Functors that make new tensors, such as `zeros`, `arange` and the `*_like` functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.meta import NUMBER_METAS, Meta
from miniflow.base.strides import integers
from miniflow.core.live import as_float
from miniflow.core.methods import method
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.convert import laid_out, memory_format, preserve_format
from miniflow.ops.host import tensor
from miniflow.ops.limits import check_fits
from miniflow.ops.pointwise import Generate
from miniflow.primitives.formula.expr import Expr, apply, index, where
from miniflow.runtime.backend import resolve
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = [
    "arange", "empty", "empty_like", "eye", "full", "full_like", "linspace", "logspace", "ones",
    "ones_like", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keyword arguments that override what a new tensor takes from an existing one."""

    dtype: dtypes.dtype | None
    device: devices.DeviceLike | None
    requires_grad: bool
    pin_memory: bool


class LikeOptions(Options, total=False):
    memory_format: memory_format


class Empty(OpExpr):
    """Allocates a tensor laid out as `meta`, and leaves its values unset. It has no operands."""

    meta: Meta

    def infer(self) -> Meta:
        return self.meta

    def plan(self, plan: Plan, y: Buffer) -> None:
        """Allocating is all there is to do."""


def _itself(value: Expr) -> Expr:
    return value


def _ramp(start: Expr, step: Expr) -> Expr:
    return start + index() * step


def filled(meta: Meta, value: Operand) -> Tensor:
    """A new tensor laid out as `meta`, with every element set to `value`."""
    return Generate("full", _itself, meta)(value)


def new_meta(
    name: str,
    size: Sequence[Any],
    dtype: dtypes.dtype | None,
    device: devices.DeviceLike | None,
    default: dtypes.dtype | None = None,
) -> Meta:
    """The layout that a creation function's arguments ask for."""
    shape = integers(name, size)
    require(min(shape, default=0) >= 0, f"{name}: sizes must not be negative, got {shape}")
    default = default or dtypes.DEFAULT_OF_KIND[dtypes.Kind.FLOAT]
    return Meta(shape, dtypes.checked_dtype(name, dtype, default), resolve(device))


def meta_like(
    name: str,
    x: Tensor,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: memory_format = preserve_format,
) -> tuple[Meta, bool]:
    """The layout that a `*_like` function's arguments ask for, and its `requires_grad`."""
    require_tensor(name, x)
    strides = laid_out(x._meta, memory_format).strides
    place = x.device if device is None else resolve(device)
    return Meta(x.shape, dtypes.checked_dtype(name, dtype, x.dtype), place, strides), requires_grad


def _options_of(x: Tensor, options: Options) -> Options:
    """The options of a `new_*` method: the dtype and device of x, unless others are given."""
    device = options.get("device")
    dtype = options.get("dtype") or x.dtype
    return {**options, "dtype": dtype, "device": x.device if device is None else device}


def _one_value(name: str, value: Operand, meta: Meta) -> Operand:
    if isinstance(value, Tensor):
        require(not value.ndim, f"{name}: expected one value, got {value._meta}")
        return value.detach().to(meta.device)
    check_fits(name, value, meta.dtype)
    return value


def full(
    size: Sequence[int],
    fill_value: Operand,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor filled with one value."""
    fill_value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    kind = getattr(fill_value, "_meta", NUMBER_METAS.get(type(fill_value), NUMBER_METAS[float]))
    meta = new_meta("full", [size], dtype, device, dtypes.DEFAULT_OF_KIND[kind.dtype._kind])
    return filled(meta, _one_value("full", fill_value, meta)).requires_grad_(requires_grad)


def empty(
    *sizes: Any,
    size: Sequence[int] | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor whose values are not set."""
    meta = new_meta("empty", sizes if size is None else (*sizes, size), dtype, device)
    return Empty(meta)().requires_grad_(requires_grad)


def zeros(
    *sizes: Any,
    size: Sequence[int] | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of zeros. The sizes are separate arguments, or one sequence.

    >>> flow.zeros(2, 3)
    tensor([[0., 0., 0.],
            [0., 0., 0.]])
    """
    meta = new_meta("zeros", sizes if size is None else (*sizes, size), dtype, device)
    return filled(meta, 0).requires_grad_(requires_grad)


def ones(
    *sizes: Any,
    size: Sequence[int] | None = None,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of ones. The sizes are separate arguments, or one sequence.

    >>> flow.ones(3, dtype=flow.int64)
    tensor([1, 1, 1])
    """
    meta = new_meta("ones", sizes if size is None else (*sizes, size), dtype, device)
    return filled(meta, 1).requires_grad_(requires_grad)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """The numbers from `start` up to, but not including, `end`. A single argument is the end.

    >>> flow.arange(4)
    tensor([0, 1, 2, 3])
    >>> flow.arange(0, 1, 0.25)
    tensor([0.0000, 0.2500, 0.5000, 0.7500])
    """
    bounds: Any = (0, start, step) if end is None else (start, end, step)
    start, end, step = (x.item() if hasattr(x, "item") else x for x in bounds)
    assert end is not None
    finite = all(map(math.isfinite, (start, end, step)))
    reaches = finite and step != 0 and (end - start) * step >= 0
    require(reaches, f"arange: steps of {step} never lead from {start} to {end}")
    exact = all(isinstance(x, int) for x in (start, end, step))
    count = -((start - end) // step) if exact else math.ceil((end - start) / step)
    meta = new_meta("arange", [count], dtype, device, dtypes.int64 if exact else None)
    return Generate("arange", _ramp, meta)(start, step).requires_grad_(requires_grad)


def _between(start: Expr, end: Expr, last: Expr) -> Expr:
    """An element of `linspace`. The second half counts back from `end`, so both ends are exact."""
    step = (end - start) / apply("maximum", last, 1)
    return where(2 * index() <= last, start + index() * step, end - (last - index()) * step)


def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced numbers, from `start` to `end`."""
    meta = new_meta("linspace", [steps], dtype, device)
    values = Generate("linspace", _between, meta)(as_float(start), as_float(end), meta.numel - 1)
    return values.requires_grad_(requires_grad)


def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    meta = new_meta("logspace", [steps], dtype, device)
    powers = base ** linspace(start, end, steps, dtype=dtypes.float64, device=device)
    return powers.to(meta.dtype).requires_grad_(requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: dtypes.dtype | None = None,
    device: devices.DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """An n x m matrix with ones on its diagonal."""
    matrix = filled(new_meta("eye", [n, n if m is None else m], dtype, device), 0)
    matrix.diagonal().fill_(1)
    return matrix.requires_grad_(requires_grad)


def empty_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """A tensor with the shape, dtype and device of `input`, whose values are not set."""
    meta, requires_grad = meta_like("empty_like", input, **options)
    return Empty(meta)().requires_grad_(requires_grad)


def full_like(input: Tensor, fill_value: Operand, **options: Unpack[LikeOptions]) -> Tensor:
    """A tensor filled with one value, with the shape, dtype and device of `input`."""
    meta, requires_grad = meta_like("full_like", input, **options)
    return filled(meta, _one_value("full_like", fill_value, meta)).requires_grad_(requires_grad)


def zeros_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """Zeros, in the shape, dtype and device of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """Ones, in the shape, dtype and device of `input`."""
    return full_like(input, 1, **options)


@method
def new_empty(
    self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`empty`, by default in this tensor's dtype and on its device."""
    return empty(*sizes, size=size, **_options_of(self, options))


@method
def new_zeros(
    self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`zeros`, by default in this tensor's dtype and on its device."""
    return zeros(*sizes, size=size, **_options_of(self, options))


@method
def new_ones(
    self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """`ones`, by default in this tensor's dtype and on its device."""
    return ones(*sizes, size=size, **_options_of(self, options))


@method
def new_full(
    self: Tensor, size: Sequence[int], fill_value: Operand, **options: Unpack[Options]
) -> Tensor:
    """`full`, by default in this tensor's dtype and on its device."""
    return full(size, fill_value, **_options_of(self, options))


@method
def new_tensor(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`tensor`, by default in this tensor's dtype and on its device."""
    return tensor(data, **_options_of(self, options))
