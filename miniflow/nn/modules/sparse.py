"""The embedding layer."""

from __future__ import annotations

from typing import Any, Self

from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn import init
from miniflow.nn.composed.lookup import refuse_embedding_options
from miniflow.nn.modules.module import Module
from miniflow.nn.modules.utils import Device, Dtype, new_parameter
from miniflow.nn.parameter import Parameter

__all__ = ["Embedding"]


class Embedding(Module):
    """A table with one learned vector for each integer id, such as each token of a vocabulary.

    The row `padding_idx` starts as zeros and gets no gradient.

    >>> table = nn.Embedding(10, 4)
    >>> tuple(table(flow.tensor([[1, 2, 9]])).shape)
    (1, 3, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Device = None,
        dtype: Dtype = None,
    ) -> None:
        super().__init__()
        refuse_embedding_options(max_norm, scale_grad_by_freq, sparse)
        if padding_idx is not None:
            fits = -num_embeddings <= padding_idx < num_embeddings
            require(fits, f"Embedding: padding_idx {padding_idx} is not in {num_embeddings} rows")
            padding_idx %= num_embeddings
        shape = self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            self.weight = new_parameter(shape, device, dtype).requires_grad_(not _freeze)
            self.reset_parameters()
        else:
            require(_weight.shape == shape, f"Embedding: expected {shape}, got {_weight._meta}")
            self.weight = Parameter(_weight, requires_grad=not _freeze)

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None, **options: Any
    ) -> Self:
        """Make a table whose weight shares the memory of `embeddings`, a (rows, width) matrix."""
        require(embeddings.ndim == 2, f"Embedding: expected a matrix, got {embeddings._meta}")
        rows, width = embeddings.shape
        return cls(rows, width, padding_idx, _weight=embeddings, _freeze=freeze, **options)

    def reset_parameters(self) -> None:
        """Draw the rows anew from the standard normal, and zero the row `padding_idx`."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
