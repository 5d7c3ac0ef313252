"""Layers that only change a shape."""

from __future__ import annotations

from collections.abc import Sequence

from miniflow.core.tensor import Tensor
from miniflow.nn.modules.module import Module, settings
from miniflow.nn.modules.utils import refuse_input

__all__ = ["Flatten", "Unflatten"]


class Flatten(Module):
    """Merges the dims from `start_dim` to `end_dim` into one: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        refuse_input(self, start_dim, "(x)")
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return settings(self, "start_dim", "end_dim")


class Unflatten(Module):
    """Splits one dim into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return settings(self, "dim", "unflattened_size")
