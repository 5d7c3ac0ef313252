"""Applies the patterns, which rewrite forward ops into fused ops before they are differentiated.

A pattern is made of *rules*. A rule is called on each instruction, and looks back from it through
`Use` objects, which describe an operand and the op that produced it. On a match, the rule calls the
fused functor on the pattern's inputs, as a user would, and passes the result to `replace`.
`sigmoid_times_itself` in activations.py is a short example.

The new result takes the old one's place twice: in the program, and on the autograd tape, where a
*redirect* sends the gradient to the fused op's node. The pattern's inner ops stay in the program
until dead code is removed, so it does no harm if something else reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from miniflow.core.modes import switched
from miniflow.core.node import Edge, Node, edge_meta
from miniflow.core.op import ViewOp
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.capture.constants import Evaluator
from miniflow.lazy.capture.tracer import Tracer
from miniflow.lazy.ir import Instruction, Op, Ref, Value
from miniflow.ops.convert import Copy
from miniflow.ops.creation import filled
from miniflow.ops.inplace import Overwrite

# A rule returns whether it has replaced the instruction's outputs.
Rule = Callable[["Rewriter", Instruction], Any]


class Rewriter:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.users: dict[Value, list[Instruction]] = {}
        self.pinned: set[Node] = set()  # nodes whose outputs' gradients the user asks for
        self.redirects: dict[Edge, Edge] = {}
        self.reached: set[Node] | None = None  # the nodes that a coming backward will reach
        self.first = 0  # earlier instructions are already differentiated, and are left alone

    def apply(self, rule: Rule) -> None:
        """Try a rule on each instruction. The ops that a rule calls are inserted at that place."""
        program = self.tracer.program
        fresh = program.instructions[self.first :]
        del program.instructions[self.first :]
        self.users = {}
        for instruction in fresh:
            instruction.refresh()
            for value in dict.fromkeys(instruction.reads()):
                self.users.setdefault(value, []).append(instruction)
        region = self.tracer.region
        with switched(grad_enabled=True, autocast=(), observers=()):
            for instruction in fresh:
                instruction.refresh()
                self.tracer.region = instruction.region
                is_fair_game = not (instruction.in_backward or self.is_observed(instruction.node))
                if not (is_fair_game and rule(self, instruction)):
                    program.instructions.append(instruction)
        self.tracer.region = region

    def is_observed(self, node: Node | None) -> bool:
        """Whether the user can see the node's gradient, so that the node must not be fused away."""
        return node is not None and (bool(node.hooks) or node in self.pinned)

    def is_reached(self, node: Node | None) -> bool:
        return node is None or self.reached is None or node in self.reached

    def begin(self, roots: list[Edge]) -> None:
        self.reached = self._behind(roots)

    def operands(self, instruction: Instruction) -> list[Use]:
        instruction.refresh()
        edges = instruction.node.edges if instruction.node else [None] * len(instruction.operands)
        return [Use(self, x, self.latest(edge)) for x, edge in zip(instruction.operands, edges)]

    def latest(self, edge: Any) -> Any:
        while edge is not None and isinstance(edge[0], Node) and edge in self.redirects:
            edge = self.redirects[edge]
        return edge

    def replace(self, instruction: Instruction, new: Tensor, index: int = 0) -> bool:
        """Make `new` take the place of the instruction's output number `index`."""
        old = instruction.outputs[index]
        new = new if new.shape == old.meta.shape else new.reshape(old.meta.shape)
        ref = self.tracer.ref_of(new)
        if not (ref.is_whole and ref.meta.same_layout(old.meta) and new.dtype is old.meta.dtype):
            new = filled(old.meta, new)  # copy to the old layout, which views of it rely on
        old.value.successor = self.tracer.ref_of(new).value
        self.redirect(instruction, new, index)
        return True

    def redirect(self, instruction: Instruction, new: Tensor, index: int = 0) -> None:
        """Send the gradient of one of the instruction's outputs to `new` instead."""
        if instruction.node and (edge := new._gradient_edge()):
            self.redirects[instruction.node, index] = edge

    def finish(self, roots: list[Edge]) -> list[Edge]:
        """Apply the redirects to the tape behind `roots`, and return the redirected roots."""
        self.first = len(self.tracer.program.instructions)
        self.reached, roots = None, [self.latest(edge) for edge in roots]
        self._behind(roots)
        return roots

    def _behind(self, roots: list[Edge]) -> set[Node]:
        """The nodes that the roots lead to. Their edges are redirected along the way."""
        pending, seen = [self.latest(edge)[0] for edge in roots], set()
        while pending:
            if isinstance(node := pending.pop(), Node) and node not in seen:
                seen.add(node)
                node.edges[:] = map(self.latest, node.edges)
                pending += [edge[0] for edge in node.edges if edge]
        return seen


class Use:
    """An operand of an instruction, together with the edge along which its gradient goes.

    A match must hold on the tape as well as in the program: `x` and `x.detach()` are the same
    value, but fusing through the second would create a gradient that the user had cut off.
    """

    def __init__(self, rewriter: Rewriter, operand: Any, edge: Edge | None) -> None:
        self._rewriter, self.operand, self.edge = rewriter, operand, edge
        self.ref: Any = operand if isinstance(operand, Ref) else None
        self.meta: Any = self.ref and self.ref.meta
        self.number: Any = operand if type(operand) in (int, float) else None

    def tensor(self) -> Any:
        """The operand as a traced tensor, or as the number that it is, to pass to a functor."""
        return self._rewriter.tracer.new_tensor(self.ref, self.edge) if self.ref else self.operand

    def constant(self) -> Any:
        """The operand's value if it is a number or a constant 0-d tensor, and otherwise None."""
        if not self.ref or self.meta.ndim or self.edge:
            return self.number
        if (storage := Evaluator().storage_of(self.ref.value)) is None:
            return None
        with switched(tracer=None):
            return wrap(storage, self.meta, self.ref.offset).item()

    def with_window(self, ref: Ref, edge: Edge | None) -> Use:
        return Use(self._rewriter, ref, edge)

    def lineage(self) -> Iterator[Edge]:
        """The edges that the gradient follows through views, up to the op that made the data."""
        edge = self.edge
        while edge is not None:
            yield edge
            node = edge[0]
            if not isinstance(node, Node) or self._rewriter.is_observed(node):
                return
            if isinstance(node.call.expr, ViewOp):
                edge = self._rewriter.latest(node.edges[0])
            elif node.call.expr is Overwrite(None):
                edge = self._rewriter.latest(node.edges[1])
            else:
                return

    def origin(self) -> Any:
        """Where the gradient ends up. This tells x from x.detach(), which share a value."""
        last = [None, *self.lineage()][-1]
        return last and (id(last[0]), last[1])

    def same_as(self, other: Use | None) -> bool:
        if other is None or not self.ref:
            return False
        return self.ref.same_as(other.ref) and self.origin() == other.origin()

    def producer(self, *ops: Op, reshaped: bool = False) -> Instruction | None:
        """The instruction whose first output is this operand, if its op is one of `ops`.

        Returns None if anything lies between the two: a view (except a reshape, with `reshaped`), a
        detach, a hook, or the border of a checkpoint. A fused op across that border would keep more
        memory than the user intended.
        """
        source = self.ref and self.ref.value.producer
        if not source or not source.is_a(*ops) or not source.outputs:
            return None
        if source.region is not self._rewriter.tracer.region:
            return None
        made = source.outputs[0]
        in_order = reshaped and made.meta.is_contiguous and self.meta.is_contiguous
        if not (self.ref.same_as(made) or (in_order and self.ref.is_whole)):
            return None
        linked = self.origin() == (source.node and (id(source.node), 0))
        observed = self._rewriter.is_observed(source.node)
        return source if linked and made.value is self.ref.value and not observed else None

    def made_by(self, *ops: Op, reshaped: bool = False) -> list[Use]:
        """The operands of `producer`, or an empty list."""
        source = self.producer(*ops, reshaped=reshaped)
        return self._rewriter.operands(source) if source else []

    def uncast(self) -> Use:
        """The float operand before any casts, whether the user's or autocast's."""
        if not (self.ref and self.meta.dtype.is_floating_point):
            return self
        if operands := self.made_by(Copy):
            is_float = operands[0].ref and operands[0].meta.dtype.is_floating_point
            return operands[0].uncast() if is_float else self
        source = self.ref.value.producer
        if source and source.is_a(Copy) and not source.node and self.edge:
            # A cast by dispatch has no node on the tape, so the edge already leads to the original.
            source.refresh()
            (original,) = source.operands
            if self.ref.same_as(source.outputs[0]) and edge_meta(self.edge) is original.meta:
                return self.with_window(original, self.edge).uncast()
        return self

    @property
    def is_only_use(self) -> bool:
        """Whether no other instruction reads the operand's value."""
        return len(self._rewriter.users.get(self.ref.value, ())) <= 1


def either_order(pair: list[Use]) -> list[tuple[Use, Use]]:
    """Both orders of a commutative op's two operands, or nothing if `made_by` found no match."""
    return [(pair[0], pair[1]), (pair[1], pair[0])] if len(pair) == 2 else []
