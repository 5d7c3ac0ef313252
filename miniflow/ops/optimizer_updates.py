"""Adam's and SGD's updates of many parameters at once. See csrc/common/optimizer_updates.h."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import NUMBER_METAS
from miniflow.core.op import OpExpr
from miniflow.ops.tensor_lists import check_factor
from miniflow.primitives.tensor_list import Row, Staging, batches, in_compute_type, tensor_list
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan

_SHARED = 7  # operands before the first parameter
_CUDA_CHUNK, _CPU_CHUNK = 4096, 8192  # elements


class OptimizerUpdate(OpExpr):
    """One optimizer step, in place, for `count` parameters on one device. The operands are

        lr, weight_decay, three more settings, factor, skip,
        then for each parameter: parameter, gradient, *states, shadow, step.

    The first five are floats. Each gradient is multiplied by `factor`, a 0-d tensor or None, as it
    is read. Nothing changes if `skip`, a 0-d bool tensor or None, is true, or while an earlier
    kernel's error waits to be raised. A shadow, normally None, is a 16-bit tensor that receives a
    copy of the parameter's new value. A step is a 0-d float32 count, which goes up by one; it is
    None if there are no states.
    """

    count: int
    states: int  # how many state tensors each parameter has
    maximize: bool
    variant: bool
    rule: ClassVar[str]

    @property
    def _width(self) -> int:
        return self.states + 4

    @functools.cached_property
    def writes(self) -> tuple[int, ...]:  # type: ignore[override]
        places = range(self.count * self._width)
        return tuple(_SHARED + place for place in places if place % self._width != 1)

    def shadow_operand(self, parameter_operand: int) -> int | None:
        """The position of a parameter's shadow; None if that operand is not a parameter."""
        row, column = divmod(parameter_operand - _SHARED, self._width)
        return parameter_operand + self._width - 2 if 0 <= row < self.count and not column else None

    def _rows(self, operands: Sequence[Any]) -> list[Row]:
        return [operands[i : i + self._width] for i in range(_SHARED, len(operands), self._width)]

    def infer(self, *operands: Any) -> tuple[()]:
        expected = _SHARED + self.count * self._width
        require(len(operands) == expected, f"expected {expected} operands, got {len(operands)}")
        *settings, factor, skip = operands[:_SHARED]
        are_floats = all(setting is NUMBER_METAS[float] for setting in settings)
        require(are_floats, f"the settings must be floats, got {settings}")
        check_factor(factor)
        is_flag = not skip or (skip.dtype is dtypes.bool_ and not skip.is_number and not skip.ndim)
        require(is_flag, f"skip must be a 0-d bool tensor, got {skip}")
        for x, *alike, shadow, step in self._rows(operands):
            require(x.dtype.is_floating_point, f"parameters must be floating, got {x}")
            for other in alike:
                fits = other and not other.is_number and other.new() is x.new()
                require(fits, f"gradients and state must match their parameter {x}, got {other}")
            fits = not shadow or (shadow.shape == x.shape and shadow.dtype in dtypes.HALF_FLOATS)
            require(fits, f"a shadow must be a 16-bit copy of {x}, got {shadow}")
            fits = step.new() is x.new((), dtypes.float32) if step else not self.states
            require(fits, f"a step count must be a 0-d float32 tensor, got {step}")
        return ()

    def plan(self, plan: Plan, *operands: Any) -> None:
        staging, rows = Staging(plan), []
        for *walked, step in self._rows(operands):
            like = walked[0].meta
            staged = [b and staging.laid_out(b, like, written=i != 1) for i, b in enumerate(walked)]
            rows.append([*staged, step])
        for dtype, batch in batches(rows):
            rules = plan.scratch([len(batch), constant("kRuleWords")], dtypes.float64)
            self._prepare_rules(plan, rules, dtype, operands[:_SHARED], [row[-1] for row in batch])
            self._apply_rules(plan, rules, dtype, [row[:-1] for row in batch])
        staging.write_back()

    def _prepare_rules(
        self, plan: Plan, rules: Buffer, dtype: dtypes.dtype, shared: Row, steps: list[Any]
    ) -> None:
        lr, weight_decay, *settings, factor, skip = shared
        params = Params(
            "RuleParams",
            rules=rules,
            tensors=len(steps),
            dtype=dtype._code,
            lr=lr,
            weight_decay=weight_decay,
            settings=settings,
            variant=self.variant,
            maximize=self.maximize,
            factor=in_compute_type(plan, factor, dtype),
            skip=skip,
            fault=(0,),  # reads the error word, and has nothing of its own to report
            steps=steps,
        )
        if plan.is_cuda:
            types = (f"{self.rule.title()}Rule", dtypes.compute_type(dtype))
            plan.add(
                KernelStep(
                    kernel("optimizer_updates.cu", "prepare_rules", *types), params, len(steps), 1
                )
            )
        else:
            plan.add(CpuStep(f"prepare_{self.rule}", params))

    def _apply_rules(self, plan: Plan, rules: Buffer, dtype: dtypes.dtype, rows: list[Row]) -> None:
        listed = tensor_list(rows, _CUDA_CHUNK if plan.is_cuda else _CPU_CHUNK)
        operands = [
            {
                "grad": grad,
                "states": states,
                "shadow": shadow,
                "shadow_dtype": shadow and shadow.dtype._code,
            }
            for _, grad, *states, shadow in rows
        ]
        params = Params(
            "UpdateParams", rules=rules, states=self.states, list=listed, operands=operands
        )
        if plan.is_cuda:
            types = (f"{self.rule.title()}Rule", self.states, dtype)
            function = kernel("optimizer_updates.cu", "apply_rules", *types)
            plan.add(KernelStep(function, params, listed["chunks"], constant("kListThreads")))
        else:
            plan.add(CpuStep(f"apply_{self.rule}", params))


class AdamUpdate(OptimizerUpdate):
    """One step of Adam, in place, for `count` parameters. With `variant` it is AdamW.

    Operands: (lr, weight_decay, beta1, beta2, eps, factor, skip), then for each parameter
    (parameter, gradient, *states, shadow, step). The states are the two moments, and with AMSGrad a
    third. The base class, OptimizerUpdate, explains factor, skip, shadow and step.
    """

    rule = "adam"


class SgdUpdate(OptimizerUpdate):
    """One step of SGD, in place, for `count` parameters. With `variant` the momentum is Nesterov's.

    Operands: (lr, weight_decay, momentum, dampening, an unused number, factor, skip), then for each
    parameter (parameter, gradient, *states, shadow, step). The base class, OptimizerUpdate,
    explains factor, skip, shadow and step.
    """

    rule = "sgd"
