"""The dense layer."""

from __future__ import annotations

from typing import Any

from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import (
    Device,
    Dtype,
    new_parameter,
    optional_parameter,
    reset_by_fan_in,
)

__all__ = ["Identity", "Linear"]


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Linear(Module):
    """A fully connected layer, which computes `input @ weight.T + bias` over the last dim.

    >>> layer = nn.Linear(4, 2)
    >>> tuple(layer.weight.shape), tuple(layer(flow.ones(3, 4)).shape)
    ((2, 4), (3, 2))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter((out_features, in_features), device, dtype)
        self.register_parameter("bias", optional_parameter(bias, [out_features], device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias anew, uniformly within ±1 / sqrt(in_features)."""
        reset_by_fan_in(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{settings(self, 'in_features', 'out_features')}, bias={self.bias is not None}"
