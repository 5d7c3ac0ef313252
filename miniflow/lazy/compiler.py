"""From one traced call of a function to a program that can stand in for later calls."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from miniflow.autograd import grad
from miniflow.base.errors import TracingError
from miniflow.base.frames import user_line
from miniflow.core.live import Guard
from miniflow.core.modes import switched
from miniflow.core.node import Edge, Node
from miniflow.core.protocols import OptimizerBase
from miniflow.core.pytree import containers, tree_leaves, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Tracer, is_traced
from miniflow.lazy.guards.opaque import Opaque
from miniflow.lazy.guards.slots import get
from miniflow.lazy.guards.snapshot import Snapshot
from miniflow.lazy.guards.watch import Assignment, Watch, is_plain_object
from miniflow.lazy.ir import Boundary, Instruction, Program, Ref
from miniflow.lazy.patterns.rewriter import Rewriter
from miniflow.lazy.pipeline import Options, find_patterns, optimize


class Compiler(Tracer):
    """A tracer that also follows Python's state, and fuses ops before each backward."""

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name)
        self.options, self.state, self.rewriter = options, Watch(self), Rewriter(self)
        self.owns_grads = False
        self._scale_loss: Callable[[Tensor], Tensor] = lambda gradient: gradient
        self.backward_calls = 0
        self.accumulates = False
        self.hooked: dict[Tensor, None] = {}  # the outside leaves whose hooks the program runs
        self.runs_hooks = True
        self._rewritten_nodes: set[Node | None] = set()
        self._autograd_state: dict[Tensor, tuple[Any, ...]] = {}

    def begin_training(self, scale_loss: Callable[[Tensor], Tensor]) -> None:
        self.owns_grads, self._scale_loss = True, scale_loss

    def follow(self, function: Callable[..., Any], name: str) -> None:
        self.state.add(function, name)

    def watch(self, thing: object) -> None:
        if isinstance(thing, OptimizerBase):
            if self.state.add_optimizer(thing):
                for parameter in (p for group in thing.param_groups for p in group["params"]):
                    self.before_autograd_changes(parameter)
        else:
            self.state.add_whole(thing, thing.__class__.__name__)

    def before_autograd_changes(self, x: Tensor) -> None:
        if not is_traced(x) and x not in self._autograd_state:
            self._autograd_state[x] = x._edge, x._requires_grad, x._grad
            if self.owns_grads:
                x._grad = None
            else:
                self.state.container(vars(x), "a tensor")

    def restore_autograd_state(self) -> None:
        """No tensor outside may keep a link into the traced tape."""
        for x, (edge, requires_grad, gradient) in self._autograd_state.items():
            if x._edge is not edge:
                x._edge, x._requires_grad = edge, requires_grad
            if self.owns_grads:
                x._grad = gradient

    def _watch_hooks(self) -> None:
        for x in self.captured_tensors.values():
            if x.requires_grad and x not in self.hooked:
                self.hooked[x] = None
                for hooks in filter(None, (x._hooks, x._accumulation_hooks)):
                    self.state.add(tuple(hooks.values()), "a hook")

    def before_backward(
        self, roots: list[Edge], grads: list[Tensor], wanted: list[Edge]
    ) -> tuple[list[Edge], list[Tensor]]:
        pinned = {node for node, _ in wanted if isinstance(node, Node)}
        if self.rewriter.redirects and not pinned.isdisjoint(self._rewritten_nodes):
            raise TracingError(
                f"{self.name} asks for the gradient of a tensor that an earlier backward may have "
                f"fused away, at\n  {user_line()}\nAsk for it in the first call as well."
            )
        self.rewriter.pinned |= pinned
        fresh = self.program.instructions[self.rewriter.first :]
        self._rewritten_nodes |= {instruction.node for instruction in fresh} - self.rewriter.pinned
        self.backward_calls += self.owns_grads or not wanted
        if self.runs_hooks:
            self._watch_hooks()
        self.rewriter.begin(roots)
        find_patterns(self.rewriter, self.options)
        return self.rewriter.finish(roots), grads if wanted else list(map(self._scale_loss, grads))


@dataclass
class Backward:
    """The second stretch of a function that eager code differentiates."""

    outputs: list[int]  # which results are differentiable
    seeds: list[Ref]  # where their gradients go
    parameters: list[Tensor]
    gradients: list[int | None]  # for each input and then each parameter, which result holds it


@dataclass
class Compiled:
    program: Program
    inputs: list[Ref]  # the arguments, and then the tensors that the snapshot carries
    returned: Any  # what the function gave
    assignments: list[Assignment]
    input_gradients: dict[int, Tensor]  # the `.grad` that some of the inputs got
    rewritten_inputs: dict[int, Tensor]  # those that an in-place write gave another history
    exported: list[Tensor]  # the traced tensors in those four, which are the first results
    # By id, what in them is not a plain nest: containers that were there before the call, those
    # of the arguments with their positions, and the objects that each call makes anew.
    kept: dict[int, Any]
    argument_containers: dict[int, tuple[int, Any]]
    fresh_objects: set[int]
    backward: Backward | None
    draws: list[list[Any]]
    guards: list[Guard]
    snapshot: Snapshot
    opaque: list[Opaque]
    unrepeatable: list[Opaque]  # those that the trace changed

    def why_stale(self) -> str | None:
        if self.unrepeatable:
            return f"its Python code changes {self.unrepeatable[0].name}, which a replay cannot do"
        for state in self.opaque:
            if state.has_changed():
                return f"{state.name} changed"
        if difference := self.snapshot.difference():
            return difference
        if any(source() != value for source, value in self.guards):
            return "a number that the Python code reads or branches on changed"
        return None


@contextlib.contextmanager
def compile_call(
    compiler: Compiler, function: Callable[..., Any], arguments: Any, differentiable: bool
) -> Iterator[Compiled]:
    """Trace `function(*args, **kwargs)`. If that or the block fails, nothing has changed."""
    collects = gc.isenabled()
    gc.disable()  # nothing here is garbage yet, and looking for it takes quadratic time
    try:
        with switched(tracer=compiler, node_in_backward=None, observers=()):
            try:
                compiled = _trace(compiler, function, arguments, differentiable)
            finally:
                compiler.restore_autograd_state()
        optimize(compiled.program, compiler.options)
        yield compiled
    except BaseException:
        compiler.state.undo()
        raise
    finally:
        if collects:
            gc.enable()


def _trace(
    compiler: Compiler, function: Callable[..., Any], arguments: Any, differentiable: bool
) -> Compiled:
    inputs: list[Tensor] = []
    given: list[Tensor] = []  # the same, as the function sees them

    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor):
            y = compiler.new_input(x._meta.dense()).requires_grad_(x.requires_grad)
            inputs.append(y)
            if not x.is_leaf:  # so it may be changed in place
                y = y.view(y.shape)
                y._base = None
            given.append(y)
            return y
        if is_plain_object(x) and not callable(x):
            compiler.watch(x)
        compiler.state.add(x, "an argument")
        return x

    args, kwargs = stand_ins = tree_map(stand_in, arguments)
    input_refs, edges = [compiler.ref_of(x) for x in inputs], [x._edge for x in given]
    own = {id(c): (i, c) for i, c in enumerate(containers(stand_ins))}
    for _, container in own.values():
        if isinstance(container, dict | list):
            compiler.state.container(container, "an argument")
    compiler.follow(function, compiler.name)

    returned = function(*args, **kwargs)
    compiler.restore_autograd_state()
    assignments = compiler.state.settle()
    _refuse_shared_containers(compiler, containers(arguments), own, assignments)
    gradients = {i: x._grad for i, x in enumerate(inputs) if x._grad is not None}
    rewritten = {i: x for i, x in enumerate(given) if differentiable and x._edge is not edges[i]}
    assigned = [value for _, _, value in assignments]
    olds = [get(container, key) for container, key, _ in assignments]
    replaced = {id(x) for x in tree_leaves(olds)}
    # A nest that was replaced may hold carried tensors, so each call makes it anew.
    kept = compiler.state.seen.keys() - {id(c) for c in containers(olds) if id(c) not in own}
    fresh: set[int] = set()
    leaving = _tensors_in([returned, gradients, rewritten], kept, fresh)
    leaving += [x for x in _tensors_in(assigned, kept, fresh) if is_traced(x) or id(x) in replaced]
    exported = list(dict.fromkeys(leaving))

    results, backward = list(exported), None
    if differentiable and not compiler.backward_calls:
        backward = _trace_backward(compiler, inputs, results)
    if not backward:
        find_patterns(compiler.rewriter, compiler.options)
    program = compiler.finish(results)
    if not compiler.owns_grads:
        compiler.state.add_gradients_read()
    outside = {key: w for key, w in compiler.state.seen.items() if key not in own}
    snapshot = Snapshot(outside, assignments, compiler, list(compiler.hooked))
    return Compiled(
        program,
        input_refs + compiler.turn_into_inputs(snapshot.carried()),
        returned,
        assignments,
        gradients,
        rewritten,
        exported,
        {key: compiler.state.seen[key].container for key in kept} | own,
        own,
        fresh,
        backward,
        compiler.draws,
        compiler.guards,
        snapshot,
        *compiler.state.opaque_state(),
    )


def _refuse_shared_containers(
    compiler: Compiler, originals: list[Any], own: dict[int, Any], assignments: list[Assignment]
) -> None:
    """The trace changed a copy of the argument, which its other names could not see."""
    ids = [id(container) for container in originals]
    for changed in (ids[own[id(c)][0]] for c, _, _ in assignments if id(c) in own):
        if changed in compiler.state.seen or ids.count(changed) > 1:
            raise TracingError(
                f"{compiler.name} changes a list or dict that it gets as an argument and also in "
                "another way. Let it reach it in one way only."
            )


def _tensors_in(tree: Any, kept: set[int], fresh: set[int]) -> list[Tensor]:
    """Also looks into objects, and adds to `fresh` the ids of those that hold traced tensors."""
    found = []
    for x in tree_leaves(tree, kept):
        if isinstance(x, Tensor):
            found.append(x)
        elif is_plain_object(x) and not callable(x) and id(vars(x)) not in kept:
            inner = _tensors_in(list(vars(x).values()), kept | {id(vars(x))}, fresh)
            if any(map(is_traced, inner)):
                fresh.add(id(x))
                found += inner
    return found


def _has_tape(y: Tensor) -> bool:
    """Whether it needs a gradient, and no call of `grad` has used up its history."""
    pending, seen = [y._gradient_edge()], set()
    while pending:
        if (edge := pending.pop()) and isinstance(node := edge[0], Node) and node not in seen:
            if node.saved is None and node._slots:
                return False
            seen.add(node)
            pending += node.edges
    return y.requires_grad


def _trace_backward(
    compiler: Compiler, inputs: list[Tensor], results: list[Tensor]
) -> Backward | None:
    """Pause for the outputs' gradients, then compute the inputs' and add them to `results`."""
    outputs = [i for i, y in enumerate(results) if _has_tape(y)]
    if not outputs:
        return None
    ready = [*map(compiler.ref_of, results), *(value.whole() for value in compiler.written_state())]
    parameters = [x for x in compiler.captured_tensors.values() if x.requires_grad]
    if not all(x.is_leaf for x in parameters):
        raise TracingError(
            f"{compiler.name} uses a tensor that has a history but is not among its arguments. "
            "Pass it as one, so that its gradient can flow back."
        )
    boundary = Instruction(Boundary(), ready)
    boundary.outputs = [Ref.fresh(results[i]._meta.dense(), boundary) for i in outputs]
    compiler.program.instructions.append(boundary)

    wanted = [x for x in inputs + parameters if x.requires_grad]
    hooks = [x._hooks for x in parameters]  # they belong to the eager backward that calls this one
    compiler.runs_hooks = False
    try:
        for x in parameters:
            x._hooks = None
        seeds = [compiler.new_tensor(ref) for ref in boundary.outputs]
        found = grad([results[i] for i in outputs], wanted, seeds, allow_unused=True)
    finally:
        for x, own in zip(parameters, hooks):
            x._hooks = own
    positions = {}
    for x, gradient in zip(wanted, found):
        if gradient is not None:
            positions[x] = len(results)
            results.append(gradient)
    gradients = [positions.get(x) for x in inputs + parameters]
    return Backward(outputs, boundary.outputs, parameters, gradients)
