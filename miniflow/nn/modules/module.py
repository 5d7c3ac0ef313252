"""Module. Its members are in tree.py, its state dict in state.py and its hooks in hooks.py."""

from __future__ import annotations

import builtins
import itertools
import textwrap
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

from miniflow.autograd.hooks import RemovableHandle
from miniflow.base import devices, dtypes
from miniflow.core.modes import no_grad, thread
from miniflow.core.tensor import Tensor
from miniflow.nn.modules.hooks import ForwardHook, Hook, Hooks, add_hook, call_with_hooks
from miniflow.nn.modules.state import Stateful
from miniflow.ops.convert import memory_format, parse_to_arguments, preserve_format
from miniflow.ops.creation import empty
from miniflow.ops.dlpack import refuse_foreign

__all__ = ["Module"]


def _missing_forward(self: Module, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{self._get_name()} must define forward()")


class Module(Stateful):
    """A layer or a model. Assign parameters and modules in `__init__`, and define `forward`."""

    forward: Callable[..., Any] = _missing_forward

    def __init__(self) -> None:
        super().__init__()
        self.training = True
        self._ever_hooked = False  # so that an ordinary call tests one flag
        self._forward_pre_hooks: Hooks = OrderedDict()
        self._forward_hooks: Hooks = OrderedDict()
        self._backward_pre_hooks: Hooks = OrderedDict()
        self._backward_hooks: Hooks = OrderedDict()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := thread.modes.tracer) is not None:
            tracer.watch(self)
        try:
            if self._ever_hooked:
                return call_with_hooks(self, args, kwargs)
            return self.forward(*args, **kwargs)
        except AttributeError:
            refuse_foreign(self._get_name(), (*args, *kwargs.values()))
            raise

    def _add_call_hook(self, hooks: Hooks, hook: Any, prepend: bool) -> RemovableHandle:
        self._ever_hooked = True
        return add_hook(hooks, hook, prepend)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` runs before `forward`, and may return other arguments."""
        return self._add_call_hook(self._forward_pre_hooks, ForwardHook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """`hook(module, args, output)` runs after `forward`, and may return another output."""
        entry = ForwardHook(hook, with_kwargs, always_call)
        return self._add_call_hook(self._forward_hooks, entry, prepend)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return other gradients for the outputs."""
        return self._add_call_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return others for the positional inputs."""
        return self._add_call_hook(self._backward_hooks, hook, prepend)

    def apply(self, fn: Callable[[Any], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and below. Dropout and batch norm read it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be a bool, got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Have autograd compute the parameters' gradients or, with False, freeze them."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the parameters' gradients, or fill them with zeros."""
        for parameter in self.parameters():
            grad = parameter.grad
            parameter.grad = None if set_to_none or grad is None else grad.detach().zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Convert every tensor. A Parameter stays the same object, so ties and optimizers hold."""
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
        """Move to a device without the values."""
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
        """What `repr` shows of the module's own settings."""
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
    """Some attributes, as `extra_repr` shows them."""
    return ", ".join(f"{name}={getattr(module, name)}" for name in names)
