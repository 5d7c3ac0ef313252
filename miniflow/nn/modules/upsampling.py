"""`interpolate` as a layer."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.modules.module import Module, settings

__all__ = ["Upsample"]


class Upsample(Module):
    """Resizes the spatial dims of (batch, channels, ...), to `size` or by `scale_factor`."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *options)

    def extra_repr(self) -> str:
        return settings(self, "scale_factor" if self.size is None else "size", "mode")
