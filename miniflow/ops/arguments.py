"""Helpers with which functors read and check their arguments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

from miniflow.base.errors import type_name
from miniflow.core.methods import Functor
from miniflow.core.tensor import Tensor

_OURS = {"axis": "dim", "keepdims": "keepdim"}


def require_tensor(name: str, x: object, role: str | None = None) -> None:
    """Raise TypeError unless `x` is a tensor. `role` names the argument in the message."""
    if not isinstance(x, Tensor):
        wanted = f"{role} must be" if role else "expected"
        raise TypeError(f"{name}: {wanted} a tensor, got {type_name(x)}")


def given_tensors(arguments: Sequence[Any]) -> Sequence[Tensor]:
    """The tensors of a call spelled either `f(a, b)` or `f([a, b])`."""
    is_list = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
    return arguments[0] if is_list else arguments


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether a tensor of `shape` can be expanded to `target`."""
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def is_one(alpha: float) -> bool:
    """Whether a factor can be left out. The float 1.0 cannot, as it promotes integers to floats."""
    return isinstance(alpha, int) and alpha == 1


def numpy_keywords(functor: Functor) -> Functor:
    """Let a functor take `axis=` for `dim=`, and `keepdims=` for `keepdim=`."""

    @functools.wraps(functor)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        if "axis" in kwargs or "keepdims" in kwargs:
            renamed = {ours: kwargs.pop(name) for name, ours in _OURS.items() if name in kwargs}
            return functor(*args, **kwargs, **renamed)
        return functor(*args, **kwargs)

    return cast(Functor, renaming)
