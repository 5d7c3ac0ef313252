"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.composed.conv import conv_windows
from miniflow.nn.composed.windows import Sizes, padded, per_dim
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import (
    Device,
    Dtype,
    new_parameter,
    optional_parameter,
    reset_by_fan_in,
)

__all__ = ["Conv1d", "Conv2d"]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _ConvNd(Module):
    _ndim: int
    _convolve: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        name, channels = self._get_name(), (in_channels, out_channels)
        divides = groups > 0 and not any(count % groups for count in channels)
        both = f"in_channels ({in_channels}) and out_channels ({out_channels})"
        require(divides, f"{name}: groups must divide {both}, got {groups}")
        known = padding_mode in _PADDING_MODES
        require(known, f"{name}: padding_mode must be in {_PADDING_MODES}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        kernel = per_dim(f"{name}: kernel_size", kernel_size, self._ndim)
        windows = conv_windows(name, kernel, stride, padding, dilation)
        self.kernel_size, self.stride, self.dilation, widths, _ = zip(*windows)
        self.padding = padding if isinstance(padding, str) else widths
        self.padding_mode = padding_mode
        self.weight = new_parameter((out_channels, in_channels // groups, *kernel), device, dtype)
        self.register_parameter("bias", optional_parameter(bias, [out_channels], device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the filters and the bias anew, uniformly within ±1 / sqrt(fan in)."""
        reset_by_fan_in(self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        stride, padding, dilation = self.stride, self.padding, self.dilation
        if self.padding_mode != "zeros":
            windows = conv_windows(self._get_name(), self.kernel_size, stride, padding, dilation)
            input, padding = padded(input, windows, mode=self.padding_mode), "valid"
        return self._convolve(input, weight, bias, stride, padding, dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        usual = {"padding": (0,) * self._ndim, "dilation": (1,) * self._ndim, "groups": 1}
        unusual = [name for name, value in usual.items() if getattr(self, name) != value]
        return (
            f"{self.in_channels}, {self.out_channels}, "
            + settings(self, "kernel_size", "stride", *unusual)
            + ", bias=False" * (self.bias is None)
            + f", padding_mode={self.padding_mode}" * (self.padding_mode != "zeros")
        )


class Conv1d(_ConvNd):
    """A convolution with learned filters, over an input shaped (batch, channels, length)."""

    _ndim, _convolve = 1, staticmethod(F.conv1d)


class Conv2d(_ConvNd):
    """A convolution with learned filters, over an input shaped (batch, channels, height, width).

    `padding` is a number, a pair, "valid" (none) or "same" (the output keeps the input's size).

    >>> conv = nn.Conv2d(3, 8, kernel_size=3, stride=2, padding=1)
    >>> tuple(conv(flow.ones(1, 3, 32, 32)).shape)
    (1, 8, 16, 16)
    """

    _ndim, _convolve = 2, staticmethod(F.conv2d)
