"""Lets the files in ops/ add methods to Tensor, so that Tensor need not import any op.

A functor is an op's public function. Attaching it to TensorMethods, the base class of Tensor, makes
`flow.exp(x)` available as `x.exp()` too. Editors and type checkers cannot see attached methods, so
they read methods.pyi instead, which `make stubs` writes.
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
    """A decorator that also makes a functor a method of Tensor, under the same name."""
    attach(functor.__name__, functor)
    return functor
