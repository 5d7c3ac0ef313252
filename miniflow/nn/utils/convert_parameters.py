"""A model's parameters as one vector, and back."""

from __future__ import annotations

from collections.abc import Iterable

from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import cat

__all__ = ["parameters_to_vector", "vector_to_parameters"]


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """Flatten the parameters, and concatenate them into one vector."""
    return cat([p.reshape(-1) for p in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copy the pieces of a vector from `parameters_to_vector` into the parameters."""
    listed = list(parameters)
    for p, piece in zip(listed, vec.detach().split([p.numel() for p in listed])):
        p.detach().copy_(piece.view(p.shape))
