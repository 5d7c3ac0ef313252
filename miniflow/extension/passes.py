"""Compiler passes of the user's own, on a small and stable view of lazy/ir.py."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import require, type_name
from miniflow.core.modes import switched
from miniflow.core.tensor import Tensor
from miniflow.extension.patterns import Traced
from miniflow.lazy import ir
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.pipeline import SWITCHES, USER_PASSES, Options
from miniflow.lazy.printing import printed
from miniflow.ops.creation import filled


class Instruction:
    """One op of a program, with its operands and its results."""

    def __init__(self, instruction: ir.Instruction, tracer: Compiler) -> None:
        self._instruction, self._tracer = instruction, tracer
        self.name = instruction.expr.name
        """The op's name, as `print(graph)` and `miniflow ops` spell it."""
        self.in_backward = instruction.in_backward
        """Whether autograd added it, to compute a gradient."""

    @property
    def attrs(self) -> dict[str, Any]:
        """The op's settings, such as the `axes` of a sum."""
        op = self._instruction.expr
        return {name: getattr(op, name) for name in type(op).attr_names}

    @property
    def operands(self) -> list[Traced]:
        """The tensors and numbers that it reads. An absent operand has None as its `meta`."""
        return [_Operand(x, self._tracer) for x in self._instruction.operands]

    @property
    def results(self) -> list[Traced]:
        """The tensors that it makes. An op that only writes in place has none."""
        return [_Operand(y, self._tracer) for y in self._instruction.outputs]

    def __repr__(self) -> str:
        return f"<instruction {self._instruction.expr!r}>"


class Program:
    """A traced step, as a pass sees it: forward, backward and the optimizer's update.

    Values never change, so a pass works by replacing one result with another that is equal to it.
    Instructions whose results are unused are dropped after the pass. `print` shows the program.
    """

    def __init__(self, program: ir.Program, tracer: Compiler) -> None:
        self._program, self._tracer = program, tracer

    @property
    def instructions(self) -> list[Instruction]:
        """A new list of the instructions, in the order in which they run."""
        return [Instruction(each, self._tracer) for each in self._program.instructions]

    def replace(self, result: Traced, new: Tensor) -> None:
        """Have everything that reads `result`, an instruction's result, read `new` instead.

        `new` comes from the `tensor()` of values that exist by then, through any ops. Gradients are
        part of the program already, and are not derived again.
        """
        old = result._operand if isinstance(result, _Operand) else None
        maker = old.value.producer if isinstance(old, ir.Ref) else None
        if not (maker and any(old.same_as(y) for y in maker.outputs)):  # type: ignore[union-attr]
            raise ValueError("replace: expected one of an instruction's `results`")
        assert isinstance(old, ir.Ref)
        require(not old.value.successor, "replace: this result has been replaced already")
        got = new._meta.new() if isinstance(new, Tensor) else type_name(new)
        require(got is old.meta.new(), f"replace: expected a tensor {old.meta.new()}, got {got}")
        ref = self._tracer.ref_of(new)
        is_state = ref.value.home or ref.value in self._program.overwritten()
        if is_state or not (ref.is_whole and ref.meta.same_layout(old.meta)):
            ref = self._tracer.ref_of(filled(old.meta, new))  # views of the result must still fit
        self._insert(self._take_new_instructions(ref.value), ref.value, maker)
        old.value.successor = ref.value

    def _take_new_instructions(self, value: ir.Value) -> list[ir.Instruction]:
        """Of the ops that the pass has called, those that lead to `value`, in order."""
        tracer, needed, taken = self._tracer, {value}, []
        for instruction in reversed(tracer.program.instructions):
            if not needed.isdisjoint(instruction.defines()):
                needed.update(instruction.reads())
                taken.append(instruction)
        is_pure = not (tracer.captured or tracer.draws or any(each.written for each in taken))
        require(is_pure, "replace: a pass cannot use outside tensors, randomness or in-place ops")
        tracer.program.instructions = [x for x in tracer.program.instructions if x not in taken]
        return taken[::-1]

    def _insert(self, new: list[ir.Instruction], value: ir.Value, maker: ir.Instruction) -> None:
        instructions = self._program.instructions
        position = instructions.index(maker)
        later = {x for instruction in instructions[position:] for x in instruction.defines()}
        reads = [value, *(x for instruction in new for x in instruction.reads())]
        require(later.isdisjoint(reads), "replace: the new tensor must use only earlier values")
        for instruction in new:
            instruction.region, instruction.in_backward = maker.region, maker.in_backward
        instructions[position:position] = new

    def __str__(self) -> str:
        self._program.refresh()
        return printed(self._program)


class _Operand(Traced):
    """A pass runs after autograd, so unlike a pattern it need not follow the tape."""

    def __init__(self, operand: Any, tracer: Compiler) -> None:
        self._operand = operand.latest() if isinstance(operand, ir.Ref) else operand
        self._tracer, self.meta = tracer, ir.meta_of(operand)
        self.number = operand if type(operand) in (int, float) else None

    def made_by(self, name: str) -> list[Traced]:
        maker = self._operand.value.producer if isinstance(self._operand, ir.Ref) else None
        if maker and maker.expr.name == name and any(map(self._operand.same_as, maker.outputs[:1])):
            return Instruction(maker, self._tracer).operands
        return []

    def same_as(self, other: Traced) -> bool:
        is_tensor = isinstance(self._operand, ir.Ref) and isinstance(other, _Operand)
        return is_tensor and self._operand.same_as(other._operand)  # type: ignore[attr-defined]

    def tensor(self) -> Any:
        x = self._operand
        return self._tracer.new_tensor(x) if isinstance(x, ir.Ref) else x


Pass = Callable[[Program], None]


def compiler_pass(function: Pass) -> Pass:
    """A decorator. Graphs traced from now on call the function on their `Program`.

    It runs after the patterns and autograd, and before the built-in passes. The function's name is
    the pass's name in the report and in `enable_passes`, and a later pass of that name replaces it.
    """
    name = getattr(function, "__name__", "")
    require(name.isidentifier(), f"compiler_pass: expected a named function, got {function!r}")
    is_taken = name in (*SWITCHES, "traced", "final")
    require(not is_taken, f"compiler_pass: {name} is a built-in pass, so choose another name")

    @functools.wraps(function)
    def run(program: ir.Program) -> None:
        tracer = Compiler(f"the pass {name}", Options())
        with switched(tracer=tracer, grad_enabled=False, autocast=(), observers=()):
            returned: object = function(Program(program, tracer))  # type: ignore[func-returns-value]
        require(returned is None, f"the pass {name} must call program.replace(), and return None")

    USER_PASSES[name] = run
    return function


def remove_pass(function: Pass) -> None:
    """Graphs traced from now on no longer run this pass."""
    removed = USER_PASSES.pop(getattr(function, "__name__", ""), None)
    require(removed, f"remove_pass: {function!r} is not a pass in use")
