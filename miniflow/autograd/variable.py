"""`Variable`, from the days before PyTorch's tensors had gradients of their own."""

from __future__ import annotations

from miniflow.base.errors import type_name
from miniflow.core.tensor import Tensor


class _VariableType(type):
    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable: expected a tensor, got {type_name(data)}")
        return data.detach().requires_grad_(requires_grad)

    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor)


class Variable(metaclass=_VariableType):
    """`Variable(x)` returns a leaf tensor that shares the memory of x.

    `isinstance(x, Variable)` is true of every tensor.
    """
