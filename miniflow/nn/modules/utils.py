"""Helpers for the layers' constructors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from miniflow.base import devices, dtypes
from miniflow.core.tensor import Tensor
from miniflow.nn import init
from miniflow.nn.parameter import Parameter
from miniflow.ops.creation import empty

Device: TypeAlias = "devices.DeviceLike | None"
Dtype: TypeAlias = dtypes.dtype | None


def new_parameter(shape: Sequence[int], device: Device, dtype: Dtype) -> Parameter:
    """An uninitialized parameter, for `reset_parameters` to fill."""
    if any(isinstance(size, float) for size in shape):
        raise TypeError(f"a layer's sizes must be integers, got {tuple(shape)}: divide with //")
    return Parameter(empty(shape, device=device, dtype=dtype))


def optional_parameter(
    wanted: bool, shape: Sequence[int], device: Device, dtype: Dtype
) -> Parameter | None:
    return new_parameter(shape, device, dtype) if wanted else None


def reset_by_fan_in(weight: Parameter, bias: Parameter | None) -> None:
    """PyTorch's default for linear and convolution layers: uniform within ±1 / sqrt(fan in)."""
    bound = 1 / math.sqrt(math.prod(weight.shape[1:]) or math.inf)
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)


def reset_affine(weight: Parameter | None, bias: Parameter | None) -> None:
    """Set a norm's scale to one and its shift to zero."""
    if weight is not None:
        init.ones_(weight)
    if bias is not None:
        init.zeros_(bias)


def refuse_input(layer: object, setting: object, call: str) -> None:
    """Catch `nn.ReLU(x)`, which would otherwise take the input for a setting."""
    if isinstance(setting, Tensor) and setting.ndim:
        name = type(layer).__name__
        raise TypeError(
            f"{name}'s constructor takes settings, but got an input tensor: "
            f"make the layer first and then call it, as in nn.{name}(){call}"
        )


def _pair(x: Any) -> tuple[Any, ...]:
    """Vision models import this from PyTorch's file of the same name."""
    return tuple(x) if isinstance(x, Sequence) else (x, x)
