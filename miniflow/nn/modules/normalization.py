"""Layers that normalise each sample by itself."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.base.errors import require
from miniflow.base.strides import integers
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import Device, Dtype, optional_parameter, reset_affine

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm"]


class LayerNorm(Module):
    """Normalises the trailing dims to zero mean and unit variance, then scales and shifts them.

    `normalized_shape` gives the sizes of those dims, and the shape of the learned scale and shift.

    >>> y = nn.LayerNorm(2)(flow.tensor([[1.0, 3.0], [50.0, 10.0]]))
    >>> y.round().tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = tuple(integers("LayerNorm", [normalized_shape]))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        for name, wanted in ("weight", elementwise_affine), ("bias", elementwise_affine and bias):
            self.register_parameter(name, optional_parameter(wanted, shape, device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the scale to one and the shift to zero."""
        reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class RMSNorm(Module):
    """Divides the trailing dims by their root mean square, then applies a learned scale."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = tuple(integers("RMSNorm", [normalized_shape]))
        self.eps, self.elementwise_affine = eps, elementwise_affine
        weight = optional_parameter(elementwise_affine, shape, device, dtype)
        self.register_parameter("weight", weight)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the scale to one."""
        reset_affine(self.weight, None)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class GroupNorm(Module):
    """Normalises groups of channels in each sample, then applies a learned scale and shift."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: Dtype = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        divides = num_groups > 0 and num_channels % num_groups == 0
        sizes = f"num_groups={num_groups} and num_channels={num_channels}"
        require(divides, f"GroupNorm: num_groups must divide num_channels, got {sizes}")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        for name, wanted in ("weight", affine), ("bias", affine and bias):
            self.register_parameter(name, optional_parameter(wanted, [num_channels], device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the scale to one and the shift to zero."""
        reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {settings(self, 'eps', 'affine')}"
