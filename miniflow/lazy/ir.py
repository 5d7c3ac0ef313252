"""The traced program: a list of instructions over values that never change.

Views are not instructions. An operand is a value plus a window on it, just as a tensor is a storage
plus a window. An op that writes in place takes the old value and defines a new one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from miniflow.base import devices, dtypes
from miniflow.base.meta import NUMBER_METAS, Meta
from miniflow.core.live import Live
from miniflow.core.node import Node
from miniflow.core.op import OpExpr
from miniflow.runtime.storage import Storage

# An op with its attrs, or its very class for any attrs. A subclass is another op.
Op = OpExpr | type[OpExpr]


@dataclass(eq=False)
class Value:
    """The contents of one buffer at one moment."""

    nbytes: int
    dtype: dtypes.dtype
    device: devices.device
    # None if it is there before the program starts. Its repr would spell out every way back.
    producer: Instruction | None = field(default=None, repr=False)
    home: Storage | None = None  # the memory outside the arena where it must be
    is_literal: bool = False  # its home holds it for good, and is never written
    successor: Value | None = None  # set by a pass that found another way to the same bytes

    def __post_init__(self) -> None:
        self.dtype = dtypes.PART_OF.get(self.dtype, self.dtype)  # no kernel takes complex numbers

    def latest(self) -> Value:
        value = self
        while value.successor is not None:
            value = value.successor
        return value

    def whole(self) -> Ref:
        return Ref(self, Meta([self.nbytes // self.dtype.itemsize], self.dtype, self.device))


class Ref(NamedTuple):
    """A window on a value."""

    value: Value
    meta: Meta
    offset: int = 0  # in bytes

    @staticmethod
    def fresh(meta: Meta, producer: Instruction | None = None) -> Ref:
        return Ref(Value(meta.nbytes, meta.dtype, meta.device, producer), meta)

    def latest(self) -> Ref:
        return self if self.value.successor is None else self._replace(value=self.value.latest())

    @property
    def spans_value(self) -> bool:
        """It reaches from the value's first element to its last."""
        is_as_made = self.meta.dtype is self.value.dtype  # view(dtype) shows other elements
        return is_as_made and self.meta.nbytes == self.value.nbytes

    @property
    def is_whole(self) -> bool:
        """It shows each element of the value once, in some order."""
        return self.spans_value and self.meta.is_dense

    def same_as(self, other: Any) -> bool:
        return (
            isinstance(other, Ref)
            and (self.value, self.offset) == (other.value, other.offset)
            and self.meta.dtype is other.meta.dtype
            and self.meta.same_layout(other.meta)
        )


@dataclass(eq=False)
class Instruction:
    expr: OpExpr
    operands: list[Any]  # each a Ref, a number, a Live or None
    outputs: list[Any] = field(default_factory=list)  # each a Ref or None
    written: dict[int, Value] = field(default_factory=dict)  # new values, by operand position
    node: Node | None = None  # its place on the autograd tape
    region: object = None  # the checkpointed call that it ran in
    in_backward: bool = False

    def is_a(self, *ops: Op) -> bool:
        return self.expr in ops or type(self.expr) in ops

    def reads(self) -> list[Value]:
        return [x.value for x in self.operands if type(x) is Ref]

    def defines(self) -> list[Value]:
        return [y.value for y in self.outputs if y] + list(self.written.values())

    def may_share(self, operand: int, target: int) -> bool:
        """Whether an operand may lie in the very memory that is written as `target`."""
        is_in_step = self.expr.writes_in_step or operand in self.written
        return is_in_step and self.operands[operand].same_as(self.operands[target])

    def refresh(self) -> None:
        """Read the values that have taken the place of this instruction's operands."""
        for position, x in enumerate(self.operands):
            if type(x) is Ref and x.value.successor:
                self.operands[position] = x.latest()

    def like(self, expr: OpExpr, operands: Iterable[Any], outputs: Iterable[Any]) -> Instruction:
        """An instruction to stand in this one's place. It becomes the producer of `outputs`."""
        new = Instruction(expr, list(operands), list(outputs), dict(self.written))
        new.region, new.in_backward = self.region, self.in_backward
        for value in new.defines():
            value.producer = new
        return new


class Boundary(OpExpr):
    """Where a replay pauses: its operands are ready by then, and its outputs come from outside."""


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    results: list[Ref] = field(default_factory=list)
    final_state: list[Value] = field(default_factory=list)  # the last value of each written home
    # (master, 16-bit copy): the copy must hold the master's values when a replay starts.
    shadows: list[tuple[Ref, Ref]] = field(default_factory=list)

    def refresh(self) -> None:
        for instruction in self.instructions:
            instruction.refresh()
        self.results = [ref.latest() for ref in self.results]

    def roots(self) -> set[Value]:
        """The values that someone outside will look at."""
        return {ref.value for ref in self.results} | set(self.final_state)

    def overwritten(self) -> set[Value]:
        """The values whose memory some instruction writes to."""
        return {each.operands[i].value for each in self.instructions for i in each.written}

    def users(self) -> defaultdict[Value, list[Instruction]]:
        """The instructions that read each value, in order."""
        users: defaultdict[Value, list[Instruction]] = defaultdict(list)
        for instruction in self.instructions:
            for value in dict.fromkeys(instruction.reads()):
                users[value].append(instruction)
        return users

    def last_uses(self) -> dict[Value, int]:
        """The position of each value's last reader; past the end for those that must survive."""
        last: dict[Value, int] = {}
        pause = end = len(self.instructions)
        before_pause: set[Value] = set()
        for position, instruction in enumerate(self.instructions):
            if position < pause:
                before_pause.update(instruction.reads(), instruction.defines())
            if isinstance(instruction.expr, Boundary):
                pause = position
            for value in instruction.reads():
                # What follows a pause may be replayed again, as with retain_graph.
                last[value] = end if position >= pause and value in before_pause else position
        return last | dict.fromkeys(self.roots(), end)

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def show(x: Any) -> str:
            if not isinstance(x, Ref):
                return repr(x)
            name = names.setdefault(x.value, f"{'@' if x.value.home else '%'}{len(names)}")
            return f"{name}{f'+{x.offset}' if x.offset else ''}:{x.meta}"

        lines = []
        for instruction in self.instructions:
            operands = ", ".join(map(show, instruction.operands))
            written = [
                instruction.operands[i]._replace(value=new)
                for i, new in instruction.written.items()
            ]
            results = ", ".join(map(show, instruction.outputs + written))
            lines.append(f"{results} = {instruction.expr} {operands}")
            lines += [f"    {line}" for line in instruction.expr.details().splitlines()]
        return "\n".join([*lines, f"return {', '.join(map(show, self.results))}"])


def meta_of(operand: Any) -> Any:
    if isinstance(operand, Ref):
        return operand.meta
    return operand._meta if isinstance(operand, Live) else NUMBER_METAS.get(type(operand))


def operand_key(operand: Any) -> object:
    """Equal for operands that are sure to be equal in every replay."""
    if isinstance(operand, Ref):
        return operand
    return id(operand) if isinstance(operand, Live) else repr(operand)
