"""Layers that zero part of their input while training."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import refuse_input

__all__ = ["Dropout", "Dropout1d", "Dropout2d"]


class _DropoutNd(Module):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        if isinstance(p, Tensor) and p.numel() != 1:  # a single element can be a probability
            refuse_input(self, p, "(x)")
        require(0 <= p <= 1, f"{self._get_name()}: the probability must be in [0, 1], got {p}")
        self.p, self.inplace = p, inplace

    def extra_repr(self) -> str:
        return settings(self, "p", "inplace")


class Dropout(_DropoutNd):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).

    >>> dropout, x = nn.Dropout(0.5), flow.ones(100)
    >>> sorted(set(dropout(x).tolist()))
    [0.0, 2.0]
    >>> dropout.eval()(x).equal(x)
    True
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_DropoutNd):
    """Dropout that zeroes whole channels of an input shaped (batch, channels, length)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_DropoutNd):
    """Dropout that zeroes whole channels of an input shaped (batch, channels, height, width)."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)
