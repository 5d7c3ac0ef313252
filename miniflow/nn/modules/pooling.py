"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.composed.windows import Sizes
from miniflow.nn.modules.module import Module, settings

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AvgPool1d", "AvgPool2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


class _MaxPoolNd(Module):
    _pool: Callable[..., Any]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return self._pool(input, *window, self.ceil_mode, self.return_indices)

    def extra_repr(self) -> str:
        return settings(self, "kernel_size", "stride", "padding", "dilation", "ceil_mode")


class _AvgPoolNd(Module):
    _pool: Callable[..., Tensor]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return self._pool(input, *window, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        return settings(self, "kernel_size", "stride", "padding")


class _AdaptivePoolNd(Module):
    _pool: Callable[..., Tensor]

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(input, self.output_size)

    def extra_repr(self) -> str:
        return settings(self, "output_size")


class _AdaptiveMaxPoolNd(_AdaptivePoolNd):
    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices

    def forward(self, input: Tensor) -> Tensor:
        return self._pool(input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPoolNd):
    """Slides a window over the last dim, and takes the maximum at each position."""

    _pool = staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPoolNd):
    """Slides a window over the last two dims, and takes the maximum at each position."""

    _pool = staticmethod(F.max_pool2d)


class AvgPool1d(_AvgPoolNd):
    """Slides a window over the last dim, and takes the mean at each position."""

    _pool = staticmethod(F.avg_pool1d)


class AvgPool2d(_AvgPoolNd):
    """Slides a window over the last two dims, and takes the mean at each position."""

    _pool = staticmethod(F.avg_pool2d)


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Cuts the last dim into `output_size` bins, and takes the maximum of each bin."""

    _pool = staticmethod(F.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Cuts the last two dims into `output_size` bins, and takes the maximum of each bin."""

    _pool = staticmethod(F.adaptive_max_pool2d)


class AdaptiveAvgPool1d(_AdaptivePoolNd):
    """Cuts the last dim into `output_size` bins, and takes the mean of each bin."""

    _pool = staticmethod(F.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptivePoolNd):
    """Cuts the last two dims into `output_size` bins, and takes the mean of each bin."""

    _pool = staticmethod(F.adaptive_avg_pool2d)
