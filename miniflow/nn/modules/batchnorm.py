"""Layers that normalise each channel over the batch."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.composed.norms import normalize_batch
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import Device, Dtype, optional_parameter, reset_affine
from miniflow.ops.creation import empty

__all__ = ["BatchNorm1d", "BatchNorm2d"]


class _BatchNorm(Module):
    """Batch norm for any rank. Its buffers change in place, so a graph's replay updates them."""

    _input_ndims: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: Dtype = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, wanted in ("weight", affine), ("bias", affine and bias):
            self.register_parameter(name, optional_parameter(wanted, [num_features], device, dtype))
        buffers = {
            "running_mean": empty(num_features, device=device, dtype=dtype),
            "running_var": empty(num_features, device=device, dtype=dtype),
            "num_batches_tracked": empty((), device=device, dtype=dtypes.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the running variance to 1 and the batch count to 0."""
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        """Reset the running statistics, and set the scale to one and the shift to zero."""
        self.reset_running_stats()
        reset_affine(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._input_ndims:
            wanted = " or ".join(map(str, self._input_ndims))
            wanted += " dims in the input, starting with (batch, channels)"
            raise ArgumentError(f"{self._get_name()}: expected {wanted}, got {input._meta}")
        mean, variance, affine = self.running_mean, self.running_var, (self.weight, self.bias)
        if not self.training and mean is not None:
            return F.batch_norm(input, mean, variance, *affine, eps=self.eps)
        if not self.track_running_stats or mean is None:
            return F.batch_norm(input, None, None, *affine, training=True, eps=self.eps)
        counter = self.num_batches_tracked
        momentum = 1 / (counter + 1).double() if self.momentum is None else self.momentum
        return normalize_batch(input, mean, variance, counter, *affine, momentum, self.eps)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self.num_batches_tracked is not None:  # many published checkpoints lack the counter
            state_dict.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        shown = settings(self, "eps", "momentum", "affine", "track_running_stats")
        return f"{self.num_features}, {shown}"


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of (batch, channels) or (batch, channels, length) over the batch.

    Training uses the batch's statistics and updates the running ones, which evaluation uses. With
    `momentum=None`, the running statistics are a plain average over all batches.
    """

    _input_ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of (batch, channels, height, width), as `BatchNorm1d` does."""

    _input_ndims = (4,)
