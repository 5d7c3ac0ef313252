"""Runs one call of a compiled function, once the guards have found that the trace fits.

A call copies its arguments into the program's memory, replays the kernels, and copies the results
out. Then it repeats the trace's side effects, such as assignments to Python state.

If eager code can differentiate the results, the call also puts one node on the tape, whose gradient
replays the traced backward. Until autograd frees that node, it holds a *lease* on the arena, so
that no other call overwrites the activations.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from miniflow.autograd import start
from miniflow.base.errors import TracingError
from miniflow.base.frames import warn_user
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.call import Call
from miniflow.core.live import Live
from miniflow.core.modes import are_deterministic_algorithms_enabled, is_grad_enabled
from miniflow.core.node import Context, Node
from miniflow.core.op import OpExpr
from miniflow.core.pytree import containers, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Cell, is_traced
from miniflow.lazy.guards.slots import put, same
from miniflow.lazy.ir import Boundary
from miniflow.lazy.replay.arenas import Arena, Arenas
from miniflow.lazy.replay.executor import Executor, schedule
from miniflow.lazy.trace import Compiled
from miniflow.ops.host import tensor
from miniflow.ops.inplace import Assign, Update

_COPY = Update("copy_", Assign())


class Executable:
    def __init__(
        self, compiled: Compiled, disabled: frozenset[str], arenas: Arenas, kind: int
    ) -> None:
        program = compiled.program
        self.compiled, self.arenas, self.schedule = compiled, arenas, schedule(program, disabled)
        self.arena_bytes = self.schedule.arena_bytes
        self.kind = kind  # the policy's hash of the call that was traced
        # Tuning picks algorithms by timing, so their rounding could differ from run to run.
        self._tune = "autotune" not in disabled and not are_deterministic_algorithms_enabled()
        self.gate_flags: dict[frozenset[int], Tensor] = {}  # by the set of results in use
        # Build an executor now, so that any failure happens while the trace can still be undone.
        _Lease(self)
        used = {value for each in program.instructions for value in each.reads()} | program.roots()
        self._used_inputs = [i for i, ref in enumerate(compiled.inputs) if ref.value in used]
        self._written = {id(value.home) for value in program.final_state}
        homes = [id(ref.value.home) for ref in compiled.inputs]
        self._written_inputs = [i for i, home in enumerate(homes) if home in self._written]
        self._state = {id(value.home) for value in used}
        rest = itertools.dropwhile(lambda each: each.expr is not Boundary(), program.instructions)
        read = {value for each in list(rest)[1:] for value in each.reads()}
        self.state_read_by_backward = [v for v in read if v.home and not isinstance(v.home, Cell)]

    def __call__(self, arguments: list[Tensor], nest: Any) -> Any:
        """`nest` is the caller's `(args, kwargs)`, and `arguments` lists the tensors in it."""
        compiled = self.compiled
        inputs = arguments + compiled.snapshot.carried()
        if self._written:
            self._refuse_aliases(inputs)
        for i in compiled.thawed_inputs:
            arguments[i].requires_grad_()
        if compiled.backward:
            results = _forward_on_tape(self, arguments, inputs)
        else:
            arena = self.arenas.take()
            try:
                results = self.forward(self.executor_in(arena), inputs)
            finally:
                self.arenas.append(arena)
        real = compiled.results.real(results)
        # The dict of keyword arguments is always among these containers. It can be ignored, because
        # the function gets a copy of it.
        theirs = containers(nest) if len(compiled.argument_containers) > 1 else []
        returned = self._current(compiled.returned, real, theirs)
        if compiled.assignments:  # a tensor that the code only moves between slots is not copied
            real = {x: y for x, y in real.items() if is_traced(x)}
            real |= {x: arguments[i] for x, i in compiled.results.stored_arguments.items()}
            real |= zip(compiled.carried, inputs[len(arguments) :])
        values = [self._current(value, real, theirs) for _, _, value in compiled.assignments]
        for (container, key, _), value in zip(compiled.assignments, values):
            put(self._container(container, theirs), key, value)
        for i, y in compiled.rewritten_inputs.items() if compiled.backward else ():
            arguments[i].copy_(real[y])
        if gradients := compiled.input_gradients:
            start.backward([arguments[i] for i in gradients], [real[x] for x in gradients.values()])
        return returned

    def _current(self, tree: Any, real: dict[Tensor, Tensor], theirs: list[Any]) -> Any:
        """Rebuild a pytree that the trace returned or assigned, with this call's values in it."""

        def current(x: Any) -> Any:
            if isinstance(x, Tensor):
                return real.get(x, x)
            if id(x) in self.compiled.results.fresh_objects:
                made = copy.copy(x)
                if hasattr(x, "__dict__"):
                    vars(made).update(self._current(dict(vars(x)), real, theirs))
                return made
            return x.source() if isinstance(x, Live) else self._container(x, theirs)

        return tree_map(current, tree, self.compiled.kept)

    def _container(self, x: Any, theirs: list[Any]) -> Any:
        """Map the trace's copy of a list or dict argument to the caller's own container."""
        own = self.compiled.argument_containers.get(id(x))
        return theirs[own[0]] if own else x

    def executor_in(self, arena: Arena) -> Executor:
        return arena.executor(self, self.compiled.program, self.schedule, self._tune)

    def forward(self, executor: Executor, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Copy the arguments in, replay up to any boundary, and return copies of the results."""
        compiled = self.compiled
        for i in self._used_inputs:
            _COPY(executor.tensor(compiled.inputs[i]), arguments[i].detach())
        for draw in compiled.draws:
            draw[1] = draw[0]()
        executor.replay()
        for i in self._written_inputs:
            _COPY(arguments[i].detach(), executor.tensor(compiled.inputs[i]))
        refs = compiled.program.results[: len(compiled.results.tensors)]
        return [executor.tensor(ref).clone() for ref in refs]

    def _refuse_aliases(self, arguments: list[Tensor]) -> None:
        """Arguments are copied in, so a write would not reach other tensors that share memory."""
        storages = [id(x._storage) for x in arguments]
        for i, storage in enumerate(storages):
            has_other_name = storage in self._state or storages.count(storage) > 1
            if storage in self._written or (i in self._written_inputs and has_other_name):
                raise TracingError(
                    f"tensor argument {i} shares memory with another tensor of the graph, and the "
                    "graph writes to that memory. Pass a clone."
                )


class _Lease:
    """Reserves an arena, with the activations in it, until autograd drops the lease."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self._arena = executable, executable.arenas.take()
        self.executor = executable.executor_in(self._arena)

    def __del__(self) -> None:
        self.executable.arenas.append(self._arena)


def _forward_on_tape(
    executable: Executable, arguments: list[Tensor], inputs: list[Tensor]
) -> list[Tensor]:
    """Replay the forward, and put one node on the eager tape that will replay the backward."""
    lease, backward = _Lease(executable), executable.compiled.backward
    assert backward is not None
    results = executable.forward(lease.executor, inputs)
    sources = [*arguments, *backward.parameters]
    # Save the state that backward reads, so that autograd's version check catches a weight that
    # changes between forward and backward.
    state = [lease.executor.tensor(value.whole()) for value in executable.state_read_by_backward]
    metas = (*(x._meta for x in sources + state), None)
    call = Call(CompiledCall(tuple(y._meta for y in results), len(sources)), metas)
    call.differentiable = backward.outputs
    edges = [x._gradient_edge() for x in sources] + [None] * (len(state) + 1)
    node = Node(call, edges)
    node.feeds = backward.feeds
    node.record([*sources, *state, lease], results)
    return results


class CompiledCall(OpExpr):
    """A whole compiled call, as autograd sees it. It is only recorded, and never dispatched.

    Its operands are the arguments and parameters (`sources` of them), the state, and the lease.
    """

    results: tuple[Meta, ...]
    sources: int

    def infer(self, *metas: Meta) -> tuple[Meta, ...]:
        return self.results

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(self.sources, len(metas))), ()

    def gradient(self, ctx: Context, *grads: Any) -> list[Any]:
        if is_grad_enabled():
            raise RuntimeError(
                "a compiled function has no second derivative: call the original, or mark "
                "the caller with compiler.disable"
            )
        executor, executable = ctx.inputs[-1].executor, ctx.inputs[-1].executable
        backward, results = executable.compiled.backward, executable.compiled.program.results
        for read, value, name in backward.settings:
            if not same(read(), value):
                warn_user(
                    f"{name} changed between the forward and the backward of a compiled function, "
                    "which cannot watch it there: the backward uses the old value."
                )
        used = frozenset(i for i in backward.outputs if grads[i] is not None)
        for i, seed in zip(backward.outputs, backward.seeds):
            _COPY(executor.tensor(seed), grads[i] if i in used else 0)
        if backward.open_gates:
            if used not in executable.gate_flags:
                flags = [bool(gate & used) for gate in backward.gates]
                executable.gate_flags[used] = tensor(flags, device=backward.open_gates.meta.device)
            _COPY(executor.tensor(backward.open_gates), executable.gate_flags[used])
        executor.replay(1)
        return [
            executor.tensor(results[found[0]]).clone() if found and found[1] & used else None
            for found in backward.gradients
        ]
