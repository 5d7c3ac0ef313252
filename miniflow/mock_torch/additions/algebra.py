"""The linear algebra that transformers asks for, composed from matrix products.

Gated delta networks solve small triangular systems, and `resize_token_embeddings` draws its new
rows from a multivariate normal distribution.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import miniflow as flow
from miniflow import Tensor
from miniflow.base.errors import require


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """Solve A @ X = B for X, or X @ A = B with `left=False`. Only one triangle of A is read."""
    if not left:
        return solve_triangular(A.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    fits = min(A.ndim, B.ndim) >= 2 and A.shape[-2] == A.shape[-1] == B.shape[-2]
    require(
        fits,
        f"solve_triangular: A must be square and have as many rows as B, "
        f"got A of shape {tuple(A.shape)} and B of shape {tuple(B.shape)}",
    )
    with flow.autocast(A.device.type, enabled=False):
        if upper:
            return _solve_lower(A.flip(-2, -1), B.flip(-2), unitriangular).flip(-2)
        return _solve_lower(A, B, unitriangular)


def _solve_lower(a: Tensor, b: Tensor, has_unit_diagonal: bool) -> Tensor:
    """Solve for the top half of the rows, subtract their share, and then solve for the rest."""
    if (size := a.shape[-1]) <= 1:
        return b / (flow.ones_like(a) if has_unit_diagonal else a) if size else b.clone()
    half = size // 2
    top = _solve_lower(a[..., :half, :half], b[..., :half, :], has_unit_diagonal)
    rest = b[..., half:, :] - a[..., half:, :half] @ top
    return flow.cat([top, _solve_lower(a[..., half:, half:], rest, has_unit_diagonal)], -2)


def _cholesky(matrix: Tensor) -> Tensor:
    """The lower-triangular L with L @ L.mT = matrix.

    L contains a NaN unless the matrix is positive definite.
    """
    source = matrix.detach().double()
    factor = flow.zeros_like(source)
    for i in range(source.shape[-1]):
        column = source[..., i:, i : i + 1] - factor[..., i:, :i] @ factor[..., i : i + 1, :i].mT
        factor[..., i:, i : i + 1] = column / column[..., :1, :].sqrt()
    return factor.to(matrix.dtype)


def _is_positive_definite(matrix: Tensor) -> Tensor:
    is_symmetric = matrix.isclose(matrix.mT, atol=1e-6).flatten(-2).all(-1)
    return is_symmetric & (_cholesky(matrix).diagonal(0, -2, -1) > 0).all(-1)


class MultivariateNormal:
    """A multivariate normal distribution that supports only `sample`."""

    def __init__(self, loc: Tensor, covariance_matrix: Tensor) -> None:
        self.loc, self._factor = loc, _cholesky(covariance_matrix)
        is_valid = (self._factor.diagonal(0, -2, -1) > 0).all()
        require(is_valid, "MultivariateNormal: the covariance must be positive definite")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw samples, with `sample_shape` as their leading dims."""
        shape = (*sample_shape, *flow.broadcast_shapes(self.loc.shape, self._factor.shape[:-1]))
        noise = flow.randn(*shape, 1, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc.detach() + (self._factor @ noise).squeeze(-1)


ADDITIONS: dict[str, dict[str, Any]] = {
    "torch.distributions": {"MultivariateNormal": MultivariateNormal},
    "torch.distributions.constraints": {
        "positive_definite": SimpleNamespace(check=_is_positive_definite)
    },
    "torch.distributions.multivariate_normal": {"MultivariateNormal": MultivariateNormal},
    "torch.linalg": {"solve_triangular": solve_triangular},
}
