"""Assembles formulas for the interpreter in csrc/cpu/kernels/elementwise.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from miniflow.base import dtypes
from miniflow.base.dtypes import compute_type
from miniflow.primitives.formula.expr import Expr
from miniflow.primitives.formula.params import space_fields
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep, symbol
from miniflow.runtime.params import Params, word_of
from miniflow.runtime.plan import Plan


@dataclass(eq=False)
class _Instruction:
    opcode: str
    type: dtypes.dtype  # the compute type that selects the loop
    args: tuple[_Instruction, ...] = ()
    operand: int = -1
    dtype: dtypes.dtype = dtypes.bool_
    bits: int = 0  # of a constant
    is_setup: bool = False  # the same in every tile


def launch(plan: Plan, formulas: Sequence[Expr], buffers: list[Buffer], first_index: int) -> None:
    bytecode = _assemble(formulas, buffers)
    register = {instruction: number for number, instruction in enumerate(bytecode)}
    tiles = _assign_tiles(bytecode)
    encoded = []
    for instruction in bytecode:
        a, b, c = [*(register[arg] for arg in instruction.args), 0, 0, 0][:3]
        encoded.append(
            {
                "run": symbol(f"{instruction.opcode}_{instruction.type._c_type}"),
                "a": a,
                "b": instruction.bits or b,
                "c": c,
                "tile": tiles[instruction],
                "operand": instruction.operand,
                "dtype": instruction.dtype._code,
            }
        )
    params = Params(
        "InterpreterParams",
        space=space_fields(formulas, buffers, first_index),
        is_dense=[buffer.meta.is_contiguous for buffer in buffers],
        tiles=max(tiles.values()) + 1,
        setup_length=sum(instruction.is_setup for instruction in bytecode),
        length=len(bytecode),
        bytecode=encoded,
    )
    plan.add(CpuStep("elementwise", params.cut_after("bytecode", len(bytecode))))


def _assemble(formulas: Sequence[Expr], buffers: list[Buffer]) -> list[_Instruction]:
    emitted: dict[Expr, _Instruction] = {}

    def emit(expr: Expr) -> _Instruction:
        if expr not in emitted:
            emitted[expr] = translate(expr)
        return emitted[expr]

    def read(source: Expr, type: dtypes.dtype) -> _Instruction:
        buffer = buffers[source.payload]
        opcode, same_everywhere = "number" if buffer.by_value else "load", not any(buffer.strides)
        return _Instruction(opcode, type, (), source.payload, source.dtype, 0, same_everywhere)

    def translate(expr: Expr) -> _Instruction:
        type = compute_type(expr.dtype)
        if expr.opcode == "load":
            return read(expr, type)
        if expr.opcode == "constant":
            return _Instruction("constant", type, (), -1, _wide(type), word_of(expr.payload), True)
        if expr.opcode == "cast" and expr.dtype is type:
            if expr.args[0].opcode == "load":  # loads convert for free
                return read(expr.args[0], type)
            if compute_type(expr.args[0].dtype) is type:
                return emit(expr.args[0])
        args = tuple(map(emit, expr.args))
        is_setup = expr.opcode not in ("index", "uniform") and all(a.is_setup for a in args)
        type = compute_type(expr.args[0].dtype) if expr.opcode == "cast" else type
        return _Instruction(expr.opcode, type, args, -1, expr.dtype, 0, is_setup)

    stores = []
    for operand, formula in enumerate(formulas, len(buffers) - len(formulas)):
        output = buffers[operand]
        source = formula.args[0] if formula.opcode == "cast" else formula  # stores convert too
        result, type = emit(source), compute_type(source.dtype)
        computed_here = result.operand < 0 and not result.is_setup
        if computed_here and output.meta.is_contiguous and output.dtype is type:
            result.operand = operand
        else:
            stores.append(_Instruction("store", type, (result,), operand, output.dtype))
    bytecode = [*dict.fromkeys(emitted.values()), *stores]
    return sorted(bytecode, key=lambda instruction: not instruction.is_setup)


def _wide(type: dtypes.dtype) -> dtypes.dtype:
    return dtypes.float64 if type.is_floating_point else dtypes.int64


def _assign_tiles(bytecode: list[_Instruction]) -> dict[_Instruction, int]:
    """Reuse a tile once its value is dead, to keep the working set inside the L1 cache."""
    last_reader = {arg: instruction for instruction in bytecode for arg in instruction.args}
    tiles: dict[_Instruction, int] = {}
    free: list[int] = []
    count = 0
    for instruction in bytecode:
        dead = (arg for arg in dict.fromkeys(instruction.args) if last_reader[arg] is instruction)
        free += [tiles[arg] for arg in dead if not arg.is_setup]
        if not free:
            free.append(count)
            count += 1
        tiles[instruction] = free.pop()
    return tiles
