"""What each dtype can hold, and which dtype is the default."""

from __future__ import annotations

import math

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.meta import NUMBER_METAS, result_dtype
from miniflow.core.call import make_plan, prepare
from miniflow.core.tensor import Operand

__all__ = ["finfo", "get_default_dtype", "iinfo", "result_type", "set_default_dtype"]

# The bits of the significand, its leading one included, and the largest exponent.
_FORMATS = {
    dtypes.bfloat16: (8, 127),
    dtypes.float16: (11, 15),
    dtypes.float32: (24, 127),
    dtypes.float64: (53, 1023),
}


def significand_bits(dtype: dtypes.dtype) -> int:
    return _FORMATS[dtype][0]


def integer_range(dtype: dtypes.dtype) -> tuple[int, int]:
    """The least and the greatest of the consecutive integers that a dtype holds."""
    if dtype.is_floating_point:
        return -(2 ** significand_bits(dtype)), 2 ** significand_bits(dtype)
    count = 2 if dtype is dtypes.bool_ else 256**dtype.itemsize
    return (-count // 2, count // 2 - 1) if dtype.is_signed else (0, count - 1)


def check_fits(name: str, value: object, dtype: dtypes.dtype) -> None:
    """Raise if a number overflows an integer dtype. As in PyTorch, -1 may wrap around in uint8."""
    if dtype._kind is dtypes.Kind.INTEGER and isinstance(value, int | float):
        least, greatest = integer_range(dtype)
        if not (least or -greatest) <= value <= greatest:
            raise ArgumentError(f"{name}: {value} cannot be converted to {dtype} without overflow")


class _Info:
    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class finfo(_Info):
    """The limits of a floating dtype: `bits`, `eps`, `max`, `min`, `tiny` and `resolution`."""

    def __init__(self, type: dtypes.dtype | None = None) -> None:
        dtype = dtypes.checked_dtype("finfo", type, get_default_dtype())
        dtype = dtypes.PART_OF.get(dtype, dtype)
        if not dtype.is_floating_point:
            raise TypeError(f"finfo: expected a floating dtype, got {dtype}; use iinfo")
        digits, exponent = _FORMATS[dtype]
        self.bits, self.eps = 8 * dtype.itemsize, 2.0 ** (1 - digits)
        self.max = (2 - self.eps) * 2.0**exponent
        self.min = -self.max
        self.tiny = self.smallest_normal = 2.0 ** (1 - exponent)
        self.resolution = 10.0 ** math.ceil(math.log10(self.eps))
        self.dtype = dtype._name


class iinfo(_Info):
    """The limits of an integer dtype: `bits`, `min` and `max`."""

    def __init__(self, type: dtypes.dtype) -> None:
        dtype = dtypes.checked_dtype("iinfo", type, dtypes.bool_)
        if dtype._kind is not dtypes.Kind.INTEGER:
            raise TypeError(f"iinfo: expected an integer dtype, got {type}; use finfo")
        self.bits = 8 * dtype.itemsize
        self.min, self.max = integer_range(dtype)
        self.dtype = dtype._name


def get_default_dtype() -> dtypes.dtype:
    """The dtype of new floating tensors, and of an integer tensor combined with a Python float."""
    return dtypes.DEFAULT_OF_KIND[dtypes.Kind.FLOAT]


def set_default_dtype(d: dtypes.dtype, /) -> None:
    """Change what `get_default_dtype` returns, for every thread."""
    if d not in _FORMATS:
        raise TypeError(f"set_default_dtype: expected a floating dtype, got {d!r}")
    dtypes.DEFAULT_OF_KIND[dtypes.Kind.FLOAT] = d
    dtypes.DEFAULT_OF_KIND[dtypes.Kind.COMPLEX] = dtypes.complex_of(d)
    prepare.cache_clear()  # both caches hold dtypes that came from the old default
    make_plan.cache_clear()


def result_type(tensor1: Operand, tensor2: Operand) -> dtypes.dtype:
    """The dtype of `tensor1 + tensor2`."""
    return result_dtype(
        getattr(x, "_meta", None) or NUMBER_METAS[type(x)] for x in (tensor1, tensor2)
    )
