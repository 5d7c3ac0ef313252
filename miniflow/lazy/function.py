"""A function that is traced when it meets something new, and replayed otherwise."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from miniflow.base.devices import defaults
from miniflow.core.modes import are_deterministic_algorithms_enabled, switched, thread
from miniflow.core.pytree import tree_map
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.compiler import Compiled, Compiler, compile_call
from miniflow.lazy.guards.signature import signature
from miniflow.lazy.pipeline import Options
from miniflow.lazy.replay.executable import Executable
from miniflow.ops.convolution import current_flags
from miniflow.ops.limits import get_default_dtype

_SUSPICIOUS_STREAK = 8  # calls in a row that each had to be traced


class _Key(NamedTuple):
    arguments: Any
    grad_mode: bool
    autocast: Any
    determinism: bool
    cudnn: tuple[bool, bool]
    default_dtype: Any
    default_device: Any


class LazyFunction:
    def __init__(
        self, function: Callable[..., Any], name: str, options: Options, differentiable: bool
    ) -> None:
        self.name, self.options, self.capacity = name, options, 8
        self.executables: list[tuple[_Key, Executable]] = []  # the last used first
        self._function, self._differentiable = function, differentiable
        self._lock = threading.RLock()  # a executable has one arena
        self._streak = 0
        self._arguments: weakref.WeakKeyDictionary[Executable, Any] = weakref.WeakKeyDictionary()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        modes = thread.modes
        if modes.tracer is not None:  # inside another graph, it is just part of that one
            return self._function(*args, **kwargs)
        tensors: list[Tensor] = []
        arguments = signature((args, kwargs), tensors)
        determinism = are_deterministic_algorithms_enabled()
        settings = modes.grad_enabled, modes.autocast, determinism, current_flags()
        key = _Key(arguments, *settings, get_default_dtype(), defaults.stack[-1])
        with self._lock:
            for position, (known, executable) in enumerate(self.executables):
                if known == key and executable.compiled.why_stale() is None:
                    self.executables.insert(0, self.executables.pop(position))
                    self._streak = 0
                    return executable(tensors, (args, kwargs))
            return self._compile(key, (args, kwargs))(tensors, (args, kwargs))

    def _compile(self, key: _Key, arguments: Any) -> Executable:
        options, reason, start = self.options, self._why_trace(key), time.perf_counter()
        if options.verbosity >= 0:
            print(f"{self.name}: tracing, because {reason}")
        self._streak += any(known == key for known, _ in self.executables)
        if self._streak == _SUSPICIOUS_STREAK:
            warnings.warn(f"{self.name} is traced again at every call: {reason}", stacklevel=4)
        del self.executables[self.capacity - 1 :]
        compiler = Compiler(self.name, options)
        with compile_call(compiler, self._function, arguments, self._differentiable) as compiled:
            executable = Executable(compiled, frozenset(options.disabled))
        self._arguments[executable] = tree_map(_without_memory, arguments)
        self.executables.insert(0, (key, executable))
        if options.verbosity == 2:
            print(compiled.program)
        if options.verbosity >= 0:
            print(
                f"{self.name}: compiled {len(compiled.program.instructions)} ops, with an arena of "
                f"{executable.arena_bytes / 2**20:.1f} MiB, in {time.perf_counter() - start:.2f} s"
            )
        return executable

    @contextlib.contextmanager
    def traced_by(self, compiler: Compiler, arguments: Any = None) -> Iterator[Compiled]:
        """Trace a call, by default one like the last, and neither keep it nor run it."""
        with self._lock, contextlib.ExitStack() as stack:
            if arguments is None:
                key, executable = self.executables[0]
                arguments = self._arguments[executable]
                stack.enter_context(switched(grad_enabled=key.grad_mode, autocast=key.autocast))
            signature(arguments, [])  # refuses what a call would
            tracing = compile_call(compiler, self._function, arguments, self._differentiable)
            yield stack.enter_context(tracing)

    def _why_trace(self, key: _Key) -> str:
        if not self.executables:
            return "this is the first call"
        for known, executable in self.executables:
            if known == key:
                return executable.compiled.why_stale() or "its state changed"
        latest = self.executables[0][0]
        if latest.arguments != key.arguments:
            old, new = _first_difference(latest.arguments, key.arguments)
            return f"an argument's shape, dtype, layout or value changed from {old!r} to {new!r}"
        changed = next(name for name, old, new in zip(key._fields, latest, key) if old != new)
        return f"the {changed.replace('_', ' ')} setting changed"


def _without_memory(x: Any) -> Any:
    """All that a trace asks of an argument, with nothing that keeps its values or history alive."""
    if not isinstance(x, Tensor):
        return x
    hollow = wrap(None, x._meta)  # type: ignore[arg-type]
    hollow._requires_grad, hollow._edge = x.requires_grad, None if x.is_leaf else (object(), 0)
    return hollow


def _first_difference(old: Any, new: Any) -> tuple[Any, Any]:
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return _first_difference(*next((a, b) for a, b in zip(old, new) if a != b))
    return old, new
