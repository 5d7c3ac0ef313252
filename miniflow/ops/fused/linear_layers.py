"""Linear layers followed by a gate or a scaled sum, which runs as the product's epilogue."""

from __future__ import annotations

import functools

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.modes import autocast_dtype
from miniflow.core.tensor import Tensor
from miniflow.ops.fused.linear_epilogue import linear_with_epilogue
from miniflow.ops.matmul import Linear, linear
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, apply

__all__ = ["fused_glu", "fused_matmul_bias"]


def _gated(activation: str, hidden: Expr, gate: Expr) -> Expr:
    """The gate of `fused_glu`, in one variant for each activation."""
    return (gate if activation == "none" else apply(activation, gate)) * hidden


_GATES = {
    activation: Formula("fused_glu", functools.partial(_gated, activation))
    for activation in ("none", "sigmoid", "relu", "gelu", "fast_gelu", "silu")
}
_SCALED = Formula("fused_matmul_bias", lambda bias, alpha, z: alpha * z + bias, Result.FIRST)
_SCALED_AND_ADDED = Formula(
    "fused_matmul_bias",
    lambda bias, alpha, addend, beta, z: alpha * z + bias + beta * addend,
    Result.FIRST,
)


def _check_layer(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> dtypes.dtype:
    """Check the arguments of a linear layer, and return the dtype of its result."""
    given = (x, weight) if bias is None else (x, weight, bias)
    if not all(isinstance(t, Tensor) for t in given):
        raise TypeError(f"{name}: expected tensors, got {[type(t).__name__ for t in given]}")
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:]
    fits = fits and (bias is None or bias.shape == weight.shape[:1])
    dtype = _cast_dtype(x)
    if not (fits and dtype.is_floating_point and all(_cast_dtype(t) is dtype for t in given)):
        wanted = "an input [..., k], a weight [n, k] and a bias [n] of one floating dtype"
        raise ArgumentError(f"{name}: expected {wanted}, got {[t._meta for t in given]}")
    return dtype


def _cast_dtype(x: Tensor) -> dtypes.dtype:
    """The dtype that `x` has as the operand of a matrix product, after any autocast."""
    is_castable = x.dtype is dtypes.float32 or x.dtype in dtypes.HALF_FLOATS
    return (is_castable and autocast_dtype(x.device)) or x.dtype


def fused_glu(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    v: Tensor | None = None,
    c: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """linear(x, w, b) * activation(linear(x, v, c)).

    Without `v`, the second halves of `w` and `b` make the gate.
    """
    name = "fused_glu"
    if activation not in _GATES:
        raise ArgumentError(f"{name}: activation must be one of {list(_GATES)}, got {activation!r}")
    paired = (c is not None) == (v is not None and b is not None)
    require(paired, f"{name}: expected c exactly when there are both v and b")
    _check_layer(name, x, w, b)
    require(x.ndim >= 2, f"{name}: x must have at least 2 dims, got {x._meta}")
    if v is None:
        require(len(w) % 2 == 0, f"{name}: without v, w needs an even row count, got {w._meta}")
        return linear_with_epilogue(_GATES[activation], (x, w, b), chunks=2)
    _check_layer(name, x, v, c)
    require(v.shape == w.shape, f"{name}: v must be shaped like w, {w._meta}, got {v._meta}")
    return linear_with_epilogue(_GATES[activation], (x, v, c), linear(x, w, b))


def fused_matmul_bias(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    _add_to_output: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
) -> Tensor:
    """alpha * x @ weight.T + bias + beta * _add_to_output."""
    name, addend = "fused_matmul_bias", _add_to_output
    if bias is None or not isinstance(addend, Tensor | None):
        raise TypeError(f"{name}: bias must be a tensor, and _add_to_output a tensor or None")
    dtype, shape = _check_layer(name, x, weight, bias), (*x.shape[:-1], len(weight))
    if addend is not None and (addend.shape != shape or _cast_dtype(addend) is not dtype):
        raise ArgumentError(f"{name}: _add_to_output must be {dtype} {shape}, got {addend._meta}")
    if x.ndim == 1:
        addend = None if addend is None else addend.unsqueeze(0)
        return fused_matmul_bias(x.unsqueeze(0), weight, bias, addend, alpha, beta).squeeze(0)
    if alpha == 1 and (addend is None or beta == 1):
        return Linear()(x, weight, bias, addend)  # all in the product's epilogue
    others = (bias.to(dtype), alpha, *(() if addend is None else (addend.to(dtype), beta)))
    epilogue, wide = _SCALED if addend is None else _SCALED_AND_ADDED, dtypes.compute_type(dtype)
    return linear_with_epilogue(epilogue, (x, weight, None), *others, dtype=wide)
