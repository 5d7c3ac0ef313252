"""Compiles formulas to bytecode for the interpreter in csrc/cpu/kernels/interpreter.cpp.

`tiling` cuts the space into tiles that fit the cache. `_Assembler` turns each subexpression into an
instruction, whose register holds that value for a whole tile. `_assign_tiles` then gives each
register its scratch memory, and reuses the memory of registers that are no longer read.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.dtypes import compute_type
from miniflow.primitives.formula.expr import POSITIONAL, Expr
from miniflow.primitives.formula.rows import REDUCTIONS, is_summed
from miniflow.primitives.formula.space import Space
from miniflow.runtime.cpu import CpuStep, symbol
from miniflow.runtime.params import Params, word_of
from miniflow.runtime.plan import Plan, ceil_div, round_up

_FLAT_TILE = 512  # the elements in a tile of plain elementwise work
_ROWS_TILE = 1024
_WIDEST_SEGMENT = 4096
_TASKS = 32  # fixed, so that sums do not depend on the number of threads
_LONGEST_PIECE = 512  # in rows; the limit keeps a partial sum in float32 accurate
_BY_ROW = ("add", "sub", "mul", "div")


class Tiling(NamedTuple):
    tile_rows: int
    segment_width: int
    piece_rows: int
    pieces: int
    segments: int


def tiling(plan: Plan, space: Space) -> Tiling:
    widest = space.width if space.is_coupled else _FLAT_TILE if space.is_flat else _WIDEST_SEGMENT
    width = min(space.width, widest)
    segments = ceil_div(space.width, width)
    piece_rows = tile_rows = min(max(_ROWS_TILE // width, 1), space.group_rows)
    if space.sums:
        wanted = ceil_div(space.group_rows, ceil_div(_TASKS, space.groups * segments))
        piece_rows = round_up(min(max(wanted, 32), _LONGEST_PIECE), tile_rows)
    return Tiling(tile_rows, width, piece_rows, ceil_div(space.group_rows, piece_rows), segments)


@dataclass(eq=False)
class _Instruction:
    opcode: str
    type: dtypes.dtype  # the compute type that selects the loop
    args: tuple[_Instruction, ...] = ()
    per_row: bool = False
    is_setup: bool = False  # the result is the same in every tile, so it is computed once
    operand: int = -1
    dtype: dtypes.dtype = dtypes.bool_
    bits: int = 0  # a constant's value

    @property
    def itemsize(self) -> int:
        return (compute_type(self.dtype) if self.opcode == "cast" else self.type).itemsize


def step(plan: Plan, space: Space, tiling: Tiling, fields: dict[str, Any]) -> CpuStep:
    all_fields = interpreter_fields(space, tiling, fields)
    params = Params("InterpreterParams", **all_fields)
    name = "elementwise" if space.is_flat else "rowwise"
    return CpuStep(name, params.cut_after("bytecode", all_fields["length"]))


def interpreter_fields(space: Space, tiling: Tiling, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of the C++ struct `InterpreterParams`, with the assembled bytecode."""
    bytecode = _Assembler(space, tiling).assemble()
    register = {instruction: number for number, instruction in enumerate(bytecode)}
    tiles, scratch_bytes = _assign_tiles(bytecode, tiling)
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
                "per_row": instruction.per_row,
            }
        )
    return {
        "loop": fields,
        "is_dense": [buffer.meta.is_contiguous for buffer in space.buffers],
        "tile_rows": tiling.tile_rows,
        "segment_width": tiling.segment_width,
        "piece_rows": tiling.piece_rows,
        "scratch_bytes": scratch_bytes,
        "setup_length": sum(instruction.is_setup for instruction in bytecode),
        "length": len(bytecode),
        "bytecode": encoded,
    }


class _Assembler:
    def __init__(self, space: Space, tiling: Tiling) -> None:
        self.space, self.tiling = space, tiling
        self.code: list[_Instruction] = []
        self._registers: dict[Expr, _Instruction] = {}
        self._spread: dict[_Instruction, _Instruction] = {}

    def assemble(self) -> list[_Instruction]:
        """Return the instructions, with those that run only once at the front.

        The first output is stored last, since it may overwrite an input.
        """
        for number, formula in reversed(self.space.outputs):
            self._store(number, formula, is_first=number == self.space.outputs[0][0])
        return sorted(self.code, key=lambda instruction: not instruction.is_setup)

    def _store(self, number: int, formula: Expr, is_first: bool) -> None:
        output, per_row = self.space.buffers[number], self.space.is_row_output(number)
        source = formula.args[0] if formula.opcode in ("cast", "summed") else formula
        result = self.register(source) if per_row else self.whole(source)
        type = compute_type(source.dtype)  # a store converts, so an outer cast needs no instruction
        # Where possible, the instruction writes straight into the output, which saves a store.
        is_fresh = result.operand < 0 and not (result.is_setup or per_row or is_summed(formula))
        is_in_time = not is_first or result is self.code[-1]
        if is_fresh and is_in_time and output.meta.is_contiguous and output.dtype is type:
            result.operand = number
        else:
            opcode = "accumulate" if is_summed(formula) else "store"
            self._emit(opcode, type, (result,), per_row, False, number, output.dtype)

    def _emit(self, *fields: Any) -> _Instruction:
        self.code.append(_Instruction(*fields))
        return self.code[-1]

    def register(self, expr: Expr) -> _Instruction:
        if expr not in self._registers:
            self._registers[expr] = self._translate(expr)
        return self._registers[expr]

    def whole(self, expr: Expr) -> _Instruction:
        """The register of `expr`, with an element for each column even if `expr` is per row."""
        source = self.register(expr)
        if source.per_row and source not in self._spread:
            type = compute_type(expr.dtype)
            self._spread[source] = self._emit("spread", type, (source,), False, source.is_setup)
        return self._spread.get(source, source)

    def _load(self, source: Expr, type: dtypes.dtype) -> _Instruction:
        buffer, per_row = self.space.buffers[source.payload], source in self.space.per_row
        is_in_every_row = not any(buffer.strides[: -self.space.row_axes])
        is_setup = is_in_every_row and (per_row or self.tiling.segments == 1)
        opcode = "number" if buffer.by_value else "load"
        # With a single row, loading an array up front would save only one load.
        is_setup = is_setup and (per_row or self.space.rows > 1)
        return self._emit(opcode, type, (), per_row, is_setup, source.payload, source.dtype)

    def _translate(self, expr: Expr) -> _Instruction:
        opcode, type, per_row = expr.opcode, compute_type(expr.dtype), expr in self.space.per_row
        if opcode == "load":
            return self._load(expr, type)
        if opcode == "constant":
            wide = dtypes.float64 if type.is_floating_point else dtypes.int64
            return self._emit(opcode, type, (), True, True, -1, wide, word_of(expr.payload))
        if opcode == "cast" and expr.dtype is type:
            if compute_type(expr.args[0].dtype) is type:
                return self.register(expr.args[0])
            if expr.args[0].opcode == "load":  # a load converts, so the cast needs no instruction
                return self._load(expr.args[0], type)
        if opcode in POSITIONAL:
            args = tuple(map(self.register, expr.args))
            return self._emit(opcode, type, args, False, False, expr.payload)
        opcode, args = self._operation(expr, per_row)
        type = compute_type(expr.args[0].dtype) if opcode == "cast" else type
        is_setup = all(arg.is_setup for arg in args)
        if expr.opcode in REDUCTIONS:  # never run once: the last segment may be shorter
            is_setup = False
        return self._emit(opcode, type, args, per_row, is_setup, -1, expr.dtype)

    def _operation(self, expr: Expr, per_row: bool) -> tuple[str, tuple[_Instruction, ...]]:
        """Choose the opcode and its arguments, preferring forms that save a pass over the tile."""
        opcode, args, is_float = expr.opcode, expr.args, expr.dtype.is_floating_point
        if opcode == "row_sum" and args[0].opcode == "mul" and is_float:
            return "row_dot", tuple(map(self.whole, args[0].args))
        if opcode in (*REDUCTIONS, "add_at_column"):
            return opcode, (self.whole(args[0]), *map(self.register, args[1:]))
        if per_row:
            return opcode, tuple(map(self.register, args))
        if opcode in ("add", "mul") and args[0] in self.space.per_row:
            args = args[::-1]
        if opcode in _BY_ROW and is_float and args[1] in self.space.per_row:
            return f"{opcode}_by_row", tuple(map(self.register, args))
        return opcode, tuple(map(self.whole, args))


def _assign_tiles(
    bytecode: list[_Instruction], tiling: Tiling
) -> tuple[dict[_Instruction, int], int]:
    """Return each register's offset in the scratch memory, and the total number of bytes.

    A register's memory is reused after its last reader, to keep the working set in the L1 cache.
    """
    last_reader = {arg: instruction for instruction in bytecode for arg in instruction.args}
    tiles: dict[_Instruction, int] = {}
    free: defaultdict[tuple[bool, int], list[int]] = defaultdict(list)
    end = 0
    for instruction in bytecode:
        for arg in dict.fromkeys(instruction.args):
            if last_reader[arg] is instruction and not arg.is_setup:
                free[arg.per_row, arg.itemsize].append(tiles[arg])
        alike = free[instruction.per_row, instruction.itemsize]
        if alike and instruction.opcode != "accumulate":  # a running sum outlives each tile
            tiles[instruction] = alike.pop()
        else:
            count = tiling.tile_rows * (1 if instruction.per_row else tiling.segment_width)
            tiles[instruction] = end
            end += round_up(count * instruction.itemsize, 64)
    return tiles, end
