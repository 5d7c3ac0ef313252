"""Works out and caches everything that depends only on an op and on its operands' metas.

That is the casts, the outputs' metas, the tensors that autograd must save, and the plan (the list
of kernels to launch). Dispatch calls `prepare` for every op, so an op that has already run on the
same metas costs one cache lookup.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.modes import Autocast
from miniflow.runtime.backend import backend_of
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Gpu, Plan

if TYPE_CHECKING:
    from miniflow.core.op import OpExpr, ViewOp

CACHE_SIZE = 8192
Metas = tuple[Meta | None, ...]


class Call:
    """An op applied to operands with given metas, after any casts. It holds no tensors."""

    # A cached property needs a `__dict__`, which slows access to every attribute that has no slot.
    __slots__ = (
        "__dict__", "__weakref__", "device", "differentiable", "expr", "has_plan", "operands",
        "outputs", "returns_tuple", "saving", "view_offsets", "writes",
    )  # fmt: skip

    def __init__(self, expr: OpExpr, operands: Metas) -> None:
        self.expr, self.operands, self.writes = expr, operands, expr.writes
        self.view_offsets: list[int] | None = None  # in bytes, if the outputs are views
        if expr.is_view:
            (x,) = operands
            require(x and not x.is_number, f"expected a tensor, got {x}")
            assert x is not None
            x = cast("ViewOp", expr).retyped(x)
            windows = cast("ViewOp", expr).windows(x)
            self.returns_tuple = isinstance(windows, list)
            listed = windows if isinstance(windows, list) else [windows]
            self.outputs: Metas = tuple(x.view(*window) for window in listed)
            self.view_offsets = [window[2] * x.dtype.itemsize for window in listed]
        else:
            inferred = expr.infer(*operands)
            self.returns_tuple = isinstance(inferred, tuple)
            self.outputs = inferred if isinstance(inferred, tuple) else (inferred,)
        for index in expr.writes:
            target = operands[index]
            require(not (target and target.has_repeats), "cannot write to an expanded tensor")
        tensors = [meta for meta in operands + self.outputs if meta and not meta.is_number]
        self.device = next((m.device for m in tensors if m.device is not devices.CPU), devices.CPU)
        is_planned = self.device.type in expr.planned_on or self.device is devices.META
        self.has_plan = self.view_offsets is None and is_planned
        self.differentiable = [
            index
            for index, meta in enumerate(self.outputs[: expr.differentiable_outputs])
            if meta and meta.dtype._is_differentiable
        ]
        self.saving: dict[int, tuple[tuple[bool, ...], tuple[int, ...]]] = {}

    def decide_saving(self, bits: int) -> tuple[tuple[bool, ...], tuple[int, ...]]:
        """Decide what autograd must save. Bit i of `bits` is set if operand i needs a gradient.

        Returns those bits as booleans, and the positions to save. Positions count the operands
        first and then the outputs.
        """
        needs = tuple(bool(bits >> i & 1) for i in range(len(self.operands)))
        inputs, outputs = self.expr.saves(needs, *self.operands)
        self.saving[bits] = needs, (*inputs, *(len(self.operands) + i for i in outputs))
        return self.saving[bits]

    @functools.cached_property
    def plan(self) -> Plan:
        gpu = backend_of(self.device).gpu
        return make_plan(self.expr, self.operands, self.outputs, self.device, gpu)

    @functools.cached_property
    def launcher(self) -> tuple[Callable[[int], Any], int, Callable[..., None]]:
        """The device's allocator, the bytes of workspace, and the function that launches."""
        backend, plan = backend_of(self.device), self.plan
        # The outputs' device differs from the call's only in a transfer, which needs no workspace.
        # So one allocator serves both the outputs and the workspace.
        home = next((meta.device for meta in self.outputs if meta), self.device)
        return backend_of(home).allocate, plan.workspace_bytes, backend.launcher(plan.steps)


# An operand's position, with the dtype and device that it must first be converted to.
Conversion = tuple[int, dtypes.dtype, devices.device]


@functools.lru_cache(CACHE_SIZE)
def prepare(expr: OpExpr, autocast: Autocast, *metas: Meta | None) -> tuple[Call, list[Conversion]]:
    """Decide the operands' casts and infer the outputs. An error gets the op's name in front."""
    _check_real(expr, metas)
    try:
        tensors = {i: meta for i, meta in enumerate(metas) if meta and not meta.is_number}
        device = _common_device(list(tensors.values()))
        wanted = expr.operand_dtypes(dict(autocast).get(device.type), *metas)
        converted, conversions = list(metas), []
        for index, meta in tensors.items():
            dtype = wanted[index] or meta.dtype
            if dtype is not meta.dtype or device is not meta.device:
                require(index not in expr.writes, f"cannot write to {meta} on {meta.device} here")
                layout = meta.new() if meta.has_repeats else meta.dense()  # as `to()` would
                converted[index] = Meta(meta.shape, dtype, device, layout.strides)
                conversions.append((index, dtype, device))
        call = Call(expr, tuple(converted))
    except (ArgumentError, IndexError, TypeError) as error:
        error.args = (f"{expr.name}: {error}",)
        raise
    _check_real(expr, call.outputs)
    return call, conversions


class ComplexCall(Exception):
    """An op met complex numbers. No kernel takes them, so dispatch applies a rule on the parts."""


def _check_real(expr: OpExpr, metas: Metas) -> None:
    if not expr.takes_complex and any(meta and meta.dtype.is_complex for meta in metas):
        raise ComplexCall


def _common_device(metas: Sequence[Meta]) -> devices.device:
    """As in PyTorch, a 0-d CPU tensor may join tensors on a GPU."""
    places = {meta.device for meta in metas if meta.ndim or meta.device is not devices.CPU}
    listed = " and ".join(sorted(map(str, places)))
    require(len(places) <= 1, f"tensors must be on one device, got {listed}")
    return places.pop() if places else devices.CPU


@functools.lru_cache(CACHE_SIZE)
def make_plan(
    expr: OpExpr,
    operands: Metas,
    outputs: Metas,
    device: devices.device,
    gpu: Gpu | None,
    live: tuple[int, ...] = (),
) -> Plan:
    """Ask an op for its plan. An op whose results are empty or on the meta device gets no steps.

    The numbers at the positions in `live` are read from memory instead of being passed by value, so
    that a replay can change them.
    """
    plan = Plan(device, gpu, len(operands), len(outputs))
    results = [*outputs, *(operands[index] for index in expr.writes)]
    has_work = expr.is_collective or any(meta and meta.numel for meta in results)
    if has_work and not any(meta and meta.device is devices.META for meta in operands + outputs):
        expr.plan(plan, *buffers_for(operands + outputs, live))
    return plan


def buffers_for(metas: Metas, live: tuple[int, ...] = ()) -> list[Buffer | None]:
    """A buffer for each meta: a tensor whose address is given only when the plan is launched."""
    return [
        Buffer(slot, 0, meta, by_value=meta.is_number and slot not in live) if meta else None
        for slot, meta in enumerate(metas)
    ]
