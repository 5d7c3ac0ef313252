"""The per-thread switches that dispatch reads: grad mode, autocast and the interpreter."""

from __future__ import annotations

import contextlib
import functools
import inspect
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
# Told of each op that has run or been traced: its call, operands, outputs and autograd node.
Observer: TypeAlias = "Callable[[Call, Sequence[Any], Sequence[Any], Node | None], None]"


class Modes:
    __slots__ = ("autocast", "grad_enabled", "node_in_backward", "observers", "profiler", "tracer")

    def __init__(self) -> None:
        self.grad_enabled = True
        self.autocast: Autocast = ()
        self.tracer: Tracer | None = None
        self.profiler: Profiler | None = None
        self.observers: tuple[Observer, ...] = ()
        self.node_in_backward: Node | None = None  # whose gradient is running, for observers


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
    """A mode as users set it: a context manager that is also a decorator."""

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
    """Record nothing for autograd."""

    _enabled = False


class enable_grad(_GradSwitch):
    """Record for autograd, even inside `no_grad`."""

    _enabled = True


class inference_mode(_GradSwitch):
    """The same as `no_grad`. Its results are ordinary tensors."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self._enabled = not mode


class set_grad_enabled(_GradSwitch):
    """Turn recording on or off: at once when called, or for a block or a decorated function."""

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
    """Run matmuls and attention in 16 bits: by default float16 on cuda and bfloat16 on the cpu.

    `cache_enabled` is accepted for PyTorch's sake; casts are never cached in eager mode.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        super().__init__()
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
    """The 16-bit type that autocast uses there now, or else would use by default."""
    default = autocast(device_type)._dtype
    assert default is not None
    return autocast_dtype(devices.device(device_type)) or default


_deterministic = False


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make GPU runs repeat bit for bit. Every op can, so there is nothing to warn of."""
    global _deterministic
    _deterministic = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    """Functors pass this on as an attr, since plans are cached."""
    return _deterministic
