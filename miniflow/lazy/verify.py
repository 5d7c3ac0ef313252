"""Checks that a program is well formed. With MINIFLOW_VERIFY=1 this runs after every pass."""

from __future__ import annotations

from miniflow.base.meta import ALIGNMENT
from miniflow.core.call import Call
from miniflow.lazy.ir import Boundary, Instruction, Program, Ref, Value, meta_of


def verify(program: Program, stage: str) -> None:
    defined: set[Value] = set()
    for instruction in program.instructions:
        try:
            _check(instruction, defined)
            if stage == "final":
                _check_writes(instruction)
        except Exception as error:
            raise AssertionError(f"after {stage}, at {instruction.expr}: {error}") from error
        defined.update(instruction.defines())
    for value in program.roots():
        assert value in defined or not value.producer, f"after {stage}, a result is never computed"


def _check_writes(instruction: Instruction) -> None:
    """In the final program writes are in place, so an op must not read what it overwrites."""
    for target in instruction.written:
        for position, x in enumerate(instruction.operands):
            if isinstance(x, Ref) and x.value is instruction.operands[target].value:
                is_safe = position in instruction.written or instruction.may_share(position, target)
                assert is_safe, "it reads memory that it is overwriting"


def _check(instruction: Instruction, defined: set[Value]) -> None:
    expr, operands = instruction.expr, instruction.operands
    for value in instruction.reads():
        assert value in defined or (value.home and not value.producer), "an operand is not ready"
    for ref in operands + instruction.outputs:
        if isinstance(ref, Ref) and ref.meta.numel:
            assert ref.offset + ref.meta.nbytes <= ref.value.nbytes, "a window leaves its value"
            assert not (ref.meta.aligned and ref.offset % ALIGNMENT), "a window is not aligned"
    assert set(instruction.written) == {i for i in expr.writes if operands[i]}, "a write is lost"
    if isinstance(expr, Boundary):
        return
    inferred = Call(expr, tuple(map(meta_of, operands))).outputs
    for ref, meta in zip(instruction.outputs, inferred, strict=True):
        if ref or meta:
            assert meta and (ref.meta.shape, ref.meta.dtype) == (meta.shape, meta.dtype), (
                "wrong type"
            )
            is_padded = expr.any_row_pitch and ref is instruction.outputs[0]
            is_free = expr.any_output_strides or (is_padded and ref.meta.dense().same_layout(meta))
            assert is_free or ref.meta.same_layout(meta), "wrong output strides"
