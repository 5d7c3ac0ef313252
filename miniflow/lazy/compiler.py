"""Compiler, the tracer that graphs use.

Besides recording ops, it watches the Python state that the traced code uses, runs the patterns
before each backward pass, and can undo what the trace did. An *outside* tensor is a real tensor
that the traced code uses, such as a weight.
"""

from __future__ import annotations

from typing import Any, NoReturn

from miniflow.base.errors import ReplayError, TracingError
from miniflow.base.frames import user_line
from miniflow.core.node import Edge, Node
from miniflow.core.protocols import ModuleBase, OptimizerBase
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.results import tensors_in
from miniflow.lazy.capture.tracer import Cell, Tracer, is_traced
from miniflow.lazy.guards.opaque import contents
from miniflow.lazy.guards.optimizers import watch_optimizer
from miniflow.lazy.guards.slots import put
from miniflow.lazy.guards.spies import paused
from miniflow.lazy.guards.watch import Watch
from miniflow.lazy.patterns.rewriter import Rewriter
from miniflow.lazy.pipeline import Options, find_patterns


class Compiler(Tracer):
    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name)
        self.options, self.rewriter = options, Rewriter(self)
        self.state: Watch = Watch(lambda met: watch_optimizer(self.state, met, self.guards))
        self.owns_grads = False  # in a training graph, gradients start as None and stay inside
        self.backward_calls = 0
        self.accumulates = False  # another micro-batch follows the one being traced
        self.reads_grads = self.calls_grad = False
        self.without_grad: set[Tensor] = set()  # traced tensors whose `.grad` was read as None
        self.hooked: dict[Tensor, None] = {}  # the outside leaves whose hooks the program runs
        self.runs_hooks = True
        self.optimizers: set[OptimizerBase] = set()
        self._rewritten_nodes: set[Node | None] = set()
        self._autograd_state: dict[Tensor, tuple[Any, ...]] = {}
        self._versions: dict[int, tuple[Any, int]] = {}
        self._rebound: dict[Tensor, tuple[Tensor, Tensor | None]] = {}  # the old data and old base

    def cell_of(self, tensor: Tensor) -> Cell:
        if id(storage := tensor._storage) not in self._versions and not isinstance(storage, Cell):
            self._versions[id(storage)] = storage, storage.version
        return super().cell_of(tensor)

    def begin_training(self) -> None:
        self.owns_grads = True

    def watch(self, thing: object) -> None:
        if not isinstance(thing, OptimizerBase):
            if not (isinstance(thing, ModuleBase) and thing._is_temporary):
                self.state.add_object(thing, type(thing).__name__)
        elif thing not in self.optimizers:
            self.optimizers.add(thing)
            self.state.add_object(thing, type(thing).__name__)
            for parameter in (p for group in thing.param_groups for p in group["params"]):
                self.before_autograd_changes(parameter)

    def watch_callable(self, function: object, name: str) -> None:
        self.state.add(function, name)

    def before_reading_grad(self, x: Tensor) -> None:
        self.reads_grads = True
        if x._grad is None:
            self.without_grad.add(x)
        self.before_autograd_changes(x)

    def before_autograd_changes(self, x: Tensor) -> None:
        original = self._rebound.get(x, (x,))[0]
        if not is_traced(original) and x not in self._autograd_state:
            self._autograd_state[x] = x._edge, x._requires_grad, x._grad
            vars(x).update(
                _grad=None if self.owns_grads else x._grad, _requires_grad=x._requires_grad
            )
            keys = {"_requires_grad"} if self.owns_grads else {"_requires_grad", "_grad"}
            self.state.container(vars(x), "a parameter", keys).is_namespace = True

    def before_hooks_change(self, x: Tensor, hooks: dict[Any, Any]) -> None:
        if not is_traced(x):
            self.state.container(hooks, "a parameter's hooks")

    def refuse(self, message: str) -> NoReturn:
        self.state.refusal = ReplayError(message)
        raise TracingError(message)

    def restore_autograd_state(self) -> None:
        """Restore the autograd fields of outside tensors, so that none links to the traced tape."""
        for x, (edge, requires_grad, gradient) in self._autograd_state.items():
            if x._edge is not edge:
                x._edge, x._requires_grad = edge, requires_grad
            if self.owns_grads:
                x._grad = gradient

    def before_rebinding(self, x: Tensor) -> None:
        if hasattr(x, "_meta") and x not in self._rebound and self.cell_of(x).value.home:
            self._rebound[x] = x.detach(), x._base

    def restore_data(self) -> list[tuple[Tensor, Tensor]]:
        """Undo assignments to the `.data` of outside tensors.

        Returns each tensor whose data had changed, paired with the data that was assigned to it.
        """
        moved = []
        while self._rebound:
            x, (old, base) = self._rebound.popitem()
            new = x.detach()
            x._storage, x._meta, x._offset, x._base = old._storage, old._meta, old._offset, base
            if (new._storage, new._meta, new._offset) != (x._storage, x._meta, x._offset):
                moved.append((x, new))
        return moved

    def copy_data(self, moved: list[tuple[Tensor, Tensor]], others: list[Tensor]) -> None:
        """Trace each assignment to `.data` as a copy, since an outside tensor keeps its address.

        That is refused if one of the `others` shares the old memory, and so would see the copy.
        """
        targets = {x for x, _ in moved}
        shared = {id(x._storage) for x in others if x not in targets}
        for x, new in moved:
            if not (is_traced(new) and x._accepts(new)) or id(x._storage) in shared:
                raise ReplayError(f"{self.name} assigns to a tensor's .data, and keeps the old")
            x.detach().copy_(new)

    def undo(self) -> None:
        """Put Python's state back as it was before a trace that failed or is not kept."""
        for state in self.state.opaque:
            state.take_back()
        for watched in self.state.seen.values():
            watched.take_back()
            for key, old in watched.adopted.items():
                put(watched.container, key, old)
        for function in self.poisoned_caches():
            function.cache_clear()
        for storage, version in self._versions.values():
            # Traced writes changed no data, so a pending eager backward must not count them.
            storage.version = version

    def state_names(self) -> dict[int, str]:
        """The user's name for each outside tensor, such as `model.0.weight`, by its home's id."""
        names: dict[int, str] = {}
        # Lists go last, since an attribute's name says more than a place in an optimizer's list.
        for watched in sorted(self.state.seen.values(), key=lambda x: type(x.container) is list):
            for key, x in watched.before.items():
                if isinstance(x, Tensor) and id(x._storage) not in names:
                    names[id(x._storage)] = self.short_name(watched.name_of(key))
        for optimizer in self.optimizers:
            for parameter, state in vars(optimizer).get("state", {}).items():
                name = isinstance(parameter, Tensor) and names.get(id(parameter._storage))
                for key, x in state.items() if name and isinstance(state, dict) else ():
                    if isinstance(x, Tensor):
                        names[id(x._storage)] = f"{name}.{key}"
        # The home of a carried tensor is its cell, and no longer its storage.
        cells = {key: cell for key, (_, cell) in self.captured.items() if key in names}
        return names | {id(cell): names[key] for key, cell in cells.items()}

    def short_name(self, name: str) -> str:
        """The name of a watched object, without the graph's name or `__main__` in front."""
        short = name.removeprefix(f"{self.name}.").removeprefix("__main__.")
        return name if short[:1].isdigit() else short  # `0.weight` would read as a number

    def poisoned_caches(self) -> list[Any]:
        """The functions whose `functools.cache` holds a traced tensor, which has no data."""

        def is_poisoned(function: Any) -> bool:
            new = [x for x in contents(function) or () if not self.state.has_met(x)]
            return any(map(is_traced, tensors_in(new, self.state.has_met, set())))

        return list(filter(is_poisoned, self.state.cached_functions()))

    def _watch_hooks(self) -> None:
        for x in self.captured_tensors.values():
            if x.requires_grad and x not in self.hooked:
                self.hooked[x] = None
                for hooks in filter(None, (x._hooks, x._accumulation_hooks)):
                    self.state.add(tuple(hooks.values()), "a hook")

    def find_patterns(self) -> None:
        if self.options.verbosity >= 3:  # the program is about to be printed
            self.program.names |= self.state_names()
        find_patterns(self.rewriter, self.options)

    def before_backward(self, roots: list[Edge], wanted: list[Edge]) -> list[Edge]:
        """Run the patterns on the forward ops, and return the edges that backward starts from."""
        pinned = {node for node, _ in wanted if isinstance(node, Node)}
        if self.rewriter.redirects and not pinned.isdisjoint(self._rewritten_nodes):
            raise TracingError(
                f"{self.name} asks for the gradient of a tensor that an earlier backward may have "
                f"fused away, at\n  {user_line()}\nAsk for it in the first call as well."
            )
        self.rewriter.pinned |= pinned
        fresh = self.program.instructions[self.rewriter.first :]
        self._rewritten_nodes |= {instruction.node for instruction in fresh} - self.rewriter.pinned
        self.calls_grad |= bool(wanted)
        self.backward_calls += self.owns_grads or not wanted
        if self.runs_hooks:
            self._watch_hooks()
        with paused():
            self.rewriter.begin(roots)
            self.find_patterns()
            return self.rewriter.finish(roots)
