"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

import copy
from typing import Any, Self

from miniflow.base.errors import type_name
from miniflow.core.tensor import Tensor, own_attributes
from miniflow.ops.creation import empty

__all__ = ["Buffer", "Parameter"]


class _Alias(Tensor):
    """A leaf that shares another tensor's memory."""

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        if not (data is None or isinstance(data, Tensor)):
            got = f"got {type_name(data)}: convert it with miniflow.tensor(data)"
            raise TypeError(f"{cls.__name__}: data must be a tensor, {got}")
        self = object.__new__(cls)
        self.data = empty(0) if data is None else data
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = _Alias.__new__(type(self), self.detach().clone())
        vars(new).update(copy.deepcopy(own_attributes(self), memo))
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = own_attributes(self) | {"_requires_grad": self.requires_grad}
        return _Alias.__new__, (type(self), self.detach()), state


class Parameter(_Alias):
    """A trainable tensor. Assigning one to a module's attribute adds it to `parameters()`.

    A Parameter shares the memory of `data`, and by default requires a gradient.

    >>> module = nn.Module()
    >>> module.scale = nn.Parameter(flow.ones(3))
    >>> [(name, p.requires_grad) for name, p in module.named_parameters()]
    [('scale', True)]
    """

    # `requires_grad` is set here and not in __init__, since subclasses written for PyTorch pass it
    # to __new__.
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True, **fields: Any) -> Self:
        # Libraries copy a parameter with `Parameter(data, **vars(old))`, and `vars` includes
        # Tensor's private fields. Those are ignored.
        if unknown := fields.keys() - Tensor.__annotations__.keys():
            raise TypeError(f"Parameter: unexpected arguments {sorted(unknown)}")
        return super().__new__(cls, data).requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(_Alias):
    """A tensor that is not trained. Assigning one to a module calls `register_buffer`."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
