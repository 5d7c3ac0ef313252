"""LazyFunction, which is behind both `nn.Graph` and `flow.compile`.

A call goes one of three ways. If an earlier trace fits the arguments and its guards hold, that
trace is replayed. Otherwise the policy decides whether to trace the call or to run it eagerly.

If a function under `flow.compile` cannot be traced as a whole, it runs eagerly, and each module
that it calls is compiled separately. Those modules are the function's *parts*.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from miniflow.base.errors import ReplayError, TracingError, require
from miniflow.base.frames import warn_user
from miniflow.base.tracebacks import hide_engine_frames
from miniflow.core.modes import switched, thread
from miniflow.core.pytree import tree_map
from miniflow.core.tensor import Tensor, wrap
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.guards.code import is_followed
from miniflow.lazy.guards.signature import Key, key_of
from miniflow.lazy.guards.snapshot import NEVER_AGAIN, Change
from miniflow.lazy.pipeline import Options
from miniflow.lazy.policy import Policy
from miniflow.lazy.printing import printed
from miniflow.lazy.replay.arenas import Arenas
from miniflow.lazy.replay.executable import Executable
from miniflow.lazy.trace import Compiled, compile_call

_SUSPICIOUS_STREAK = 7  # warn after this many calls in a row that no trace fitted


class LazyFunction:
    """A function together with its compiled traces, of which it keeps at most `capacity`.

    With `differentiable`, as under `flow.compile`, autograd can differentiate a replay's results.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, options: Options, differentiable: bool
    ) -> None:
        self.name, self.options, self.capacity = name, options, 32
        self.is_whole = not differentiable  # if so, code that cannot be traced is an error
        self.always_traces = False  # if so, a call that no trace fits is traced at once
        self.eager_calls, self.why_eager = 0, ""
        self.module: Any = function  # the compiled module, which must not become its own part
        self._function, self._differentiable = function, differentiable
        self._is_part = False
        self._lock = threading.RLock()
        self._vouched_for: Executable | None = None  # see `repeat`
        self._warned: set[str] = set()
        self._arguments: weakref.WeakKeyDictionary[Executable, Any] = weakref.WeakKeyDictionary()
        self.forget()

    def forget(self) -> None:
        """Drop the traces and their memory, and reset what was learned from earlier calls."""
        self.executables: list[tuple[Key, Executable]] = []  # the most recently used comes first
        self.refusal: str | None = None  # why the function cannot be traced, once that is known
        self.parts: dict[int, LazyFunction] = {}  # by the id of each part's module
        self._policy, self._arenas = Policy(at_once=1 if self._differentiable else 4), Arenas()
        self._streak = self._failures = 0
        self._has_parts = True
        self._doubted: Any = None  # the latest doubtful assignments; see `_compile`

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(args, kwargs)
        except Exception as error:
            hide_engine_frames(error)
            raise

    def _call(self, args: Any, kwargs: Any) -> Any:
        if thread.modes.tracer is not None:  # an outer graph is being traced, so join its trace
            return self._function(*args, **kwargs)
        surprise = None
        if self.executables or not self.refusal:
            tensors: list[Tensor] = []
            with self._lock:
                executable = None
                try:
                    if executable := self._executable_for((args, kwargs), tensors):
                        return executable(tensors, (args, kwargs))
                except TracingError as error:
                    self._give_up(error)
                except Exception as error:
                    if executable or self.is_whole or isinstance(error, MemoryError):
                        raise
                    # Try eager mode. If the error is the user's own, it is raised again there.
                    surprise = f"{type(error).__name__}: {error}"
        self.eager_calls += 1
        has_parts = self.refusal and self._has_parts and not self.is_whole
        with switched(compiled_part=self._part if has_parts else None):
            result = self._function(*args, **kwargs)
        if surprise:
            self.refusal = self.why_eager = f"its trace failed with {surprise}"
            self._warn_once(f"{self.name} runs eagerly, because {self.refusal}")
        return result

    def repeat(self, count: int, /, *args: Any) -> list[Any]:
        """Make the same call `count` times, and list the results.

        No code runs between these calls. So after a replay that leaves Python's state alone, the
        next call need not look at that state, which in decoding takes half of the host's time.
        """
        results = []
        with self._lock:
            try:
                for _ in range(count):
                    eager_calls, latest = self.eager_calls, self.executables[:1]
                    results.append(self(*args))
                    self._vouched_for = None
                    if latest and (eager_calls, latest) == (self.eager_calls, self.executables[:1]):
                        ((_, replayed),) = latest
                        self._vouched_for = None if replayed.compiled.has_effects else replayed
            finally:
                self._vouched_for = None
        return results

    def all_parts(self) -> list[LazyFunction]:
        """This function, followed by its parts at any depth."""
        return [self, *(inner for part in self.parts.values() for inner in part.all_parts())]

    def debug(self, v_level: int = -1) -> None:
        """Set how much the compiler prints. The default, -1, prints nothing.

        Level 0 says when and why a call is traced or runs eagerly, and covers earlier calls too.
        Level 1 adds each pass, 2 adds the final program, and 3 prints the program after each pass.
        """
        require(v_level in range(-1, 4), f"debug: expected a level from -1 to 3, got {v_level!r}")
        self.options.verbosity = v_level
        for part in self.all_parts() if v_level >= 0 else ():
            if part.eager_calls:
                print(f"{part.name}: has run eagerly, because {part.why_eager}")
            if part.executables and self.parts:
                print(f"{part.name}: is compiled")

    def _executable_for(self, arguments: Any, tensors: list[Tensor]) -> Executable | None:
        """Find or compile an executable that fits the call. Return None to run the call eagerly.

        The tensors among the arguments are appended to `tensors`.
        """
        key, changes = key_of(arguments, tensors), []
        for position, (known, executable) in enumerate(self.executables):
            if known == key:
                if change := executable.compiled.change(executable is self._vouched_for):
                    changes.append(change)
                    continue
                self.executables.insert(0, self.executables.pop(position))
                self._streak = 0
                self._policy.note_replay(executable.kind)
                return executable if thread.modes.choose(_yes) else None
        if self.refusal:
            return None
        hopeless = [change for change in changes if change.value is NEVER_AGAIN]
        kind = hash((key, *changes[:1]))
        pays = thread.modes.choose(
            lambda: self.always_traces or (not hopeless and self._policy.pays(kind))
        )
        if changes:
            self._explain((hopeless or changes)[0].words, pays, is_state=True)
        elif self.executables:
            self._explain(key.difference_from(self.executables[0][0]), pays, is_state=False)
        else:
            self._explain("it has no trace yet", pays, is_state=False)
        return self._compile(key, arguments, kind) if pays else None

    def _explain(self, reason: str, traces: bool, is_state: bool) -> None:
        if self.options.verbosity >= 0:
            print(f"{self.name}: {'tracing' if traces else 'running eagerly'}, because {reason}")
        if not traces:
            self.why_eager = reason
        self._streak += 1
        if self._streak == _SUSPICIOUS_STREAK and "streak" not in self._warned:
            self._warned.add("streak")
            advice = (
                "Keep what changes in a tensor, and write it in place."
                if is_state
                else "Shapes that recur get compiled: pad your batches to a few sizes."
            )
            how = "is traced again" if self.always_traces else "runs eagerly"
            warn_user(f"{self.name} {how} at every call: {reason}. {advice}")

    def _give_up(self, error: TracingError) -> None:
        """Handle a failed trace. Its effects have been undone, so the call can restart eagerly."""
        # A side effect may happen only once, as when the first call builds a layer, so a function
        # that raises ReplayError gets a second try.
        may_pass = isinstance(error, ReplayError)
        if self.is_whole and not may_pass:
            raise error
        self._failures += 1
        self.why_eager = str(error).partition("\nReturn the tensor")[0]
        if self.options.verbosity >= 0:
            print(f"{self.name}: running eagerly, because {self.why_eager}")
        if may_pass and self._failures == 1:
            self._policy.trace_next()
        else:
            self.refusal = self.why_eager
            if self.is_whole:
                self._warn_once(f"{self.name} runs eagerly, because {self.refusal}")

    def _part(self, module: Any) -> LazyFunction | None:
        """The part that compiles `module`, or None if the module should be called as usual.

        A built-in layer without children is only an op or two, so compiling would slow it down.
        """
        if part := self.parts.get(id(module)):
            return part
        is_single = not module._modules and not is_followed(type(module).__module__)
        if is_single or module._is_temporary or module is self.module:
            return None
        call = functools.partial(module._plain_call, module)
        part = LazyFunction(call, type(module).__name__, self.options, differentiable=True)
        part.module, part._is_part, part._warned = module, True, self._warned
        return self.parts.setdefault(id(module), part)

    def _compile(self, key: Key, arguments: Any, kind: int) -> Executable:
        options, start = self.options, time.perf_counter()
        del self.executables[self.capacity - 1 :]
        compiler = Compiler(self.name, options)
        tracing = compile_call(compiler, self._function, arguments, self._differentiable)
        try:
            with tracing as compiled:
                if self._is_part and compiled.results.returns_a_view:
                    raise TracingError("it returns a view, which its caller may write to")
                executable = Executable(compiled, frozenset(options.disabled), self._arenas, kind)
        finally:
            # The result of `autograd.grad` may be differentiated again, and a compiled part has no
            # second derivative.
            self._has_parts = not compiler.calls_grad
        self._failures = 0
        self._arguments[executable] = tree_map(_without_memory, arguments)
        self.executables.insert(0, (key, executable))
        # With collectives, all ranks must choose the same mode, whatever shapes each has seen.
        self.always_traces |= any(x.expr.is_collective for x in compiled.program.instructions)
        # An assignment that holds no traced value may have come from another thread. So the trace
        # is reused only once a second trace has made the same assignments.
        if (doubted := compiled.doubtful_assignments()) and doubted != self._doubted:
            self._doubted = doubted
            compiled.single_use = compiled.single_use or Change("it assigns to Python's state")
        self._warn_of(compiler)
        # The state refers to the graph, whose memory should be freed without the cycle collector.
        del compiler.state
        if options.verbosity == 2:
            print(printed(compiled.program))
        if options.verbosity >= 0:
            print(
                f"{self.name}: compiled {len(compiled.program.instructions)} ops, with an arena of "
                f"{executable.arena_bytes / 2**20:.1f} MiB, in {time.perf_counter() - start:.2f} s"
            )
        return executable

    def _warn_of(self, compiler: Compiler) -> None:
        messages = [
            f"{self.name} cannot watch {what}: its replays will not see that change. If it can, "
            "pass what you need of it as an argument."
            for what in compiler.state.unwatchable
        ]
        messages += [
            f"{self.name} appends to {name} only while it is traced: replays cannot watch a log."
            for name in compiler.state.logs
        ]
        uses_gradients = compiler.optimizers or compiler.reads_grads or self._differentiable
        if compiler.backward_calls and not uses_gradients:
            messages.append(
                f"{self.name} calls backward(), but has no optimizer and returns no gradient, so "
                "it trains nothing. Call add_optimizer in its __init__."
            )
        for message in messages:
            self._warn_once(message)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn_user(message)

    @contextlib.contextmanager
    def traced_by(self, compiler: Compiler, arguments: Any = None) -> Iterator[Compiled]:
        """Trace a call with `compiler`, without keeping or running the program. Reports use this.

        The default arguments are those that the most recently used trace was made with.
        """
        with self._lock, contextlib.ExitStack() as stack:
            if arguments is None:
                key, executable = self.executables[0]
                arguments = self._arguments[executable]
                stack.enter_context(switched(grad_enabled=key.grad_mode, autocast=key.autocast))
            key_of(arguments, [])  # raises for the arguments that a real call would refuse
            tracing = compile_call(compiler, self._function, arguments, self._differentiable)
            yield stack.enter_context(tracing)


def _yes() -> bool:
    return True


def _without_memory(x: Any) -> Any:
    """A stand-in for an argument that is enough for a trace, but holds no data and no history."""
    if not isinstance(x, Tensor):
        return x
    hollow = wrap(None, x._meta)  # type: ignore[arg-type]
    hollow._requires_grad, hollow._edge = x.requires_grad, None if x.is_leaf else (object(), 0)
    return hollow
