"""Complex tensors, taken apart and put together. Autograd sees only the real ops on their parts."""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.methods import attach, method
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.complex_views import complex_from_new, view_as_real
from miniflow.ops.composed.rearrange import broadcast_tensors
from miniflow.ops.concatenation import stack

__all__ = ["angle", "complex", "conj", "conj_physical", "imag", "polar", "real", "resolve_conj"]


def _check_parts(name: str, first: Tensor, second: Tensor) -> None:
    require_tensor(name, first)
    require_tensor(name, second)
    is_valid = first.dtype is second.dtype and first.dtype in dtypes.PART_OF.values()
    got = f"{first.dtype} and {second.dtype}"
    require(is_valid, f"{name}: expected two tensors of float32 or of float64, got {got}")


def complex(real: Tensor, imag: Tensor) -> Tensor:
    """real + imag * 1j."""
    _check_parts("complex", real, imag)
    parts = (real, imag) if real.shape == imag.shape else broadcast_tensors(real, imag)
    return complex_from_new(stack(parts, -1))


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """The complex numbers with these magnitudes, at these angles in radians."""
    _check_parts("polar", abs, angle)
    return complex(abs * angle.cos(), abs * angle.sin())


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor is returned as it is."""
    return view_as_real(input).select(-1, 0) if input.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts of a complex tensor."""
    require(input.dtype.is_complex, f"imag: expected a complex tensor, got {input.dtype}")
    return view_as_real(input).select(-1, 1)


def _set_real(self: Tensor, values: Tensor) -> None:
    real(self).copy_(values)


def _set_imag(self: Tensor, values: Tensor) -> None:
    imag(self).copy_(values)


attach("real", property(real, _set_real))
attach("imag", property(imag, _set_imag))


@method
def conj(input: Tensor) -> Tensor:
    """The complex conjugates, as a new tensor. A real tensor is returned as it is."""
    return complex(real(input), -imag(input)) if input.dtype.is_complex else input


conj_physical = conj
attach("conj_physical", conj)


@method
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since `conj` computes its result at once."""
    return input


def parts_off_zero(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts, the imaginary parts and a mask of the zeros of z, with each zero moved to 1.

    Magnitude and angle have no derivative at 0, so callers compute them at 1 and mask the result.
    """
    is_zero = (real(z) == 0) & (imag(z) == 0)
    return real(z).masked_fill(is_zero, 1), imag(z), is_zero


@method
def angle(input: Tensor) -> Tensor:
    """The angles from the positive real axis, in radians."""
    x, y, is_zero = parts_off_zero(input.to(dtypes.promote_types(input.dtype, dtypes.complex64)))
    return y.atan2(x).masked_fill(is_zero, 0)
