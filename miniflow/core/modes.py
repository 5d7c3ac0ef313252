"""The per-thread modes that dispatch reads, such as grad mode, autocast and the tracer."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError

if TYPE_CHECKING:
    from miniflow.core.call import Call
    from miniflow.core.node import Node
    from miniflow.core.protocols import Profiler, Tracer

Function = TypeVar("Function", bound=Callable[..., Any])
# (device type, dtype) for each device type that autocast is on for.
Autocast: TypeAlias = tuple[tuple[str, dtypes.dtype], ...]
# Called after each op has run or been traced, with its call, operands, outputs and autograd node.
Observer: TypeAlias = "Callable[[Call, Sequence[Any], Sequence[Any], Node | None], None]"


class Modes:
    __slots__ = (
        "autocast", "choose", "compiled_part", "grad_enabled", "node_in_backward", "observers",
        "profiler", "tracer",
    )  # fmt: skip

    def __init__(self) -> None:
        self.grad_enabled = True
        self.autocast: Autocast = ()
        self.tracer: Tracer | None = None
        self.profiler: Profiler | None = None
        self.observers: tuple[Observer, ...] = ()
        self.node_in_backward: Node | None = None  # the node whose gradient is being computed
        # Set during a call that could not be compiled whole. Given a module, it returns a compiled
        # function to run in the module's place, or None.
        self.compiled_part: Callable[[Any], Callable[..., Any] | None] | None = None
        # Each decision to run a call compiled or eagerly passes through this function. Activation
        # checkpointing replaces it, so that the recomputation repeats the first run's decisions.
        self.choose: Callable[[Callable[[], bool]], bool] = operator.call


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modes = Modes()


thread = _Thread()


@contextlib.contextmanager
def switched(**values: Any) -> Iterator[None]:
    """Set some of this thread's modes, and put them back on any exit."""
    modes = thread.modes
    before = {name: getattr(modes, name) for name in values}
    try:
        for name, value in values.items():
            setattr(modes, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(modes, name, value)


class _Switch:
    """The base class of public mode switches, which work as context managers and as decorators."""

    def __init__(self) -> None:
        self._replaced: dict[Modes, list[dict[str, Any]]] = {}  # threads may share one switch

    def _values(self) -> dict[str, Any]:
        raise NotImplementedError

    def __enter__(self) -> None:
        modes, values = thread.modes, self._values()
        self._replaced.setdefault(modes, []).append({name: getattr(modes, name) for name in values})
        for name, value in values.items():
            setattr(modes, name, value)

    def __exit__(self, *exception: object) -> None:
        modes = thread.modes
        for name, value in self._replaced[modes].pop().items():
            setattr(modes, name, value)
        if not self._replaced[modes]:
            del self._replaced[modes]

    def __call__(self, function: Function) -> Function:
        def call(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with switched(**self._values()):
                return body(*args, **kwargs)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Any:
            # The mode holds while the generator runs, and not while its caller does.
            running, sent = function(*args, **kwargs), None
            try:
                while True:
                    sent = yield call(running.send, sent)
            except StopIteration as stop:
                return stop.value
            finally:
                call(running.close)

        wrapper = generator if inspect.isgeneratorfunction(function) else plain
        return cast(Function, functools.wraps(function)(wrapper))


class _GradSwitch(_Switch):
    _enabled: bool

    def __new__(cls, function: Any = None, **options: Any) -> Any:
        if callable(function):  # a decorator without parentheses
            return cls()(function)
        return super().__new__(cls)

    def _values(self) -> dict[str, Any]:
        return {"grad_enabled": self._enabled}


class no_grad(_GradSwitch):
    """Turn off autograd's recording, in a `with` block or a decorated function.

    Results then need no gradient and keep no saved tensors alive, and a parameter may be changed
    in place. The mode belongs to the current thread.

    >>> w = flow.ones(2, requires_grad=True)
    >>> with flow.no_grad():
    ...     y = w * 2
    >>> y.requires_grad, (w * 2).requires_grad
    (False, True)
    """

    _enabled = False


class enable_grad(_GradSwitch):
    """Turn on autograd's recording in a block or a decorated function, even inside `no_grad`."""

    _enabled = True


class inference_mode(_GradSwitch):
    """The same as `no_grad`. Unlike in PyTorch, the results are ordinary tensors."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self._enabled = not mode


class set_grad_enabled(_GradSwitch):
    """Turn autograd's recording on or off: at once, or for a block or a decorated function."""

    def __init__(self, mode: bool) -> None:
        super().__init__()
        self._enabled, self._before = bool(mode), thread.modes.grad_enabled
        thread.modes.grad_enabled = self._enabled

    def __enter__(self) -> None:
        thread.modes.grad_enabled = self._before
        super().__enter__()

    def __call__(self, function: Function) -> Function:
        thread.modes.grad_enabled = self._before
        return super().__call__(function)


def is_grad_enabled() -> bool:
    """Whether this thread records ops for autograd."""
    return thread.modes.grad_enabled


class autocast(_Switch):
    """Run matmuls, convolutions and attention in 16 bits, in a block or a decorated function.

    The default dtype is float16 on "cuda" and bfloat16 on "cpu". The operands are cast for each op,
    so parameters keep their dtype. `cache_enabled` has no effect: eager mode never caches a cast.

    >>> x = flow.ones(2, 2)
    >>> with flow.autocast("cpu"):
    ...     print((x @ x).dtype, (x + x).dtype)
    miniflow.bfloat16 miniflow.float32
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        super().__init__()
        if isinstance(device_type, dtypes.dtype):
            example = f'autocast("cuda", {device_type})'
            raise TypeError(f"autocast: the device type comes before the dtype, as in {example}")
        self._device_type = devices.device(device_type).type
        dtype = dtype or (dtypes.float16 if self._device_type == "cuda" else dtypes.bfloat16)
        if enabled and dtype not in (*dtypes.HALF_FLOATS, dtypes.float32):
            raise ArgumentError(f"autocast: dtype must be float16 or bfloat16, got {dtype}")
        self._dtype = dtype if enabled and dtype is not dtypes.float32 else None

    def _values(self) -> dict[str, Any]:
        chosen = dict(thread.modes.autocast) | {self._device_type: self._dtype}
        return {"autocast": tuple(item for item in sorted(chosen.items()) if item[1])}


def autocast_dtype(device: devices.device) -> dtypes.dtype | None:
    """The 16-bit type that this thread's autocast uses on `device`, if it is on."""
    return dict(thread.modes.autocast).get(device.type)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside `autocast(device_type)`."""
    return autocast_dtype(devices.device(device_type)) is not None


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    """The 16-bit dtype that autocast is using on this device type, or its default if it is off."""
    default = autocast(device_type)._dtype
    assert default is not None
    return autocast_dtype(devices.device(device_type)) or default


_deterministic = False


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Choose kernels whose GPU results repeat bit for bit from run to run.

    Every op has such a kernel, so `warn_only` has no effect.
    """
    global _deterministic
    _deterministic = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    """Whether `use_deterministic_algorithms` is on."""
    # Plans are cached, so a functor must pass this setting to its op as an attr.
    return _deterministic
