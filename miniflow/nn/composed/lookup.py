"""The embedding lookup, with PyTorch's signature."""

from __future__ import annotations

from miniflow.core.tensor import Tensor
from miniflow.ops import embedding as lookup

__all__ = ["embedding"]


def refuse_embedding_options(
    max_norm: float | None, scale_grad_by_freq: bool, sparse: bool
) -> None:
    if max_norm is not None or scale_grad_by_freq or sparse:
        option = "sparse" if sparse else "scale_grad_by_freq" if scale_grad_by_freq else "max_norm"
        raise NotImplementedError(f"embedding: {option} is not supported")


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up a row of `weight` for each id in `input`. The row `padding_idx` gets no gradient.

    >>> weight = flow.tensor([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])
    >>> F.embedding(flow.tensor([2, 0]), weight).tolist()
    [[4.0, 5.0], [0.0, 1.0]]
    """
    refuse_embedding_options(max_norm, scale_grad_by_freq, sparse)
    return lookup.embedding(input, weight, padding_idx)
