"""The norm of many tensors, and scaling them all, in a few launches, for gradient clipping."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from miniflow.base import devices, dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.core.live import as_float
from miniflow.core.modes import switched
from miniflow.core.op import OpExpr
from miniflow.core.tensor import Tensor
from miniflow.ops.pointwise import Formula
from miniflow.primitives.formula.expr import apply
from miniflow.primitives.tensor_list import Staging, batches, in_compute_type, tensor_list
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_NORM_CHUNK, _SCALE_CHUNK = 16384, 4096  # elements


def check_factor(factor: Meta | None) -> None:
    if factor is not None:
        is_scalar = not factor.is_number and not factor.ndim and factor.dtype.is_floating_point
        require(is_scalar, f"the factor must be a floating 0-d tensor, got {factor}")


def _check_floats(tensors: Iterable[Meta]) -> None:
    for x in tensors:
        require(not x.is_number and x.dtype.is_floating_point, f"expected float tensors, got {x}")


class TotalNorm(OpExpr):
    """The norm of all the elements of many tensors, as if they were one vector.

    Operands: (factor, *tensors). Each element is first multiplied by `factor`, a 0-d tensor or
    None.
    """

    order: float
    differentiable_outputs = 0

    def infer(self, factor: Meta | None, *tensors: Meta) -> Meta:
        require(self.order > 0, f"norm_type must be positive or inf, got {self.order}")
        check_factor(factor)
        _check_floats(tensors)
        widest = functools.reduce(dtypes.promote_types, (x.dtype for x in tensors), dtypes.float32)
        return tensors[0].new((), widest)

    def plan(self, plan: Plan, factor: Buffer | None, *buffers: Buffer) -> None:
        *tensors, norm = buffers
        staging = Staging(plan)
        rows = [[staging.laid_out(x, x.meta, written=False)] for x in tensors]
        count = sum(ceil_div(x.meta.numel, _NORM_CHUNK) for x in tensors)
        partials, done = plan.scratch([count], dtypes.float64), 0
        kind = {2: "kEuclideanNorm", math.inf: "kMaxNorm"}.get(self.order, "kPowerNorm")
        for dtype, batch in batches(rows):
            listed = tensor_list(batch, _NORM_CHUNK)
            params = Params(
                "ListNormParams",
                factor=in_compute_type(plan, factor, dtype),
                partials=partials.narrow(0, done, listed["chunks"]),
                order=self.order,
                list=listed,
            )
            done += listed["chunks"]
            if plan.is_cuda:
                function = kernel("tensor_list.cu", "list_norm", kind, dtype)
                plan.add(KernelStep(function, params, listed["chunks"], constant("kListThreads")))
            else:
                plan.add(CpuStep("list_norm", params))
        params = Params(
            "NormFinishParams",
            partials=partials,
            count=count,
            order=self.order,
            norm=norm,
            dtype=norm.dtype._code,
        )
        if plan.is_cuda:
            plan.add(KernelStep(kernel("tensor_list.cu", "finish_norm", kind), params, 1, 512))
        else:
            plan.add(CpuStep("finish_norm", params))


class ScaleAll(OpExpr):
    """Multiplies `count` tensors in place by one 0-d tensor. Operands: (factor, *tensors)."""

    count: int

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(range(1, 1 + self.count))

    def infer(self, factor: Meta, *tensors: Meta) -> tuple[()]:
        check_factor(factor)
        _check_floats(tensors)
        return ()

    def plan(self, plan: Plan, factor: Buffer, *tensors: Buffer) -> None:
        staging = Staging(plan)
        for dtype, batch in batches([[staging.laid_out(x, x.meta, written=True)] for x in tensors]):
            listed = tensor_list(batch, _SCALE_CHUNK)
            typed_factor = in_compute_type(plan, factor, dtype)
            params = Params("ListScaleParams", factor=typed_factor, list=listed)
            if plan.is_cuda:
                function = kernel("tensor_list.cu", "list_scale", dtype)
                plan.add(KernelStep(function, params, listed["chunks"], constant("kListThreads")))
            else:
                plan.add(CpuStep("list_scale", params))
        staging.write_back()


def by_device(tensors: Iterable[Tensor]) -> dict[devices.device, list[Tensor]]:
    groups: dict[devices.device, list[Tensor]] = {}
    for x in tensors:
        groups.setdefault(x._meta.device, []).append(x)
    return groups


def total_norm(tensors: Sequence[Tensor], order: float, factor: Tensor | None = None) -> Tensor:
    """The norm of one or more tensors laid end to end and times `factor`, in at least float32."""
    expr = TotalNorm(float(order))
    with switched(grad_enabled=False):
        norms = [
            expr(None if factor is None else factor.to(device), *group)
            for device, group in by_device(tensors).items()
        ]
        return norms[0] if len(norms) == 1 else expr(None, *(x.to(norms[0].device) for x in norms))


def scale_all_(tensors: Sequence[Tensor], factor: Tensor) -> None:
    with switched(grad_enabled=False):
        for device, group in by_device(tensors).items():
            ScaleAll(len(group))(factor.to(device), *group)


_CLIP_FACTOR = Formula(
    "clip_factor", lambda norm, limit, scale: scale * apply("minimum", limit / (norm + 1e-6), 1)
)


def clip_factor(norm: Tensor, max_norm: float, scale: Tensor | None = None) -> Tensor:
    """The factor, at most 1, that brings `norm` down to `max_norm`, multiplied by `scale`."""
    return _CLIP_FACTOR(norm, as_float(max_norm), 1.0 if scale is None else scale.to(norm.device))
