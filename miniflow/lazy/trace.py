"""Traces one call of a function, and collects all that a replay needs to stand in for later calls.

That is the optimized program, the guards, and the effects that the call had on Python's state.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from miniflow.base.errors import ReplayError, TracingError
from miniflow.core.live import Guard, Live
from miniflow.core.modes import is_grad_enabled, switched
from miniflow.core.pytree import containers, tree_leaves, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.backward import Backward, trace_backward
from miniflow.lazy.capture.results import Results, find_results
from miniflow.lazy.capture.tracer import is_traced
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.guards.assignments import Assignment, find_assignments
from miniflow.lazy.guards.opaque import Opaque, name_of
from miniflow.lazy.guards.slots import items
from miniflow.lazy.guards.snapshot import NEVER_AGAIN, Change, Snapshot
from miniflow.lazy.guards.spies import listening
from miniflow.lazy.guards.watch import Watch
from miniflow.lazy.ir import Program, Ref
from miniflow.lazy.pipeline import optimize


@dataclass
class Compiled:
    """The result of tracing one call."""

    program: Program
    inputs: list[Ref]  # the tensor arguments, followed by the carried tensors
    returned: Any  # the function's return value, with traced tensors in it
    assignments: list[Assignment]
    input_gradients: dict[int, Tensor]  # the `.grad` of each argument that got one, by position
    rewritten_inputs: dict[int, Tensor]  # the arguments whose history an in-place write changed
    thawed_inputs: list[int]  # the arguments on which the function turned `requires_grad` on
    carried: list[Tensor]  # state that is passed as hidden arguments; see guards/snapshot.py
    results: Results  # the traced tensors that are returned or assigned
    # By id, the containers that a replay reuses instead of rebuilding, if they are returned or
    # assigned. They existed before the call, in Python's state or in the arguments.
    kept: dict[int, Any]
    argument_containers: dict[int, tuple[int, Any]]  # by id, each with its position among them
    backward: Backward | None
    draws: list[list[Any]]
    guards: list[Guard]
    snapshot: Snapshot
    opaque: list[Opaque]
    single_use: Change | None  # if set, why the trace is valid only for the call that was traced

    @property
    def has_effects(self) -> bool:
        """Whether a replay may change Python's state, and not only the contents of tensors."""
        return bool(self.assignments or self.input_gradients or self.thawed_inputs)

    def change(self, trusts_snapshot: bool) -> Change | None:
        """Check the guards. Return the change that prevents a replay, or None if there is none."""
        if change := (None if trusts_snapshot else self.snapshot.difference()) or self.single_use:
            return change
        for state in self.opaque:
            if state.has_changed():
                return Change(f"{state.name} changed", repr(state.read()))
        for source, value in self.guards:
            if (now := source()) != value:
                return Change("a number that the Python code reads or branches on changed", now)
        return None

    def doubtful_assignments(self) -> list[tuple[int, Any]]:
        """The assignments that hold no traced value, and so may be the work of another thread."""
        return [
            (id(container), key)
            for container, key, value in self.assignments
            if id(container) not in self.argument_containers
            and not any(map(_is_computed, tree_leaves(value)))
        ]


@contextlib.contextmanager
def compile_call(
    compiler: Compiler, function: Callable[..., Any], arguments: Any, differentiable: bool
) -> Iterator[Compiled]:
    """Trace `function(*args, **kwargs)` and optimize the program. `arguments` is (args, kwargs).

    If the trace or the caller's `with` block fails, the trace's effects are undone.
    """
    collects = gc.isenabled()
    gc.disable()  # a trace's objects all stay alive, and rescanning them takes quadratic time
    try:
        with (
            switched(tracer=compiler, node_in_backward=None, observers=(), compiled_part=None),
            switched(grad_enabled=is_grad_enabled()),
        ):
            try:
                compiled = _trace(compiler, function, arguments, differentiable)
            finally:
                compiler.restore_data()
                compiler.restore_autograd_state()
        optimize(compiled.program, compiler.options)
        yield compiled
    except BaseException:
        compiler.undo()
        raise
    finally:
        if collects:
            gc.enable()


def _trace(
    compiler: Compiler, function: Callable[..., Any], arguments: Any, differentiable: bool
) -> Compiled:
    watch = compiler.state
    inputs: list[Tensor] = []
    given: list[Tensor] = []  # the inputs as the function receives them
    originals: list[Tensor] = []
    stand_ins: dict[Tensor, Tensor] = {}

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tensor):
            watch.add(x, type(x).__name__)
            return x
        y = compiler.new_input(x._meta.dense()).requires_grad_(x.requires_grad)
        inputs.append(y)
        if not x.is_leaf:  # the stand-in must not be a leaf either, so that it can be written to
            y = y.view(y.shape)
            y._base = None
        y.__class__ = type(x)
        vars(y).update(items(x))
        given.append(y)
        originals.append(x)
        return stand_ins.setdefault(x, y)

    with listening(watch):
        args, kwargs = copies = tree_map(stand_in, arguments)
        input_refs, edges = [compiler.ref_of(x) for x in inputs], [x._edge for x in given]
        compiler.program.names = {id(x._storage): f"arg{i}" for i, x in enumerate(inputs)}
        wanted = [x.requires_grad for x in inputs]
        own = {id(c): (i, c) for i, c in enumerate(containers(copies))}
        for _, container in own.values():
            watch.add(type(container), "")
            if isinstance(container, dict | list):
                watch.container(container, "an argument")
        watch.add(function, compiler.name)
        grad_mode, returned = is_grad_enabled(), function(*args, **kwargs)

    _refuse_unseen_effects(compiler, grad_mode)
    for original, seen in zip(originals, given):
        _refuse_identity(compiler, original, seen, differentiable)
    watch.add_cached_results()

    moved = compiler.restore_data()
    compiler.restore_autograd_state()
    assignments = find_assignments(watch)
    _refuse_shared_containers(compiler, containers(arguments), own, assignments)
    gradients = {i: x._grad for i, x in enumerate(inputs) if x._grad is not None}
    rewritten = {i: x for i, x in enumerate(given) if differentiable and x._edge is not edges[i]}
    olds = [watch.seen[id(container)].before.get(key) for container, key, _ in assignments]
    # A container that an assignment replaced may hold carried tensors, which differ at each call.
    # So each replay rebuilds that container instead of reusing it.
    kept = watch.seen.keys() - {id(c) for c in containers(olds) if id(c) not in own}
    assigned = [value for _, _, value in assignments]
    remade = watch.seen.keys() - kept

    def is_old(x: Any) -> bool:
        return id(x) in kept or (watch.has_met(x) and id(x) not in remade and type(x) is not tuple)

    results = find_results([returned, gradients, rewritten], assigned, given, is_old)
    if moved:
        held = [x for watched in watch.seen.values() for x in watched.used().values()]
        visible = tree_leaves([returned, assigned], kept) + held
        compiler.copy_data(moved, [x for x in visible if isinstance(x, Tensor)])

    outputs, backward = list(results.tensors), None
    if differentiable and not compiler.backward_calls:
        backward = trace_backward(compiler, inputs, outputs)
        _refuse_effects_of_backward(compiler, assignments, results)
    if not backward:
        compiler.find_patterns()
    program = compiler.finish(outputs)
    program.names |= compiler.state_names()

    single_use = _why_single_use(watch)
    for watched in watch.seen.values():
        watched.take_back()
    outside = {key: w for key, w in watch.seen.items() if key not in own}
    snapshot = Snapshot(outside, watch.facts, assignments, compiler, list(compiler.hooked))
    return Compiled(
        program,
        input_refs + compiler.turn_into_inputs(snapshot.carried()),
        returned,
        assignments,
        gradients,
        rewritten,
        [i for i, x in enumerate(inputs) if x.is_leaf and x.requires_grad > wanted[i]],
        snapshot.carried(),
        results,
        {key: watch.seen[key].container for key in kept} | own,
        own,
        backward,
        compiler.draws,
        compiler.guards,
        snapshot,
        [state for state in watch.opaque if not state.is_stream],
        single_use,
    )


def _refuse_unseen_effects(compiler: Compiler, grad_mode: bool) -> None:
    if compiler.state.refusal:
        raise compiler.state.refusal
    if is_grad_enabled() != grad_mode:
        raise ReplayError("it leaves the grad mode changed")
    for function in compiler.poisoned_caches():
        raise ReplayError(f"{name_of(function)} keeps a tensor in its cache")


def _refuse_identity(compiler: Compiler, argument: Tensor, copy: Tensor, on_tape: bool) -> None:
    """Refuse code for which autograd would tell an argument from the copy that the trace sees."""
    if argument.requires_grad and compiler.state.has_met(argument):
        raise ReplayError("an argument that requires a gradient is also part of its state")
    if on_tape and copy in compiler.without_grad:
        raise ReplayError("it reads the .grad that an argument comes with")
    if on_tape and (copy._hooks or (copy.grad_fn and copy.grad_fn.hooks)):
        raise ReplayError("it puts a hook on an argument")


def _why_single_use(watch: Watch) -> Change | None:
    changed = [state for state in watch.opaque if state.has_changed()]
    for state in changed:
        if any(map(_is_computed, tree_leaves(state.read()))):
            raise ReplayError(f"a tensor is put into {state.name}, which a replay cannot do")
    for name in [state.name for state in changed if state.is_stream]:
        return Change(f"its Python code advances {name}, which a replay cannot do", NEVER_AGAIN)
    for state in changed:
        words = f"its Python code changes {state.name}, which a replay cannot do"
        return Change(words, repr(state.read()))
    for watched in watch.seen.values():
        for key in watched.assigned_by_others & watched.used().keys():
            return Change(f"another thread changed {watched.name_of(key)} while it was traced")
    return None


def _is_computed(x: Any) -> bool:
    return isinstance(x, Live) or (isinstance(x, Tensor) and is_traced(x))


def _refuse_effects_of_backward(
    compiler: Compiler, assignments: list[Assignment], results: Results
) -> None:
    """Refuse a backward pass with side effects, since a replay repeats only the forward's."""
    known = {(id(container), key): value for container, key, value in assignments}
    for watched in compiler.state.seen.values():
        for key, value in watched.changes().items():
            if known.get((id(watched.container), key), watched) is not value:
                raise ReplayError(f"its backward assigns to {watched.name_of(key)}")
    if any(x._grad is not None and x not in results.gradients for x in results.tensors):
        raise ReplayError("it calls retain_grad on a tensor that it gives out")


def _refuse_shared_containers(
    compiler: Compiler, originals: list[Any], own: dict[int, Any], assignments: list[Assignment]
) -> None:
    """Refuse a change to an argument's list or dict that the function also reaches another way.

    The trace changes a copy of the container, so the other references would miss the change.
    """
    ids = [id(container) for container in originals]
    for changed in (ids[own[id(c)][0]] for c, _, _ in assignments if id(c) in own):
        if changed in compiler.state.seen or ids.count(changed) > 1:
            raise TracingError(
                f"{compiler.name} changes a list or dict that it gets as an argument and also in "
                "another way. Let it reach it in one way only."
            )
