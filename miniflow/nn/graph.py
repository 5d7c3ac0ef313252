"""nn.Graph, OneFlow's interface to lazy mode, and its settings."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, cast

from miniflow.autograd.start import loss_scaling
from miniflow.base import dtypes
from miniflow.base.errors import TracingError, require
from miniflow.base.frames import user_line
from miniflow.core.modes import autocast, switched, thread
from miniflow.core.pytree import containers, tree_leaves, tree_map
from miniflow.core.tensor import Tensor
from miniflow.lazy.function import LazyFunction
from miniflow.lazy.guards.slots import get, put
from miniflow.lazy.pipeline import Options, checked_switches
from miniflow.lazy.printing import printed
from miniflow.nn._accumulation import Accumulation, joined
from miniflow.nn._eager_step import like_a_replay
from miniflow.nn.compiled import report
from miniflow.nn.modules.module import Module
from miniflow.optim import Optimizer
from miniflow.optim.lr_scheduler import ReduceLROnPlateau

__all__ = ["Graph"]


class GraphConfig:
    """A graph's settings. Changing one takes effect at the next call."""

    def __init__(self, function: LazyFunction) -> None:
        self._function = function
        self._amp_dtype: dtypes.dtype | None = None
        self._accumulation = Accumulation()

    def enable_amp(self, mode: bool = True, *, dtype: dtypes.dtype = dtypes.float16) -> None:
        """Run `build` under autocast. To train in float16, also call `Graph.set_grad_scaler`."""
        require(dtype in dtypes.HALF_FLOATS, f"enable_amp: expected a 16-bit dtype, got {dtype}")
        self._amp_dtype = dtype if mode else None
        self._function.forget()

    def set_gradient_accumulation_steps(
        self,
        value: int,
        *,
        whole: Iterable[int | str] | None = None,
        weight: Callable[..., Tensor | float] | None = None,
    ) -> None:
        """Cut each tensor argument into `value` pieces along dim 0, and average their gradients.

        `whole` names the arguments of `build` that every piece gets uncut, by name or position.
        `weight` is a function of a piece's arguments that returns the piece's weight in the
        average, such as its number of tokens.
        """
        require(isinstance(value, int) and value > 0, f"expected a positive count, got {value!r}")
        require(weight is None or callable(weight), f"weight must be a function, got {weight!r}")
        names = (whole,) if isinstance(whole, int | str) else whole
        self._accumulation = Accumulation(value, None if names is None else tuple(names), weight)
        self._function.forget()

    def enable_passes(self, *names: str, mode: bool = True) -> None:
        """Turn passes on or, with `mode=False`, off. All passes are on by default."""
        options, chosen = self._function.options, checked_switches(names)
        options.disabled = options.disabled - chosen if mode else options.disabled | chosen
        self._function.forget()

    def allow_fuse_model_update_ops(self, mode: bool = True) -> None:
        """Let the optimizer's kernel also write the 16-bit copies of the weights."""
        self.enable_passes("weight_shadows", mode=mode)

    enable_fused_model_update_cast = allow_fuse_model_update_ops

    def enable_multi_tensor_update(self, mode: bool = True) -> None:
        """Accepts only True: SGD, Adam and AdamW always update a param group in one launch."""
        require(mode, "enable_multi_tensor_update: it is always on")

    def allow_fuse_add_to_output(self, mode: bool = True) -> None:
        """Let an addition be folded into the matrix product that computes its operand."""
        self.enable_passes("accumulation", mode=mode)

    def allow_fuse_cast_scale(self, mode: bool = True) -> None:
        """Let each chain of elementwise ops, such as a cast and a scale, become one kernel."""
        self.enable_passes("elementwise_fusion", mode=mode)


class Graph:
    """A computation that is traced once, compiled, and then replayed at each call.

    A subclass assigns its modules in `__init__`, and defines `build`. If it adds an optimizer, then
    `build` calls `loss.backward()`, and a call is one whole training step. `print(graph)` shows the
    compiled program, in the notation that docs/compiler-tour.md explains.

    >>> class Step(nn.Graph):
    ...     def __init__(self, model):
    ...         super().__init__()
    ...         self.model = model
    ...         self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
    ...     def build(self, x):
    ...         loss = self.model(x).square().mean()
    ...         loss.backward()
    ...         return loss
    >>> step, x = Step(nn.Linear(2, 1)), flow.ones(4, 2)
    >>> bool(step(x) > step(x))
    True
    """

    def __init__(self) -> None:
        graph = cast(Graph, weakref.proxy(self))  # a reference cycle would delay __del__

        def step(*args: Any, **kwargs: Any) -> Any:
            return graph._step(*args, **kwargs)

        self._function = LazyFunction(step, self.name, Options(), differentiable=False)
        self._optimizers: list[tuple[Optimizer, Any]] = []  # each with its scheduler, or None
        self._grad_scaler: Any = None
        self.config = GraphConfig(self._function)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """The computation, which a subclass defines. It receives the arguments of a call.

        `build` runs when a call is traced or runs eagerly, but not when a call is replayed.
        """
        raise NotImplementedError(f"{self.name} must define build()")

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Free the arenas now, and not when the cycle collector gets to them."""
        # At exit the modules' globals, including `sys`, may have been cleared already.
        if not is_exiting() and "_function" in vars(self):
            self._function.forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        """Copy the graph with its modules, optimizers and settings, but without its traces."""
        other = memo[id(self)] = object.__new__(type(self))
        Graph.__init__(other)
        function, config = other._function, other.config
        function.capacity = self._function.capacity
        function.always_traces = self._function.always_traces
        function.options = copy.deepcopy(self._function.options, memo)
        memo[id(self._function)], memo[id(self.config)] = function, config
        vars(config).update(copy.deepcopy(vars(self.config), memo))
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_function" and "_function" not in vars(self):
            raise AttributeError(f"call super().__init__() before assigning {self.name}.{name}")
        if isinstance(value, Tensor | Optimizer):
            way = "keep it in a Module" if isinstance(value, Tensor) else "use add_optimizer()"
            raise AttributeError(f"a {type(value).__name__} cannot be a Graph's attribute: {way}")
        super().__setattr__(name, value)

    @property
    def name(self) -> str:
        """The name of the graph's class, which messages and the report use."""
        return type(self).__name__

    @property
    def training(self) -> bool:
        """Whether the graph has an optimizer."""
        return bool(self._optimizers)

    @property
    def is_compiled(self) -> bool:
        """Whether the graph holds a trace that a call could replay."""
        return bool(self._function.executables)

    def add_optimizer(
        self, optim: Optimizer, *, lr_sch: Any = None, is_sparse: bool = False
    ) -> None:
        """Make each call a training step with this optimizer.

        After `build`, a call clips the gradients if the param groups ask for that, updates the
        parameters, and steps the scheduler `lr_sch`.
        """
        if not isinstance(optim, Optimizer):
            raise TypeError(f"add_optimizer: expected an Optimizer, got {type(optim).__name__}")
        require(not is_sparse, "add_optimizer: sparse gradients are not supported")
        belongs = lr_sch is None or getattr(lr_sch, "optimizer", None) is optim
        require(belongs, "add_optimizer: lr_sch must be a scheduler of this optimizer")
        is_plateau = isinstance(lr_sch, ReduceLROnPlateau)
        require(not is_plateau, "add_optimizer: lr_sch needs a metric, so step it between calls")
        known = any(optim is added for added, _ in self._optimizers)
        require(not known, "add_optimizer: this optimizer has been added already")
        self._optimizers.append((optim, lr_sch))

    def set_grad_scaler(self, grad_scaler: Any = None) -> None:
        """Scale the loss by an `amp.GradScaler` or `amp.StaticGradScaler`."""
        if grad_scaler is not None and not hasattr(grad_scaler, "scale"):
            raise TypeError(f"set_grad_scaler: expected a scaler, got {type(grad_scaler).__name__}")
        self._grad_scaler = grad_scaler

    def debug(self, v_level: int = -1) -> None:
        """Set how much the compiler prints. The default, -1, prints nothing.

        Level 0 says when and why a call is traced or runs eagerly. Level 1 adds each pass, 2 adds
        the final program, and 3 prints the program after each pass.
        """
        self._function.debug(v_level)

    def report(
        self, path: str | os.PathLike[str] | None = None, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Make a web page that shows how a call is compiled: passes, fusions, memory and kernels.

        The page is written to `path`, if there is one, and the returned object shows it in a
        notebook. The call has the arguments given here, or else those of the last call. It is
        traced and not run, so nothing changes. This needs the `report` extra.
        """
        return report(self._function, path, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "_function" not in vars(self):
            raise AttributeError(f"{self.name}.__init__ must call super().__init__()")
        if self._optimizers and thread.modes.tracer:
            raise TracingError(f"{self.name} trains, so it cannot run inside another graph")
        result = self._function(*args, **kwargs)
        for _, scheduler in self._optimizers:
            if scheduler is not None:
                scheduler.step()
        return result

    def _step(self, /, *args: Any, **kwargs: Any) -> Any:
        """The function that is traced or run eagerly: `build`, and then the optimizers' steps."""
        if not (tracer := thread.modes.tracer):
            return self._eager_step(args, kwargs)
        tracer.watch(self)
        tracer.watch_callable(self.build, self.name)  # `Graph.trace` takes any callable
        if not self._optimizers:
            return self._build(args, kwargs)
        tracer.begin_training()
        for optimizer, _ in self._optimizers:
            tracer.watch(optimizer)
        return self._train(args, kwargs)

    def _eager_step(self, args: Any, kwargs: Any) -> Any:
        with like_a_replay(self._optimizers_parameters(), tree_leaves((args, kwargs))):
            result = (self._train if self._optimizers else self._build)(args, kwargs)
        return tree_map(_copied_out, result, set(map(id, containers((args, kwargs)))))

    def _optimizers_parameters(self) -> list[Tensor]:
        return [p for optimizer, _ in self._optimizers for p in optimizer._parameters()]

    def _train(self, args: Any, kwargs: Any) -> Any:
        scaler, tracer = self._grad_scaler, thread.modes.tracer
        results: list[Any] = []
        pieces = self.config._accumulation.cut(self.build, args, kwargs)

        def scale_loss(gradient: Tensor) -> Tensor:
            gradient = pieces[len(results)].weighted(gradient)
            return gradient if scaler is None else scaler.scale(gradient)

        with switched(grad_enabled=True), contextlib.ExitStack() as stack:
            stack.callback(loss_scaling.reset, loss_scaling.set(scale_loss))
            for piece in pieces:
                if tracer:
                    tracer.accumulates = piece is not pieces[-1]
                results.append(self._build(piece.args, piece.kwargs))
        if tracer and not tracer.backward_calls:
            raise TracingError(f"{self.name} has an optimizer, so build must call loss.backward()")
        if all(p._grad is None for p in self._optimizers_parameters()):
            raise TracingError(
                f"{self.name} would train nothing: no parameter of its optimizers has a gradient "
                "after build. They must be those of the model, and build must not call zero_grad()."
            )
        with switched(grad_enabled=False, autocast=()):
            for optimizer, _ in self._optimizers:
                if scaler is None:
                    optimizer._scaled_step(None, skip_non_finite=False)
                else:
                    scaler.step(optimizer)
            if scaler is not None:
                scaler.update()
        return results[0] if len(pieces) == 1 else joined(results)

    def _build(self, args: Any, kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device_type in ("cpu", "cuda") if self.config._amp_dtype else ():
                stack.enter_context(autocast(device_type, self.config._amp_dtype))
            for optimizer, _ in self._optimizers:
                stack.enter_context(_without_step(optimizer))
            return self.build(*args, **kwargs)

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {k: x for k, x in vars(self).items() if isinstance(x, Module)}
        for i, (optimizer, scheduler) in enumerate(self._optimizers):
            parts |= {f"optimizer.{i}": optimizer, f"lr_sch.{i}": scheduler}
        parts["grad_scaler.0"] = self._grad_scaler
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self, destination: MutableMapping[str, Any] | None = None) -> Any:
        """The state dicts of the modules (by attribute name), optimizers, schedulers and scaler."""
        states = {} if destination is None else destination
        states.update({name: part.state_dict() for name, part in self._parts().items()})
        return states

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Load a result of `state_dict`, even after compiling. Only the modules are required."""
        parts = self._parts()
        modules = {name for name, part in parts.items() if isinstance(part, Module)}
        missing, unknown = modules - state_dict.keys(), state_dict.keys() - parts.keys()
        complaint = f"missing keys {sorted(missing)}, unexpected keys {sorted(unknown)}"
        require(not (strict and (missing or unknown)), f"load_state_dict: {complaint}")
        for name in (name for name in parts if name in state_dict):
            parts[name].load_state_dict(state_dict[name], *[strict] * (name in modules))

    def __repr__(self) -> str:
        modules = (f"({k}): {x!r}" for k, x in self._parts().items() if isinstance(x, Module))
        ops = [printed(each.compiled.program) for _, each in self._function.executables[:1]]
        lines = "\n".join([*modules, *ops]).splitlines()
        return "\n  ".join([f"{self.name}(", *lines]) + "\n)"

    @staticmethod
    def trace(function: Callable[..., Any]) -> Graph:
        """A decorator that makes an inference graph of a function."""
        name = getattr(function, "__name__", type(function).__name__)
        return type(name, (Graph,), {"build": staticmethod(function)})()

    @staticmethod
    def with_dynamic_input_shape(*, size: int = 10, enable_shared: bool = True) -> Any:
        """A decorator for `__init__` that makes the graph trace each new input shape at once.

        The graph keeps up to `size` traces. Without the decorator, it runs eagerly for rare shapes.
        Traces always share their state, so `enable_shared` has no effect.
        """
        require(size > 0, f"with_dynamic_input_shape: size must be positive, got {size}")

        def decorate(init: Callable[..., None]) -> Callable[..., None]:
            @functools.wraps(init)
            def with_capacity(self: Graph, *args: Any, **kwargs: Any) -> None:
                init(self, *args, **kwargs)
                self._function.capacity, self._function.always_traces = size, True

            return with_capacity

        return decorate


def _copied_out(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, Tensor) else x


@contextlib.contextmanager
def _without_step(optimizer: Optimizer) -> Iterator[None]:
    """Make `optimizer.step()` an error inside `build`, where it would cause a second update."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise TracingError(f"the graph steps its optimizers itself, so remove\n  {user_line()}")

    own = get(vars(optimizer), "step")
    put(vars(optimizer), "step", refuse)
    try:
        yield
    finally:
        put(vars(optimizer), "step", own)
