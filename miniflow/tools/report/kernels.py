"""The kernels that are generated for a program, with their formulas and their CUDA source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from miniflow.core.live import Live
from miniflow.lazy.ir import Program, Ref, meta_of
from miniflow.lazy.replay.executor import Schedule, plan_of
from miniflow.ops.inplace import Update
from miniflow.primitives.formula.expr import loads
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.plan import Gpu
from miniflow.tools.report.history import Op
from miniflow.tools.report.wording import is_elementwise, spelled

_ANY_GPU = Gpu(80, 108, 163 << 10)  # elementwise kernels are the same for all


@dataclass
class Generated:
    kernel: Kernel
    formula: str  # empty for a helper step of an op that is not elementwise
    ops: list[Op] = field(default_factory=list)


def formula_of(op: Op) -> str:
    expr: Any = op.expr
    if not is_elementwise(expr):
        return ""
    source, operands = (
        (expr.source, op.operands[1:]) if isinstance(expr, Update) else (expr, op.operands)
    )
    formulas = source.formulas(*map(meta_of, operands))
    formulas = [y.cast(ref.meta.dtype) for y, ref in zip(formulas, op.made)]
    given = (operands[x.payload] for x in loads(formulas))
    shown = (meta_of(x) if isinstance(x, Ref | Live) else x for x in given)
    legend = (f"# x{number}: {x}" for number, x in enumerate(shown))
    return "\n".join([*legend, spelled(formulas)])


def generated_kernels(program: Program, ops: list[Op], schedule: Schedule) -> list[Generated]:
    """For a program on the CPU, those that its elementwise ops would get on a GPU."""
    found: dict[Kernel, Generated] = {}
    for op, instruction, plan in zip(ops, program.instructions, schedule.plans):
        if plan and not plan.is_cuda and is_elementwise(op.expr):
            plan = plan_of(instruction, schedule.device, _ANY_GPU)
        steps = plan.steps if plan else []
        for kernel in dict.fromkeys(getattr(step, "kernel", None) for step in steps):
            if kernel and "__global__" in kernel.source:  # the others only include a file of csrc/
                if kernel not in found:
                    found[kernel] = Generated(kernel, formula_of(op))
                found[kernel].ops.append(op)
    return list(found.values())
