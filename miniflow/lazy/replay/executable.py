"""One call of a compiled function: arguments in, replay, results and side effects out."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from typing import Any

from miniflow.autograd import start
from miniflow.base.errors import TracingError
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape
from miniflow.core.call import Call
from miniflow.core.live import Live
from miniflow.core.modes import is_grad_enabled
from miniflow.core.node import Context, Node
from miniflow.core.op import OpExpr
from miniflow.core.pytree import containers, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import Cell
from miniflow.lazy.compiler import Compiled
from miniflow.lazy.guards.slots import put
from miniflow.lazy.ir import Boundary
from miniflow.lazy.replay.executor import Executor
from miniflow.ops.inplace import Assign, Update

_COPY = Update("copy_", Assign())


class Executable:
    def __init__(self, compiled: Compiled, disabled: frozenset[str]) -> None:
        self.compiled, self._disabled = compiled, disabled
        # One for each forward whose backward is still to come, since it holds the activations.
        self.idle = [Executor(compiled.program, disabled)]
        self.arena_bytes = self.idle[0].arena_bytes
        program = compiled.program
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
        """`arguments` are the tensors in `nest`, which is all that the caller passed."""
        compiled = self.compiled
        inputs = arguments + compiled.snapshot.carried()
        if self._written:
            self._refuse_aliases(inputs)
        if compiled.backward:
            results = _forward_on_tape(self, arguments, inputs)
        else:
            results = self.forward(executor := self.take_executor(), inputs)
            self.idle.append(executor)
        real = dict(zip(compiled.exported, results))
        # There is always one, the dict of keyword arguments, and the function gets a copy of it.
        theirs = containers(nest) if len(compiled.argument_containers) > 1 else []
        returned = self._current(compiled.returned, real, theirs)
        values = [self._current(value, real, theirs) for _, _, value in compiled.assignments]
        for (container, key, _), value in zip(compiled.assignments, values):
            put(self._container(container, theirs), key, value)
        for i, y in compiled.rewritten_inputs.items() if compiled.backward else ():
            arguments[i].copy_(real[y])
        if gradients := compiled.input_gradients:
            start.backward([arguments[i] for i in gradients], [real[x] for x in gradients.values()])
        return returned

    def _current(self, tree: Any, real: dict[Tensor, Tensor], theirs: list[Any]) -> Any:
        """Something that the trace gave or assigned, as it is for this call."""

        def current(x: Any) -> Any:
            if isinstance(x, Tensor):
                return real.get(x, x)
            if id(x) in self.compiled.fresh_objects:
                made = copy.copy(x)
                vars(made).update(self._current(dict(vars(x)), real, theirs))
                return made
            return x.source() if isinstance(x, Live) else self._container(x, theirs)

        return tree_map(current, tree, self.compiled.kept)

    def _container(self, x: Any, theirs: list[Any]) -> Any:
        """The trace saw copies of the lists and dicts among the arguments."""
        own = self.compiled.argument_containers.get(id(x))
        return theirs[own[0]] if own else x

    def take_executor(self) -> Executor:
        return self.idle.pop() if self.idle else Executor(self.compiled.program, self._disabled)

    def forward(self, executor: Executor, arguments: Sequence[Tensor]) -> list[Tensor]:
        compiled = self.compiled
        for i in self._used_inputs:
            _COPY(executor.tensor(compiled.inputs[i]), arguments[i].detach())
        for draw in compiled.draws:
            draw[1] = draw[0]()
        executor.replay()
        for i in self._written_inputs:
            _COPY(arguments[i].detach(), executor.tensor(compiled.inputs[i]))
        refs = compiled.program.results[: len(compiled.exported)]
        return [executor.tensor(ref).clone() for ref in refs]

    def _refuse_aliases(self, arguments: list[Tensor]) -> None:
        """Arguments are copied in, so a write could not reach their other names."""
        storages = [id(x._storage) for x in arguments]
        for i, storage in enumerate(storages):
            has_other_name = storage in self._state or storages.count(storage) > 1
            if storage in self._written or (i in self._written_inputs and has_other_name):
                raise TracingError(
                    f"tensor argument {i} shares memory with another tensor of the graph, and the "
                    "graph writes to that memory. Pass a clone."
                )


class _Lease:
    """Keeps an executor, with the activations in its arena, until autograd lets go of it."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.executor = executable, executable.take_executor()

    def __del__(self) -> None:
        self.executable.idle.append(self.executor)


def _forward_on_tape(
    executable: Executable, arguments: list[Tensor], inputs: list[Tensor]
) -> list[Tensor]:
    """Run the first stretch, and put one node on the eager tape that will run the second."""
    lease, backward = _Lease(executable), executable.compiled.backward
    assert backward is not None
    results = executable.forward(lease.executor, inputs)
    sources = [*arguments, *backward.parameters]
    # Saving the state that backward reads has autograd refuse weights that changed in between.
    state = [lease.executor.tensor(value.whole()) for value in executable.state_read_by_backward]
    metas = (*(x._meta for x in sources + state), None)
    call = Call(CompiledCall(tuple(y._meta for y in results), len(sources)), metas)
    call.differentiable = backward.outputs
    edges = [x._gradient_edge() for x in sources] + [None] * (len(state) + 1)
    node = Node(call, edges)
    node.record([*sources, *state, lease], results)
    return results


class CompiledCall(OpExpr):
    """On (arguments and parameters, state, lease). It is only ever on the tape."""

    results: tuple[Meta, ...]
    sources: int

    def infer(self, *metas: Meta) -> tuple[Meta, ...]:
        return self.results

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        return tuple(range(self.sources, len(metas))), ()

    def gradient(self, ctx: Context, *grads: Any) -> list[Any]:
        if is_grad_enabled():
            raise RuntimeError("a compiled function has no second derivative: call the original")
        executor, compiled = ctx.inputs[-1].executor, ctx.inputs[-1].executable.compiled
        for i, seed in zip(compiled.backward.outputs, compiled.backward.seeds):
            _COPY(executor.tensor(seed), 0 if grads[i] is None else grads[i])
        executor.replay(1)
        return [
            None if i is None else executor.tensor(compiled.program.results[i]).clone()
            for i in compiled.backward.gradients
        ]
