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
    """Zero mean and unit variance over the trailing dims, then a learned scale and shift."""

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
        reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class RMSNorm(Module):
    """Unit mean square over the trailing dims, then a learned scale."""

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
        reset_affine(self.weight, None)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {settings(self, 'eps', 'elementwise_affine')}"


class GroupNorm(Module):
    """Zero mean and unit variance over groups of channels, then a learned scale and shift."""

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
        require(divides, f"GroupNorm: {num_channels} channels do not make {num_groups} groups")
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        for name, wanted in ("weight", affine), ("bias", affine and bias):
            self.register_parameter(name, optional_parameter(wanted, [num_channels], device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {settings(self, 'eps', 'affine')}"
