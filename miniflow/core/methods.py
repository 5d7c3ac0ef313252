"""Tensor knows no ops: the files in ops/ attach their functors to this base class of it.

Editors and type checkers read methods.pyi instead, which `make stubs` writes.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Functor = TypeVar("Functor", bound=Callable[..., Any])


class TensorMethods:
    pass


def attach(name: str, functor: Any) -> None:
    """Make `functor(tensor, ...)`, or a property, available as `tensor.name`."""
    setattr(TensorMethods, name, functor)


def method(functor: Functor) -> Functor:
    """Attach a functor under its own name."""
    attach(functor.__name__, functor)
    return functor
