"""Carries a view of an elementwise op's output over to that op's operands."""

from __future__ import annotations

from miniflow.base.strides import broadcast_strides, memory_order, merge_axes
from miniflow.lazy.ir import Ref


def seen_like(view: Ref, output: Ref, operand: Ref) -> Ref | None:
    """The window on `operand` that lines up with `view`, as `operand` does with `output`.

    `view` and `output` both show the whole of one value. None where no strides can say it.
    """
    shape = output.meta.shape
    order = memory_order(shape, output.meta.strides)
    spread = broadcast_strides(operand.meta.shape, operand.meta.strides, shape)
    sizes, (output_steps, operand_steps) = merge_axes(
        *(tuple(each[axis] for axis in order) for each in (shape, output.meta.strides, spread))
    )
    strides = []
    for size, stride in zip(view.meta.shape, view.meta.strides):
        # Each axis of the view must lie within one run along which the operand moves evenly.
        within = [
            stride // step * operand_step
            for length, step, operand_step in zip(sizes, output_steps, operand_steps)
            if stride % step == 0 and stride and length * step % (size * stride) == 0
        ]
        if size > 1 and not within:
            return None
        strides.append(within[0] if size > 1 else 0)
    return operand._replace(meta=operand.meta.view(view.meta.shape, strides))
