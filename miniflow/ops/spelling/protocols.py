"""Python's protocols for a tensor: iteration, `in`, unary `+` and the reflected `@`."""

from __future__ import annotations

from collections.abc import Iterator

from miniflow.core.methods import method
from miniflow.core.tensor import Operand, Tensor

__all__: list[str] = []


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self.ndim:
        raise TypeError("iteration over a 0-d tensor")
    return iter(self.unbind(0))


@method
def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0)


@method
def __contains__(self: Tensor, element: Operand) -> bool:
    return bool(self.eq(element).any())


@method
def __pos__(self: Tensor) -> Tensor:
    return self


@method
def __rmatmul__(self: Tensor, other: Tensor) -> Tensor:
    return other.matmul(self) if isinstance(other, Tensor) else NotImplemented
