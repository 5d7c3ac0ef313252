"""Keeps images in the channels-last layout between a GPU's convolutions, which prefer it.

    before:  y = conv(relu(conv(x)))              # each conv transposes its input and output
    after:   y = copy(conv(relu(conv(copy(x)))))  # only the two copies transpose

A value is *moved* once it has a channels-last version. The ops between convolutions give their
outputs the layout of their inputs, so the layout spreads. A value that leaves the graph, or that is
read with another shape, is copied back to its old layout, so the caller sees no difference.
"""

from __future__ import annotations

from collections.abc import Iterator

from miniflow.base.meta import Meta
from miniflow.base.strides import CHANNELS_LAST, Shape, dense_strides
from miniflow.core.call import Call
from miniflow.lazy.ir import Boundary, Instruction, Program, Ref, Value, meta_of
from miniflow.ops.convert import Copy

# For each moved value: its old window, and a window on the same elements in the new layout.
Moved = dict[Value, tuple[Ref, Ref]]


def run(program: Program) -> None:
    """Every moved output is also copied back. That copy is dead code unless something reads it."""
    kept: list[Instruction] = []
    moved: Moved = {}
    for instruction in program.instructions:
        if isinstance(instruction.expr, Boundary):
            kept.append(instruction)
            continue
        kept += [*_copies_in(instruction, moved), instruction]
        for i, layout in _new_layouts(instruction, _read_moved(instruction, moved)).items():
            old, new = instruction.outputs[i], Ref.fresh(layout, instruction)
            instruction.outputs[i], moved[old.value] = new, (old, new)
            kept.append(_copy(instruction, new, old))
    program.instructions = kept


def _copies_in(instruction: Instruction, moved: Moved) -> Iterator[Instruction]:
    """Move a convolution's operands once. Otherwise it and its gradients would each transpose."""
    if any(y and instruction.expr.prefers_channels_last(y.meta) for y in instruction.outputs):
        for x in instruction.operands:
            if x.value not in moved and not x.meta.same_layout(layout := _channels_last(x.meta)):
                moved[x.value] = x, Ref.fresh(layout)
                yield _copy(instruction, *moved[x.value])


def _read_moved(instruction: Instruction, moved: Moved) -> set[Shape]:
    """Make the instruction read the moved versions of its operands, and return their shapes."""
    shapes: set[Shape] = set()
    for i, x in enumerate(instruction.operands):
        if isinstance(x, Ref) and x.value in moved and i not in instruction.written:
            old, new = moved[x.value]
            if x.same_as(old):
                instruction.operands[i] = new
                shapes.add(x.meta.shape)
    return shapes


def _new_layouts(instruction: Instruction, moved_shapes: set[Shape]) -> dict[int, Meta]:
    """The new meta of each output whose layout changes, by position."""
    expr, layouts = instruction.expr, {}
    outputs = {i: y.meta for i, y in enumerate(instruction.outputs) if y}
    if expr.any_output_strides:
        for i, y in outputs.items():
            if y.ndim == 4 and (y.shape in moved_shapes or expr.prefers_channels_last(y)):
                layouts[i] = _channels_last(y)
    elif moved_shapes:
        inferred = Call(expr, tuple(map(meta_of, instruction.operands))).outputs
        layouts = {i: meta for i, meta in enumerate(inferred) if meta}
    return {i: meta for i, meta in layouts.items() if not meta.same_layout(outputs[i])}


def _channels_last(meta: Meta) -> Meta:
    return Meta(meta.shape, meta.dtype, meta.device, dense_strides(meta.shape, CHANNELS_LAST))


def _copy(beside: Instruction, source: Ref, target: Ref) -> Instruction:
    copy = Instruction(Copy(target.meta.dtype), [source], [target])
    copy.region, copy.in_backward, target.value.producer = beside.region, beside.in_backward, copy
    return copy
