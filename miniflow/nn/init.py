"""Initializers. Each fills a tensor in place, outside autograd, and returns the tensor."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.protocols import ModuleBase
from miniflow.core.tensor import Tensor
from miniflow.ops.generator import Generator
from miniflow.ops.random import rand, randn

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_",
    "normal_", "ones_", "orthogonal_", "trunc_normal_", "uniform_", "xavier_normal_",
    "xavier_uniform_", "zeros_",
]  # fmt: skip

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "sigmoid": 1.0, "linear": 1.0}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's standard deviation that makes up for an activation's effect."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity.startswith("conv"):
        return 1.0
    if nonlinearity not in _GAINS:
        known = [*_GAINS, "leaky_relu"]
        raise ArgumentError(f"calculate_gain: expected one of {known}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _refuse_layer(tensor: object) -> None:
    if isinstance(tensor, ModuleBase):
        raise TypeError(
            f"nn.init: expected a tensor, got the module {type(tensor).__name__}: "
            "pass one of its parameters, such as layer.weight"
        )


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    _refuse_layer(tensor)
    got = f"got {tuple(tensor.shape)}: fill a bias with zeros_() or uniform_() instead"
    require(tensor.ndim >= 2, f"fan in and fan out need a weight of 2 dims or more, {got}")
    outputs, inputs, *window = tensor.shape
    return inputs * math.prod(window), outputs * math.prod(window)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill the tensor with `val`."""
    _refuse_layer(tensor)
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fill the tensor with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill the tensor with ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on its diagonal, and zeros elsewhere."""
    _refuse_layer(tensor)
    require(tensor.ndim == 2, f"eye_: expected 2 dims, got {tuple(tensor.shape)}")
    zeros_(tensor).detach().diagonal().fill_(1)
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill a convolution's filters so that it copies as many input channels as it can."""
    _refuse_layer(tensor)
    fits = tensor.ndim in (3, 4, 5) and groups > 0 and tensor.shape[0] % groups == 0
    require(fits, f"dirac_: expected filters in {groups} groups, got {tuple(tensor.shape)}")
    centres = zeros_(tensor).detach()[(..., *(size // 2 for size in tensor.shape[2:]))]
    centres.unflatten(0, (groups, -1)).diagonal(0, 1, 2).fill_(1)
    return tensor


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with uniform draws between `a` and `b`."""
    _refuse_layer(tensor)
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with normal draws of the given mean and standard deviation."""
    _refuse_layer(tensor)
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill the tensor with draws from a normal distribution that is cut off at `a` and `b`."""
    _refuse_layer(tensor)
    require(std > 0 and a <= b, f"trunc_normal_: expected std > 0 and a <= b, got {std}, {a}, {b}")
    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    # The draws are float64 because a float32 draw is now and then exactly 0, which would give `a`
    # however unlikely that value is.
    draws = rand(tensor.shape, dtype=dtypes.float64, device=tensor.device, generator=generator)
    tensor.detach().copy_((mean + scale * (low + (high - low) * draws).erfinv()).clamp(a, b))
    return tensor


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill a matrix with random orthonormal rows, or columns if it has fewer, times `gain`.

    A tensor with more than two dims is treated as a matrix, by flattening all dims but the first.
    """
    _refuse_layer(tensor)
    require(tensor.ndim >= 2, f"orthogonal_: expected 2 dims or more, got {tuple(tensor.shape)}")
    shape = tensor.shape[0], math.prod(tensor.shape[1:])
    basis = randn(sorted(shape), dtype=dtypes.float64, device=tensor.device, generator=generator)
    for i, row in enumerate(basis):  # Gram-Schmidt
        row /= row.norm()
        later = basis[i + 1 :]
        later.addcmul_((later @ row).unsqueeze(1), row, value=-1)
    matrix = basis if shape[0] <= shape[1] else basis.T
    tensor.detach().copy_(gain * matrix.reshape(tensor.shape))
    return tensor


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fill the tensor with uniform draws of variance gain² * 2 / (fan in + fan out)."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill the tensor with normal draws of variance gain² * 2 / (fan in + fan out)."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    require(mode.lower() in fans, f'mode must be "fan_in" or "fan_out", got {mode!r}')
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode.lower()], 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill the tensor with uniform draws of variance gain² / fan. `a` is a leaky ReLU's slope."""
    return _uniform_with_std(tensor, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Fill the tensor with normal draws of variance gain² / fan. `a` is a leaky ReLU's slope."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)
