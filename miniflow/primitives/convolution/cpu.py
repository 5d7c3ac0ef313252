"""Convolution on the CPU, by the kernels in csrc/cpu/kernels/convolution.cpp."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.primitives.convolution.settings import Settings
from miniflow.primitives.elementwise import fill
from miniflow.primitives.reduce import reduce
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan

_MOST_PARTS, _MOST_PARTIAL_SUMS = 16, 1 << 18


def launch(plan: Plan, settings: Settings, result: str, w: Buffer, x: Buffer, y: Buffer) -> None:
    w = _split(w, 0, settings.groups)
    x, y = _split(x, 1, settings.groups), _split(y, 1, settings.groups)
    if result == "y":
        plan.add(CpuStep("convolution", _params(w, x, y, *settings[:3])))
    elif result == "x":
        _input_gradient(plan, settings, w, x, y)
    else:
        _weight_gradient(plan, settings, w, x, y)


def _split(x: Buffer, axis: int, groups: int) -> Buffer:
    shape, strides, size = list(x.shape), list(x.strides), x.shape[axis] // groups
    shape[axis : axis + 1] = groups, size
    strides.insert(axis, size * strides[axis])
    return x.view(shape, strides)


def _params(
    w: Buffer,
    x: Buffer,
    y: Buffer,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    parts: int = 1,
) -> Params:
    tensors = {"w": _fields(w), "x": _fields(x), "y": _fields(y)}
    geometry = {"stride": stride, "padding": padding, "dilation": dilation}
    return Params("ConvolutionParams", parts=parts, **tensors, **geometry)


def _fields(x: Buffer) -> dict[str, Any]:
    return {"data": x, "dtype": x.dtype._code, "sizes": x.shape, "strides": x.strides}


class _Phase(NamedTuple):
    """Along one axis: elements of x that lie a stride apart, and the filter taps that read them.

    The gradient of those elements is itself a convolution of dy, with a stride of 1. So the input's
    gradient runs the forward kernel once for each combination of phases.
    """

    elements: range
    taps: range
    padding: int  # the padding and dilation of that convolution
    dilation: int


def _phases(length: int, size: int, stride: int, padding: int, dilation: int) -> Iterator[_Phase]:
    step = stride // math.gcd(stride, dilation)
    for tap in range(min(step, size)):
        shift, first = divmod(tap * dilation - padding, stride)
        if first < length:
            taps = range(tap, size, step)
            yield _Phase(range(first, length, stride), taps, shift, -step * dilation // stride)


def _pick(x: Buffer, rows: range, columns: range) -> Buffer:
    *outer, down, across = x.strides
    shape, strides = (len(rows), len(columns)), (down * rows.step, across * columns.step)
    offset = rows.start * down + columns.start * across
    return x.view((*x.shape[:-2], *shape), (*outer, *strides), offset)


def _input_gradient(plan: Plan, settings: Settings, w: Buffer, dx: Buffer, dy: Buffer) -> None:
    axes = [list(_phases(*axis)) for axis in zip(dx.shape[3:], w.shape[3:], *settings[:3])]
    if any(sum(len(p.elements) for p in axis) < n for axis, n in zip(axes, dx.shape[3:])):
        fill(plan, dx, 0)  # the filter steps over some elements, whose gradient is zero
    transposed = w.permute((0, 2, 1, 3, 4))
    for phases in itertools.product(*axes):
        elements, taps, padding, dilation = zip(*phases)
        part = _params(
            _pick(transposed, *taps), dy, _pick(dx, *elements), (1, 1), padding, dilation
        )
        plan.add(CpuStep("convolution", part))


def _weight_gradient(plan: Plan, settings: Settings, dw: Buffer, x: Buffer, dy: Buffer) -> None:
    # A small dw has too few patches to keep the threads busy, so its sum over the output pixels is
    # also cut into parts. The shape alone decides how, so that the thread count cannot change the
    # result.
    blocks = dy.shape[0] * math.prod(dy.shape[3:]) // constant("kConvolutionBlock")
    most = max(min(_MOST_PARTS, _MOST_PARTIAL_SUMS // dw.meta.numel, blocks), 1)
    parts = 1 << most.bit_length() - 1
    if parts == 1:
        plan.add(CpuStep("convolution_weight_gradient", _params(dw, x, dy, *settings[:3])))
        return
    partial = plan.scratch((parts, *dw.shape), dtypes.compute_type(dw.dtype))
    first = partial.view(dw.shape, partial.strides[1:])
    plan.add(CpuStep("convolution_weight_gradient", _params(first, x, dy, *settings[:3], parts)))
    reduce(plan, "sum", dw, partial, [0])
