"""Activation functions as layers. ops/activations.py says what each computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Never

from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn import init
from miniflow.nn.modules.module import Module
from miniflow.nn.modules.utils import Device, Dtype, new_parameter, refuse_input

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax",
    "Softplus", "Softsign", "Tanh",
]  # fmt: skip


class _Activation(Module):
    """A layer that calls `_function` on its input, followed by the options given to `_keep`."""

    _function: Callable[..., Tensor]
    _option_names: tuple[str, ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_function" in vars(cls):
            # The layer shares the function's description, but not its example.
            cls.__doc__ = (cls._function.__doc__ or "").partition(">>>")[0].rstrip()

    def __init__(self, *args: Never) -> None:
        super().__init__()
        if args:  # they are taken only to explain the mistake in `nn.Sigmoid(x)`
            refuse_input(self, args[0], "(x)")
            raise TypeError(f"{self._get_name()}'s constructor takes no arguments, got {len(args)}")

    def _keep(self, **options: Any) -> None:
        vars(self).update(options, _option_names=tuple(options))

    def forward(self, input: Tensor) -> Tensor:
        return self._function(input, *[getattr(self, name) for name in self._option_names])

    def extra_repr(self) -> str:
        options = ((name, getattr(self, name)) for name in self._option_names)
        return ", ".join(f"{name}={value!r}" for name, value in options if value is not False)


class _InPlace(_Activation):
    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        refuse_input(self, inplace, "(x)")
        self._keep(inplace=inplace)


class _AlongDim(_Activation):
    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        refuse_input(self, dim, "(x)")
        self._keep(dim=dim)


class Sigmoid(_Activation):
    _function = staticmethod(F.sigmoid)


class Tanh(_Activation):
    _function = staticmethod(F.tanh)


class LogSigmoid(_Activation):
    _function = staticmethod(F.logsigmoid)


class Softsign(_Activation):
    _function = staticmethod(F.softsign)


class ReLU(_InPlace):
    _function = staticmethod(F.relu)


class ReLU6(_InPlace):
    _function = staticmethod(F.relu6)


class SiLU(_InPlace):
    _function = staticmethod(F.silu)


class SELU(_InPlace):
    _function = staticmethod(F.selu)


class Mish(_InPlace):
    _function = staticmethod(F.mish)


class Hardsigmoid(_InPlace):
    _function = staticmethod(F.hardsigmoid)


class Hardswish(_InPlace):
    _function = staticmethod(F.hardswish)


class Softmax(_AlongDim):
    _function = staticmethod(F.softmax)


class LogSoftmax(_AlongDim):
    _function = staticmethod(F.log_softmax)


class GELU(_Activation):
    _function = staticmethod(F.gelu)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self._keep(approximate=approximate)


class GLU(_Activation):
    _function = staticmethod(F.glu)

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self._keep(dim=dim)


class LeakyReLU(_Activation):
    _function = staticmethod(F.leaky_relu)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self._keep(negative_slope=negative_slope, inplace=inplace)


class ELU(_Activation):
    _function = staticmethod(F.elu)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self._keep(alpha=alpha, inplace=inplace)


class CELU(_Activation):
    _function = staticmethod(F.celu)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self._keep(alpha=alpha, inplace=inplace)


class Softplus(_Activation):
    _function = staticmethod(F.softplus)

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self._keep(beta=beta, threshold=threshold)


class Hardtanh(_Activation):
    _function = staticmethod(F.hardtanh)

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self._keep(min_val=min_val, max_val=max_val, inplace=inplace)


class PReLU(Module):
    """A leaky ReLU that learns its negative slope, either a single one or one per channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter([num_parameters], device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set every slope to `init`."""
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
