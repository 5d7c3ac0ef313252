"""Copies that change a tensor's dtype, device or layout."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.base.strides import CHANNELS_LAST, dense_strides
from miniflow.core.methods import attach, method
from miniflow.core.modes import thread
from miniflow.core.node import Context
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.pointwise import Pointwise
from miniflow.primitives.formula.expr import Expr, load
from miniflow.runtime.backend import backend_of, resolve
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.transfer import TransferStep, is_pinned
from miniflow.runtime.plan import Plan

__all__ = ["channels_last", "clone", "contiguous_format", "memory_format", "preserve_format"]


class memory_format(enum.Enum):
    """The order of a new tensor's axes in memory.

    `preserve_format` keeps the source's order, `contiguous_format` is row-major, and
    `channels_last` puts the channels of a batch of images innermost.
    """

    preserve_format = enum.auto()
    contiguous_format = enum.auto()
    channels_last = enum.auto()


preserve_format, contiguous_format, channels_last = memory_format


class Copy(Pointwise):
    """Copies its one operand, converting it to `dtype`. `clone`, `contiguous` and casts use it.

    The copy keeps the operand's order of axes in memory, unless `row_major` is set.
    """

    dtype: dtypes.dtype
    row_major: bool = False

    def formulas(self, x: Meta) -> tuple[Expr, ...]:
        return (load(0, x.dtype).cast(self.dtype),)

    def layout(self, formulas: tuple[Expr, ...], *metas: Meta) -> Meta:
        return metas[0].new() if self.row_major else super().layout(formulas, *metas)


class Transfer(OpExpr):
    """Copies its one operand, byte for byte, from the host to a GPU or back to the host."""

    device: devices.device
    non_blocking: bool = False

    def infer(self, x: Meta) -> Meta:
        if x.device is devices.META:
            raise NotImplementedError(
                f"a tensor on the meta device has no values to read or to move to {self.device}. "
                "Give a module memory with to_empty(), or with load_state_dict(assign=True)."
            )
        require(x.is_dense, f"expected a tensor without gaps, got {x}")
        return Meta(x.shape, x.dtype, self.device, x.dense().strides)

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        plan.add(TransferStep(y, x, self.non_blocking))

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return dy  # autograd moves every gradient to its operand's device


@method
def clone(input: Tensor, *, memory_format: memory_format = preserve_format) -> Tensor:
    """A copy, through which gradients flow."""
    return _copied(input, input.dtype, memory_format)


@method
def contiguous(input: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """The tensor itself if it is contiguous in `memory_format`, and otherwise a copy that is."""
    if memory_format is contiguous_format:
        return input if input._meta.is_contiguous else Copy(input.dtype, True)(input)
    is_kept = is_contiguous(input, memory_format)
    return input if is_kept else _copied(input, input.dtype, memory_format)


@method
def is_contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> bool:
    """Whether the elements lie with no gaps: in row-major order, or in the given format."""
    if memory_format is contiguous_format:
        return self._meta.is_contiguous
    require(memory_format is not preserve_format, "expected contiguous_format or channels_last")
    if memory_format is channels_last and self.ndim != len(CHANNELS_LAST):
        return False
    return self._meta.same_layout(laid_out(self._meta, memory_format))


def laid_out(x: Meta, format: memory_format) -> Meta:
    """The meta of a new tensor that has the shape and dtype of x, in a memory format."""
    if not isinstance(format, memory_format):
        raise TypeError(
            f"memory_format must be one of {[*memory_format.__members__]}, got {format}"
        )
    if format is not channels_last:
        return x.dense() if format is preserve_format else x.new()
    require(x.ndim == len(CHANNELS_LAST), f"channels_last needs 4 dims, got {tuple(x.shape)}")
    return Meta(x.shape, x.dtype, x.device, dense_strides(x.shape, CHANNELS_LAST))


def _copied(x: Tensor, dtype: dtypes.dtype, format: memory_format) -> Tensor:
    if format is preserve_format or format is contiguous_format:
        return Copy(dtype, format is contiguous_format)(x)
    laid_out(x._meta, format)  # raises for an unknown format, or if x does not have 4 dims
    return Copy(dtype, True)(x.permute(CHANNELS_LAST)).permute(0, 3, 1, 2)


def parse_to_arguments(
    args: tuple[Any, ...], device: devices.DeviceLike | None, dtype: dtypes.dtype | None
) -> tuple[devices.device | None, dtypes.dtype | None]:
    """The device and dtype that the arguments of a `to` call name."""
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg.device, arg.dtype
        elif isinstance(arg, dtypes.dtype | type):
            dtype = dtypes.checked_dtype("to", arg, dtypes.float32)
        elif arg is not None:
            device = arg
    checked = None if dtype is None else dtypes.checked_dtype("to", dtype, dtypes.float32)
    return None if device is None else resolve(device), checked


@method
def to(
    input: Tensor,
    *args: Any,
    device: devices.DeviceLike | None = None,
    dtype: dtypes.dtype | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format = preserve_format,
) -> Tensor:
    """The tensor on another device or in another dtype. Pass either, both, or a tensor to match.

    If nothing has to change, the tensor itself is returned. With `non_blocking`, an upload of
    pinned memory returns at once, and the tensor must not be changed until the GPU has read it.

    >>> flow.tensor([1.5, 2.5]).to("cpu", flow.int64)
    tensor([1, 2])
    """
    is_cast = len(args) == 1 and type(args[0]) is dtypes.dtype and not (device or dtype or copy)
    if is_cast and memory_format is preserve_format:  # a short cut for the commonest call
        return input if input._meta.dtype is args[0] else Copy(args[0], False)(input)
    flags = [arg for arg in args if isinstance(arg, bool)]  # non_blocking and copy, by position
    target, dtype = parse_to_arguments(args[: len(args) - len(flags)], device, dtype)
    non_blocking, copy = non_blocking or flags[:1] == [True], copy or flags[1:] == [True]
    reorders = memory_format is not preserve_format and not is_contiguous(input, memory_format)
    if target is not None and target is not input.device:
        if target.type == input.device.type:  # from one GPU to another
            input = to(input, devices.CPU)
        input, copy = _moved(input, target, non_blocking), False
    if copy or reorders or dtype not in (None, input.dtype):
        return _copied(input, dtype or input.dtype, memory_format)
    return input


def _moved(x: Tensor, target: devices.device, non_blocking: bool) -> Tensor:
    x = x if x._meta.is_dense else clone(x)
    is_upload = non_blocking and target.type == "cuda" and not thread.modes.tracer
    if not (is_upload and is_pinned(x.data_ptr())):
        return Transfer(target)(x)
    from miniflow.runtime.cuda import pinned

    y = Transfer(target, non_blocking=True)(x)
    pinned.hold(backend_of(target), x._storage)
    return y


@method
def cpu(input: Tensor) -> Tensor:
    """The tensor on the CPU: itself if it is already there, and otherwise a copy."""
    return to(input, devices.CPU)


@method
def cuda(
    input: Tensor, device: devices.DeviceLike | None = None, non_blocking: bool = False
) -> Tensor:
    """The tensor on a GPU: itself if it is already there, and otherwise a copy."""
    if input.is_cuda and device is None:
        return input
    return to(input, device or "cuda", non_blocking=non_blocking)


@method
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """The tensor in the dtype, and on the device, of `other`."""
    return to(input, other)


def _caster(dtype: dtypes.dtype) -> Callable[[Tensor], Tensor]:
    expr = Copy(dtype)

    def cast(input: Tensor) -> Tensor:
        return input if input.dtype is dtype else expr(input)

    cast.__doc__ = f"The tensor as {dtype._name}: itself if it has that dtype, otherwise a copy."
    return cast


for _name, _dtype in {
    "bool": dtypes.bool_,
    "byte": dtypes.uint8,
    "char": dtypes.int8,
    "short": dtypes.int16,
    "int": dtypes.int32,
    "long": dtypes.int64,
    "half": dtypes.float16,
    "bfloat16": dtypes.bfloat16,
    "float": dtypes.float32,
    "double": dtypes.float64,
    "cfloat": dtypes.complex64,
    "cdouble": dtypes.complex128,
}.items():
    attach(_name, _caster(_dtype))
