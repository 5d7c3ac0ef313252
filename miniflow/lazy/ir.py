"""The intermediate representation (IR): a program, which is a list of instructions over values.

A *value* is the contents of a buffer at one moment, and never changes. So an op that writes in
place reads the old value and defines a new one. A view needs no instruction: an operand is a value
plus a *window* on it (a shape, strides and an offset), just as a tensor is a view of a storage.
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

# What `Instruction.is_a` matches: an OpExpr, or an op class (not its subclasses) with any attrs.
Op = OpExpr | type[OpExpr]


@dataclass(eq=False, slots=True)
class Value:
    """The contents of one buffer at one moment."""

    nbytes: int
    dtype: dtypes.dtype
    device: devices.device
    # The instruction that defines the value, or None if the value exists before the program starts.
    # The repr leaves the producer out, or it would print every path back to the program's inputs.
    producer: Instruction | None = field(default=None, repr=False)
    home: Storage | None = None  # the memory outside the arena in which the value must live
    is_literal: bool = False  # a constant, whose home is never written
    successor: Value | None = None  # the equal value that a pass has replaced this value with

    def __post_init__(self) -> None:
        self.dtype = dtypes.PART_OF.get(self.dtype, self.dtype)  # no kernel takes complex numbers

    def latest(self) -> Value:
        """The value that has finally replaced this value, or else this value itself."""
        value = self
        while value.successor is not None:
            value = value.successor
        return value

    def whole(self) -> Ref:
        """A flat window on all of the value's elements."""
        return Ref(self, Meta([self.nbytes // self.dtype.itemsize], self.dtype, self.device))


class Ref(NamedTuple):
    """A tensor in the IR: a value, seen through a window."""

    value: Value
    meta: Meta
    offset: int = 0  # in bytes

    @staticmethod
    def fresh(meta: Meta, producer: Instruction | None = None) -> Ref:
        """A new value that is just large enough for `meta`, with that meta as its window."""
        return Ref(Value(meta.nbytes, meta.dtype, meta.device, producer), meta)

    def latest(self) -> Ref:
        return self if self.value.successor is None else self._replace(value=self.value.latest())

    @property
    def spans_value(self) -> bool:
        """Whether the window reaches from the value's first element to its last."""
        is_as_made = self.meta.dtype is self.value.dtype  # false after view(dtype)
        return is_as_made and self.meta.nbytes == self.value.nbytes

    @property
    def is_whole(self) -> bool:
        """Whether the window shows each element of the value exactly once, in any order."""
        return self.spans_value and self.meta.is_dense

    def same_as(self, other: Any) -> bool:
        return (
            isinstance(other, Ref)
            and (self.value, self.offset) == (other.value, other.offset)
            and self.meta.dtype is other.meta.dtype
            and self.meta.same_layout(other.meta)
        )


@dataclass(eq=False, slots=True)
class Instruction:
    """One op applied to its operands."""

    expr: OpExpr
    operands: list[Any]  # each is a Ref, a number, a live number or None
    outputs: list[Any] = field(default_factory=list)  # each is a Ref or None
    # For the position of each operand that is written in place, the value that the write defines.
    written: dict[int, Value] = field(default_factory=dict)
    node: Node | None = None  # the op's node on the autograd tape
    region: object = None  # the activation checkpoint that the op was traced in, if any
    in_backward: bool = False

    def is_a(self, *ops: Op) -> bool:
        return self.expr in ops or type(self.expr) in ops

    @property
    def looks_outside(self) -> bool:
        """Whether the op involves the caller or another rank, so that it must run unchanged."""
        return isinstance(self.expr, Boundary) or self.expr.is_collective

    def reads(self) -> list[Value]:
        return [x.value for x in self.operands if type(x) is Ref]

    def defines(self) -> list[Value]:
        return [y.value for y in self.outputs if y] + list(self.written.values())

    def may_share(self, operand: int, target: int) -> bool:
        """Whether an operand may share memory with `target`, the operand that is written in place.

        That is safe for identical windows, if each element is read just before it is overwritten.
        """
        is_in_step = self.expr.writes_in_step or operand in self.written
        return is_in_step and self.operands[operand].same_as(self.operands[target])

    def refresh(self) -> None:
        """Point each operand whose value a pass has replaced at the replacement."""
        for position, x in enumerate(self.operands):
            if type(x) is Ref and x.value.successor:
                self.operands[position] = x.latest()

    def like(self, expr: OpExpr, operands: Iterable[Any], outputs: Iterable[Any]) -> Instruction:
        """Make a replacement for this instruction, which becomes the producer of `outputs`."""
        new = Instruction(expr, list(operands), list(outputs), dict(self.written))
        new.region, new.in_backward = self.region, self.in_backward
        for value in new.defines():
            value.producer = new
        return new


class Boundary(OpExpr):
    """An op at which a replay pauses and returns to the caller, as between forward and backward.

    The op's operands are computed before the pause, and the caller supplies its outputs.
    """


@dataclass
class Program:
    """The instructions in the order in which they run, and the values that they must deliver."""

    instructions: list[Instruction] = field(default_factory=list)
    results: list[Ref] = field(default_factory=list)
    final_state: list[Value] = field(default_factory=list)  # the last value of each written home
    # Pairs of a weight and its 16-bit copy. Each copy must be up to date when a replay starts.
    shadows: list[tuple[Ref, Ref]] = field(default_factory=list)
    # The names under which arguments and outside tensors are printed, by the id of their home.
    names: dict[int, str] = field(default_factory=dict)

    def refresh(self, first: int = 0) -> None:
        for instruction in self.instructions[first:]:
            instruction.refresh()
        self.results = [ref.latest() for ref in self.results]

    def roots(self) -> set[Value]:
        """The values that are visible after a replay: the results and the final state."""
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
        """The position of each value's last reader, or the program's length if it must be kept."""
        last: dict[Value, int] = {}
        pause = end = len(self.instructions)
        before_pause: set[Value] = set()
        for position, instruction in enumerate(self.instructions):
            if position < pause:
                before_pause.update(instruction.reads(), instruction.defines())
            if isinstance(instruction.expr, Boundary):
                pause = position
            for value in instruction.reads():
                # The part after a pause may be replayed again, as with retain_graph, so the values
                # that it reads from before the pause are kept to the end.
                last[value] = end if position >= pause and value in before_pause else position
        return last | dict.fromkeys(self.roots(), end)


def meta_of(operand: Any) -> Any:
    if isinstance(operand, Ref):
        return operand.meta
    return operand._meta if isinstance(operand, Live) else NUMBER_METAS.get(type(operand))


def operand_key(operand: Any) -> object:
    """A hashable key that two operands share only if they are equal in every replay."""
    if isinstance(operand, Ref):
        return operand
    return id(operand) if isinstance(operand, Live) else repr(operand)
