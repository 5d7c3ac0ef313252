"""`torch.library`'s custom ops. Each becomes a Python function with its own gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from miniflow import autograd, nn
from miniflow.autograd.function import FunctionCtx
from miniflow.core.tensor import Tensor
from miniflow.mock_torch.placeholders import placeholder

__all__ = ["custom_op", "register_autograd", "register_fake"]


def _grouped_mm(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    return nn.functional.grouped_mm(input, weight, offs=offs)


# The library's definitions of these ops read tensor values, which a graph cannot do. miniflow has
# equivalent ops, and runs those instead.
_BUILT_IN = {"transformers::grouped_mm_fallback": _grouped_mm}


class CustomOp:
    """A Python function that runs as an `autograd.Function`, with a registered backward."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._function, self.default = name, function, self
        self.register_autograd(self._no_gradient)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._name in _BUILT_IN:
            return _BUILT_IN[self._name](*args, **kwargs)
        bound = inspect.signature(self._function).bind(*args, **kwargs)
        bound.apply_defaults()
        function, keywords = self._function, bound.kwargs
        setup_context = functools.partial(self._setup_context, keyword_only_inputs=keywords)

        def forward(ctx: FunctionCtx, *inputs: Any) -> Any:
            output = function(*inputs, **keywords)
            (setup_context if keywords else self._setup_context)(ctx, inputs, output=output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        return type(self._name, (autograd.Function,), methods).apply(*bound.args)  # type: ignore[attr-defined]

    def _no_gradient(self, ctx: FunctionCtx, *grads: Any) -> Any:
        raise RuntimeError(f"the custom op {self._name} has no gradient: use register_autograd")

    def register_autograd(self, backward: Any, *, setup_context: Any = None) -> None:
        """Set the op's backward, and the function that saves what the backward needs."""
        self._backward = backward
        self._setup_context = setup_context or (lambda *args, **kwargs: None)

    def register_fake(self, function: Any) -> Any:
        """Ignore the shape function: a graph finds the shapes by tracing the op's Python."""
        return function


class _Ops(SimpleNamespace):
    """`torch.ops`, or one of its namespaces. PyTorch's own ops there are placeholders."""

    def load_library(self, path: str) -> None:
        """Raise OSError, after which libraries such as torchvision skip their compiled ops."""
        raise OSError(f"torch.ops.load_library: {path} needs PyTorch's own library")

    def __getattr__(self, name: str) -> Any:
        if name in ("aten", "prims", "quantized"):
            return placeholder(f"torch.ops.{name}")
        raise AttributeError(f"torch.ops (miniflow) has no {name!r}")


OPS = _Ops()


def custom_op(name: str, fn: Any = None, /, *, mutates_args: Any, **hints: Any) -> Any:
    """Wrap `fn` as a `CustomOp`, and publish it in `torch.ops` under `name` ("namespace::op").

    The hints (`schema`, `device_types`, `tags`) are for PyTorch's dispatcher, and are ignored.
    """
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args)
    namespace, _, own_name = name.partition("::")
    op = CustomOp(name, fn)
    setattr(vars(OPS).setdefault(namespace, _Ops()), own_name, op)
    return op


def register_autograd(op: str | CustomOp, backward: Any, /, *, setup_context: Any = None) -> None:
    """Set the backward of a custom op, which is given as an object or by its name."""
    found: Any = functools.reduce(getattr, op.split("::"), OPS) if isinstance(op, str) else op
    found.register_autograd(backward, setup_context=setup_context)


def register_fake(op: object, func: Any = None, /, **options: Any) -> Any:
    """See `CustomOp.register_fake`."""
    return functools.partial(register_fake, op) if func is None else func
