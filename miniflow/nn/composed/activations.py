"""Activations whose signatures differ from the ops', and dropout of whole channels."""

from __future__ import annotations

import warnings

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import empty_like, ones, zeros_like
from miniflow.ops.random import dropout

__all__ = ["dropout1d", "dropout2d", "gumbel_softmax", "log_softmax", "relu", "softmax"]


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """The rectified linear unit, max(x, 0), of each element."""
    return Tensor.relu_(input) if inplace else Tensor.relu(input)


def _implicit_dim(name: str, x: Tensor, stacklevel: int) -> int:
    """The dim that PyTorch guesses when it is given none."""
    dim = 0 if x.ndim in (0, 1, 3) else 1
    warnings.warn(f"{name}: no dim was given, so it is {dim}; pass dim=", stacklevel=stacklevel)
    return dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`, after a cast to `dtype` if that is given."""
    dim = _implicit_dim("softmax", input, _stacklevel) if dim is None else dim
    return Tensor.softmax(input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: dtypes.dtype | None = None
) -> Tensor:
    """log(softmax(input, dim)), accurate even where the softmax rounds to zero."""
    dim = _implicit_dim("log_softmax", input, _stacklevel) if dim is None else dim
    return Tensor.log_softmax(input, dim, dtype)


def gumbel_softmax(
    logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """Draw a class from `logits` differentiably: add Gumbel noise, divide by `tau`, and softmax.

    With `hard`, the result is one-hot but has the gradient of the soft result.
    """
    waits = empty_like(logits, dtype=dtypes.compute_type(logits.dtype)).exponential_()
    soft = ((logits - waits.log()) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return zeros_like(soft).scatter_(dim, soft.argmax(dim, True), 1) + (soft - soft.detach())


def _drop_channels(x: Tensor, leading: int, p: float, training: bool, inplace: bool) -> Tensor:
    shape = [size if axis < leading else 1 for axis, size in enumerate(x.shape)]
    factors = dropout(ones(shape, dtype=x.dtype, device=x.device), p, training)
    if not training or p == 0:
        return x
    return x.mul_(factors) if inplace else x * factors


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout that zeroes whole channels of (batch, channels, length) or (channels, length)."""
    require(input.ndim in (2, 3), f"dropout1d: expected 2 or 3 dims, got {input._meta}")
    return _drop_channels(input, input.ndim - 1, p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout that zeroes whole channels of an input shaped (batch, channels, ...)."""
    require(input.ndim >= 2, f"dropout2d: expected a batch and channels, got {input._meta}")
    return _drop_channels(input, 2, p, training, inplace)
