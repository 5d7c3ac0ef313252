"""Linear layers with something after them. They are compositions, which a graph may fuse."""

from __future__ import annotations

from collections.abc import Callable

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.modes import autocast_dtype
from miniflow.core.tensor import Tensor
from miniflow.ops.activations import gelu, relu, sigmoid
from miniflow.ops.fused.elements import widened
from miniflow.ops.fused.fast_gelu_mul import fused_fast_gelu_mul
from miniflow.ops.fused.silu_mul import fused_silu_mul
from miniflow.ops.matmul import Linear, linear

__all__ = ["fused_glu", "fused_matmul_bias"]

# activation(gate) * hidden
_GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda gate, hidden: gate * hidden,
    "sigmoid": lambda gate, hidden: sigmoid(gate) * hidden,
    "relu": lambda gate, hidden: relu(gate) * hidden,
    "gelu": lambda gate, hidden: gelu(gate) * hidden,
    "fast_gelu": fused_fast_gelu_mul,
    "silu": fused_silu_mul,
}


def _check_layer(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> dtypes.dtype:
    """Returns the dtype of the layer's result."""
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
    """The dtype in which a matrix product takes `x`."""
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
        hidden, gate = linear(x, w, b).chunk(2, dim=-1)
    else:
        _check_layer(name, x, v, c)
        require(v.shape == w.shape, f"{name}: v must be shaped like w, {w._meta}, got {v._meta}")
        hidden, gate = linear(x, w, b), linear(x, v, c)
    return _GATES[activation](gate, hidden)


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
    y = alpha * Linear(dtypes.compute_type(dtype))(x, weight, None, None) + bias
    return (y if addend is None else y + beta * widened(addend)).to(dtype)
