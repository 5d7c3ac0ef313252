"""The kernels that are generated for a program, with their formulas and their CUDA source."""

from __future__ import annotations

from dataclasses import dataclass, field

from miniflow.core.live import Live
from miniflow.lazy.ir import Program, Ref, meta_of
from miniflow.lazy.printing import loop_of
from miniflow.lazy.replay.executor import Schedule, plan_of
from miniflow.primitives.formula.expr import loads
from miniflow.primitives.formula.printing import spelled
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.plan import Gpu
from miniflow.tools.report.history import Op
from miniflow.tools.report.wording import has_formulas

_ANY_GPU = Gpu(80, 108, 163 << 10)  # generated kernels differ little from one GPU to another


@dataclass
class Generated:
    kernel: Kernel
    formula: str  # empty for a helper step of an op that has no formulas
    ops: list[Op] = field(default_factory=list)


def formula_of(op: Op) -> str:
    """The op's formulas as text, below a comment for each operand. Empty if it has none."""
    if not (loop := loop_of(op.expr, list(map(meta_of, op.operands)))):
        return ""
    given = (op.operands[x.payload] for x in loads(loop.given))
    shown = (meta_of(x) if isinstance(x, Ref | Live) else x for x in given)
    legend = (f"# x{number}: {x}" for number, x in enumerate(shown))
    return "\n".join([*legend, spelled(loop.given)])


def generated_kernels(program: Program, ops: list[Op], schedule: Schedule) -> list[Generated]:
    """The generated kernels. For a CPU program, these are the kernels that a GPU would run."""
    found: dict[Kernel, Generated] = {}
    for op, instruction, plan in zip(ops, program.instructions, schedule.plans):
        if plan and not plan.is_cuda and has_formulas(op.expr):
            plan = plan_of(instruction, schedule.device, _ANY_GPU)
        steps = plan.steps if plan else []
        for kernel in dict.fromkeys(getattr(step, "kernel", None) for step in steps):
            if kernel and "__global__" in kernel.source:  # the others only include a file of csrc/
                if kernel not in found:
                    found[kernel] = Generated(kernel, formula_of(op))
                found[kernel].ops.append(op)
    return list(found.values())
