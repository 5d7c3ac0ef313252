"""Module, the base class of layers and models.

Three files beside this one hold its parts: tree.py registers parameters, buffers and children,
state.py saves and loads state dicts, and hooks.py runs the hooks.
"""

from __future__ import annotations

import builtins
import itertools
import textwrap
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from miniflow.autograd.hooks import RemovableHandle
from miniflow.base import devices, dtypes
from miniflow.base.tracebacks import hide_engine_frames
from miniflow.core.modes import no_grad, thread
from miniflow.core.tensor import Tensor
from miniflow.nn.modules.hooks import ForwardHook, Hook, Hooks, add_hook, call_with_hooks
from miniflow.nn.modules.state import Stateful
from miniflow.ops.convert import memory_format, parse_to_arguments, preserve_format
from miniflow.ops.creation import empty
from miniflow.ops.dlpack import refuse_foreign

__all__ = ["Module"]


def _missing_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    """Compute the module's result. A subclass defines this method, and users call `module(x)`."""
    raise NotImplementedError(f"{self._get_name()} {self._without_forward}")


class Module(Stateful):
    """The base class of layers and models.

    A subclass calls `super().__init__()`, assigns its parameters and child modules as attributes,
    and defines `forward`. Calling the module runs `forward`, with any hooks around it.

    >>> class Residual(nn.Module):
    ...     def __init__(self, width):
    ...         super().__init__()
    ...         self.inner = nn.Linear(width, width)
    ...     def forward(self, x):
    ...         return x + self.inner(x)
    >>> model = Residual(4)
    >>> [name for name, _ in model.named_parameters()]
    ['inner.weight', 'inner.bias']
    >>> tuple(model(flow.ones(2, 4)).shape)
    (2, 4)
    """

    forward: Callable[..., Any] = _missing_forward
    _without_forward = "must define forward() before it can be called"  # ends that error's message

    def __init__(self) -> None:
        super().__init__()
        self.training = True
        self._ever_hooked = False  # a call without hooks tests this flag, not four dicts
        self._forward_pre_hooks: Hooks = OrderedDict()
        self._forward_hooks: Hooks = OrderedDict()
        self._backward_pre_hooks: Hooks = OrderedDict()
        self._backward_hooks: Hooks = OrderedDict()
        if thread.modes.tracer or thread.modes.compiled_part:
            self._is_temporary = True  # made inside a compiled call, so perhaps anew on each call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        modes = thread.modes
        if modes.tracer is not None:
            modes.tracer.watch(self)
        elif modes.compiled_part is not None and (compiled := modes.compiled_part(self)):
            return compiled(*args, **kwargs)
        try:
            if self._ever_hooked:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)
        except Exception as error:
            hide_engine_frames(error)
            if isinstance(error, AttributeError):
                refuse_foreign(self._get_name(), (*args, *kwargs.values()))
            raise

    # A module that is compiled by itself is entered here, since a subclass's own `__call__` has
    # already run by then.
    _plain_call = staticmethod(__call__)

    def _add_call_hook(self, hooks: Hooks, hook: Any, prepend: bool) -> RemovableHandle:
        self._ever_hooked = True
        return add_hook(hooks, hook, prepend)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Call `hook(module, args)` before each `forward`. The hook may return new arguments."""
        return self._add_call_hook(self._forward_pre_hooks, ForwardHook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Call `hook(module, args, output)` after each `forward`. It may return a new output."""
        entry = ForwardHook(hook, with_kwargs, always_call)
        return self._add_call_hook(self._forward_hooks, entry, prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_output)` in backward. It may return a new `grad_output`."""
        return self._add_call_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(module, grad_input, grad_output)` once backward has passed this module.

        `grad_input` holds the gradients of the positional inputs. The hook may return new ones.
        """
        return self._add_call_hook(self._backward_hooks, hook, prepend)

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on this module and on every module below it, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all below it. Dropout and batch norm read the flag."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be a bool, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode. This is `train(False)`, and does not turn gradients off."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have autograd compute the parameters' gradients or, with False, freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set each parameter's gradient to None or, with `set_to_none=False`, to zeros."""
        for parameter in self.parameters():
            grad = parameter.grad
            parameter.grad = None if set_to_none or grad is None else grad.detach().zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Replace each parameter, gradient and buffer by `fn` of it.

        A Parameter stays the same object, so tied weights stay tied and optimizers stay valid.
        """
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self.parameters(recurse=False):
                if (converted := fn(parameter)) is not parameter:
                    parameter.data = converted
                    parameter.grad = None if parameter.grad is None else fn(parameter.grad)
        for name, buffer in self._buffers.items():
            self._buffers[name] = None if buffer is None else fn(buffer)
        return self

    def to(
        self,
        *args: Any,
        device: devices.DeviceLike | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        memory_format: memory_format = preserve_format,
    ) -> Self:
        """Move parameters and buffers to a device, and cast the floating ones, in place."""
        named = tuple(arg for arg in args if not isinstance(arg, bool))
        device, dtype = parse_to_arguments(named, device, dtype)
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"Module.to: expected a floating dtype, got {dtype}")

        def convert(x: Tensor) -> Tensor:
            layout = memory_format if x.ndim == 4 else preserve_format
            return x.to(device, dtype if x.is_floating_point() else None, memory_format=layout)

        return self._apply(convert)

    def to_empty(self, *, device: devices.DeviceLike | None, recurse: bool = True) -> Self:
        """Give each parameter and buffer uninitialized memory on `device`, copying no values."""
        return self._apply(
            lambda x: empty(x.shape, dtype=x.dtype, device=x.device if device is None else device),
            recurse,
        )

    def cpu(self) -> Self:
        """Move parameters and buffers to the CPU, in place."""
        return self._apply(lambda x: x.cpu())

    def cuda(self, device: devices.DeviceLike | None = None) -> Self:
        """Move parameters and buffers to a GPU, in place."""
        return self._apply(lambda x: x.cuda(device))

    def _cast_floats(self, dtype: dtypes.dtype) -> Self:
        return self._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def float(self) -> Self:
        """Cast the floating parameters and buffers to float32, in place."""
        return self._cast_floats(dtypes.float32)

    def double(self) -> Self:
        """Cast the floating parameters and buffers to float64, in place."""
        return self._cast_floats(dtypes.float64)

    def half(self) -> Self:
        """Cast the floating parameters and buffers to float16, in place."""
        return self._cast_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        """Cast the floating parameters and buffers to bfloat16, in place."""
        return self._cast_floats(dtypes.bfloat16)

    def type(self, dst_type: dtypes.dtype) -> Self:
        """Cast every parameter and buffer, integer ones included."""
        return self._apply(lambda x: x.to(dtype=dst_type))

    def _get_name(self) -> str:
        return builtins.type(self).__name__

    def extra_repr(self) -> str:
        """The module's own settings, as text for `repr`. A subclass may override this."""
        return ""

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        own, children = self.extra_repr().splitlines(), self._child_lines()
        if len(own) <= 1 and not children:
            return f"{self._get_name()}({''.join(own)})"
        body = textwrap.indent("\n".join(itertools.chain(own, children)), "  ")
        return f"{self._get_name()}(\n{body}\n)"


def settings(module: Module, *names: str) -> str:
    """Format the named attributes as `name=value` pairs, for `extra_repr`."""
    return ", ".join(f"{name}={getattr(module, name)}" for name in names)
