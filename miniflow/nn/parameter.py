"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

import copy
from typing import Any, Self

from miniflow.core.tensor import Tensor
from miniflow.ops.creation import empty

__all__ = ["Buffer", "Parameter"]


class _Alias(Tensor):
    """A leaf that shares another tensor's memory."""

    def __new__(cls, data: Tensor | None = None, *args: Any, **kwargs: Any) -> Self:
        self = object.__new__(cls)
        self.data = empty(0) if data is None else data
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        new = memo[id(self)] = _Alias.__new__(type(self), self.detach().clone())
        vars(new).update(copy.deepcopy(self._own_attributes(), memo))
        return new.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self._own_attributes() | {"_requires_grad": self.requires_grad}
        return _Alias.__new__, (type(self), self.detach()), state

    def _own_attributes(self) -> dict[str, Any]:
        """What the user set on the tensor, as opposed to its memory and history."""
        return {name: x for name, x in vars(self).items() if name not in Tensor.__annotations__}


class Parameter(_Alias):
    """A trainable tensor."""

    # Not in __init__, since a subclass passes its own choice to __new__, as in PyTorch.
    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True, **fields: Any) -> Self:
        # Libraries remake a parameter from `vars` of another, which holds the engine's fields here.
        if unknown := fields.keys() - Tensor.__annotations__.keys():
            raise TypeError(f"Parameter: unexpected arguments {sorted(unknown)}")
        return super().__new__(cls, data).requires_grad_(requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(_Alias):
    """State that is not trained. Assigning one is the same as calling `register_buffer`."""

    def __init__(self, data: Tensor | None = None, *, persistent: bool = True) -> None:
        self.persistent = persistent
