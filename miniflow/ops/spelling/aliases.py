"""Second names that PyTorch has for some functions, mostly NumPy's, and its older spellings."""

from __future__ import annotations

import functools
from typing import Any

from miniflow.core.methods import Functor, attach
from miniflow.core.tensor import Tensor
from miniflow.ops import arithmetic, concatenation, maths, views
from miniflow.ops.composed import rearrange

__all__ = [
    "absolute", "arccos", "arcsin", "arctan", "arctan2", "clamp_", "clip", "concat", "concatenate",
    "divide", "greater", "greater_equal", "less", "less_equal", "moveaxis", "multiply", "negative",
    "newaxis", "not_equal", "relu_", "sgn", "sigmoid_", "split_with_sizes", "subtract",
    "swapaxes", "swapdims", "tanh_", "true_divide",
]  # fmt: skip


def _alias(name: str, functor: Functor) -> Functor:
    """Also attach the functor to Tensor as `name`, and its in-place method, if any, as `name_`."""
    attach(name, functor)
    if in_place := getattr(Tensor, f"{functor.__name__}_", None):
        attach(f"{name}_", in_place)
    return functor


newaxis = None
clamp_, relu_, sigmoid_, tanh_ = Tensor.clamp_, Tensor.relu_, Tensor.sigmoid_, Tensor.tanh_
split_with_sizes = _alias("split_with_sizes", concatenation.split)
concat = concatenate = concatenation.cat
swapaxes, swapdims = _alias("swapaxes", views.transpose), _alias("swapdims", views.transpose)
moveaxis = _alias("moveaxis", rearrange.movedim)
sgn = _alias("sgn", maths.sign)
clip = _alias("clip", maths.clamp)
arcsin, arccos = _alias("arcsin", maths.asin), _alias("arccos", maths.acos)
arctan, arctan2 = _alias("arctan", maths.atan), _alias("arctan2", maths.atan2)
absolute, negative = _alias("absolute", arithmetic.abs), _alias("negative", arithmetic.neg)
subtract, multiply = _alias("subtract", arithmetic.sub), _alias("multiply", arithmetic.mul)
divide, true_divide = _alias("divide", arithmetic.div), _alias("true_divide", arithmetic.div)
greater, greater_equal = _alias("greater", arithmetic.gt), _alias("greater_equal", arithmetic.ge)
less, less_equal = _alias("less", arithmetic.lt), _alias("less_equal", arithmetic.le)
not_equal = _alias("not_equal", arithmetic.ne)


def _allow_leading_factor(name: str, keyword: str, tensors: int) -> None:
    """Older optimizers write `p.add_(-lr, step)` for `p.add_(step, alpha=-lr)`."""
    plain = getattr(Tensor, name)

    @functools.wraps(plain)
    def reordering(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if len(args) > tensors and not getattr(args[0], "ndim", 0):
            return plain(self, *args[1:], **{keyword: args[0]}, **kwargs)
        return plain(self, *args, **kwargs)

    attach(name, reordering)


for _name in ("add", "add_", "sub", "sub_"):
    _allow_leading_factor(_name, "alpha", tensors=1)
for _name in ("addcmul", "addcmul_", "addcdiv", "addcdiv_"):
    _allow_leading_factor(_name, "value", tensors=2)
