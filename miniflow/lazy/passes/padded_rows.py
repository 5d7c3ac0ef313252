"""Pads the rows of a 16-bit intermediate result, so that a GPU's products need not copy it.

    before:  logits has shape [n, 50257] and strides [50257, 1]
    after:   logits has shape [n, 50257] and strides [50264, 1]

Tensor cores need each row to start on a 16-byte boundary. Without this pass, a vocabulary of odd
size would make each product copy the logits first.
"""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.lazy.ir import Instruction, Program, Ref
from miniflow.runtime.plan import round_up

DEVICES = ("cuda",)


def run(program: Program) -> None:
    users, roots = program.users(), program.roots()
    for instruction in program.instructions:
        for i, made in enumerate(instruction.outputs):
            if made and made.value not in roots and _is_ragged(made) and _may_pad(instruction, i):
                readers = users[made.value]
                if any(each.expr.wants_aligned_rows for each in (instruction, *readers)):
                    _pad(instruction, i, readers)


def _is_ragged(made: Ref) -> bool:
    meta = made.meta
    is_plain = made.is_whole and meta.is_contiguous and meta.dtype in dtypes.HALF_FLOATS
    is_large = meta.ndim > 1 and meta.numel > meta.shape[-1] > 64  # so that padding adds little
    return is_plain and is_large and meta.device.type in DEVICES and meta.shape[-1] % 8 != 0


def _may_pad(instruction: Instruction, output: int) -> bool:
    return instruction.expr.any_output_strides or (instruction.expr.any_row_pitch and not output)


def _pad(producer: Instruction, output: int, readers: list[Instruction]) -> None:
    """Pad the output's rows, unless a reader writes to it or has a view that runs across rows."""
    made = producer.outputs[output]
    width = made.meta.shape[-1]
    places = [
        (instruction, i, _padded(x, width))
        for instruction in readers
        for i, x in enumerate(instruction.operands)
        if isinstance(x, Ref) and x.value is made.value
    ]
    if all(new and i not in instruction.written for instruction, i, new in places):
        producer.outputs[output] = _padded(made, width)
        made.value.nbytes = producer.outputs[output].meta.nbytes
        for instruction, i, new in places:
            instruction.operands[i] = new


def _padded(ref: Ref, width: int) -> Ref | None:
    """The window on the same elements after padding, or None if strides cannot describe it."""
    meta, pitch = ref.meta, round_up(width, ALIGNMENT // ref.meta.dtype.itemsize)
    first_row, first_column = divmod(ref.offset // meta.dtype.itemsize, width)
    steps = [divmod(stride, width) for stride in meta.strides]
    last_column = first_column + sum((n - 1) * step for n, (_, step) in zip(meta.shape, steps))
    if last_column >= width or meta.dtype is not ref.value.dtype or not meta.numel:
        return None
    offset = (first_row * pitch + first_column) * meta.dtype.itemsize
    strides = [rows * pitch + columns for rows, columns in steps]
    aligned = offset % ALIGNMENT == 0
    return Ref(ref.value, Meta(meta.shape, meta.dtype, meta.device, strides, aligned), offset)
