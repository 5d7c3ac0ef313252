"""Fusion patterns of the user's own, on a small and stable view of lazy/patterns/rewriter.py."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.lazy.ir import Instruction, meta_of
from miniflow.lazy.patterns.rewriter import Rewriter, Use
from miniflow.lazy.pipeline import PATTERNS


class Traced:
    """A tensor or a number in traced code, as a pattern or a pass sees it."""

    def __init__(self, use: Use) -> None:
        self._use = use
        self.meta = meta_of(use.operand)
        """Its `shape`, `dtype` and `device`."""
        self.number = use.number
        """Its value if it is a fixed Python number, or else None."""

    def made_by(self, name: str) -> list[Traced]:
        """The operands of the op that made it, if that op has this name; else an empty list."""
        source = self._use.ref and self._use.ref.value.producer
        is_named = source and source.expr.name == name
        return list(map(Traced, self._use.made_by(source.expr))) if is_named else []

    def same_as(self, other: Traced) -> bool:
        """Whether this and `other` are the same tensor."""
        return self._use.same_as(other._use)

    def tensor(self) -> Any:
        """The tensor or the number itself, to pass to an op."""
        return self._use.tensor()


Pattern = Callable[[Traced], Tensor | None]


def pattern(function: Pattern) -> Pattern:
    """A decorator. Graphs traced from now on call the function on the result of each forward op.

    The function returns None, or an equal tensor that takes that result's place. Patterns run
    before autograd, so the gradient is that of the new ops. A function that is defined again at the
    top level, as in a notebook, replaces the earlier one of its name.
    """

    def rule(rewriter: Rewriter, instruction: Instruction) -> bool:
        if len(instruction.outputs) != 1 or instruction.written:
            return False
        (old,), node = instruction.outputs, instruction.node
        instructions = rewriter.tracer.program.instructions
        count = len(instructions)
        if (new := function(Traced(Use(rewriter, old, (node, 0) if node else None)))) is None:
            return False
        got = new._meta.new() if isinstance(new, Tensor) else type(new).__name__
        name = getattr(function, "__name__", function)
        require(got is old.meta.new(), f"the pattern {name} must give {old.meta.new()}, got {got}")
        read = [
            rewriter.tracer.ref_of(new).value,
            *(x for s in instructions[count:] for x in s.reads()),
        ]
        require(old.value not in read, f"the pattern {name} must not use the result it replaces")
        return rewriter.replace(instruction, new)

    rules = PATTERNS["user_patterns"]
    rules[:] = [each for each in rules if _identity(each) != _identity(function)]
    rules.append(functools.update_wrapper(rule, function, assigned=(), updated=()))
    return function


def remove_pattern(function: Pattern) -> None:
    """Graphs traced from now on no longer call this pattern."""
    rules = PATTERNS["user_patterns"]
    kept = [each for each in rules if _identity(each) != _identity(function)]
    require(len(kept) < len(rules), f"remove_pattern: {function!r} is not a pattern in use")
    rules[:] = kept


def _identity(function: Any) -> object:
    """Lambdas and inner functions share their names, so each counts as itself."""
    function = function.__wrapped__ if function in PATTERNS["user_patterns"] else function
    is_named = inspect.isfunction(function) and "<" not in function.__qualname__
    return (function.__module__, function.__qualname__) if is_named else function
