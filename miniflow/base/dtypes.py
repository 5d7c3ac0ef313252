"""Element types, and how they promote."""

from __future__ import annotations

import enum


class Kind(enum.IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class dtype:
    """The type of a tensor's elements, such as `miniflow.float32`."""

    _library = "miniflow"  # the prefix in `repr`, which mock_torch changes

    def __init__(self, name: str, kind: Kind, itemsize: int, c_type: str) -> None:
        self.itemsize = itemsize
        self.is_floating_point = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX
        self._is_differentiable = kind >= Kind.FLOAT
        self.is_signed = name not in ("bool", "uint8")
        self._name = name
        self._kind = kind
        self._c_type = c_type  # its spelling in csrc/
        self._code = len(BY_NAME)  # must match the enum DType in csrc/common/types.h
        BY_NAME[name] = self

    def __repr__(self) -> str:
        return f"{self._library}.{self._name}"

    def __reduce__(self) -> tuple[object, ...]:
        return _named, (self._name,)


def _named(name: str) -> dtype:
    return BY_NAME[name]


BY_NAME: dict[str, dtype] = {}

bool_ = dtype("bool", Kind.BOOL, 1, "bool")
uint8 = dtype("uint8", Kind.INTEGER, 1, "u8")
int8 = dtype("int8", Kind.INTEGER, 1, "i8")
int16 = dtype("int16", Kind.INTEGER, 2, "short")
int32 = dtype("int32", Kind.INTEGER, 4, "int")
int64 = dtype("int64", Kind.INTEGER, 8, "i64")
float16 = dtype("float16", Kind.FLOAT, 2, "f16")
bfloat16 = dtype("bfloat16", Kind.FLOAT, 2, "bf16")
float32 = dtype("float32", Kind.FLOAT, 4, "float")
float64 = dtype("float64", Kind.FLOAT, 8, "double")
# No kernel sees these two: a complex tensor is a view of pairs of reals.
complex64 = dtype("complex64", Kind.COMPLEX, 8, "")
complex128 = dtype("complex128", Kind.COMPLEX, 16, "")

HALF_FLOATS = (float16, bfloat16)
DEFAULT_OF_KIND = {Kind.BOOL: bool_, Kind.INTEGER: int64, Kind.FLOAT: float32}
DEFAULT_OF_KIND[Kind.COMPLEX] = complex64
PART_OF = {complex64: float32, complex128: float64}


def complex_of(part: dtype) -> dtype:
    """The complex dtype whose real and imaginary parts can hold the real dtype `part`."""
    return complex128 if part is float64 else complex64


def promote_types(type1: dtype, type2: dtype) -> dtype:
    """The dtype of the result when an op combines tensors of two dtypes, by PyTorch's rules."""
    if {type1, type2} == {complex64, float64}:
        return complex128
    if type1._kind != type2._kind:
        return type1 if type1._kind > type2._kind else type2
    if type1 is not type2 and type1.itemsize == type2.itemsize:
        return float32 if type1.is_floating_point else int16
    return type1 if type1.itemsize >= type2.itemsize else type2


def compute_type(stored: dtype) -> dtype:
    """The type that kernels do arithmetic in, for elements stored as `stored`."""
    if not stored.is_floating_point:
        return int64
    return float64 if stored is float64 else float32


def checked_dtype(name: str, value: object, default: dtype) -> dtype:
    """Check a functor's `dtype=` argument. Python's `int` means int64, `float` float64, etc."""
    if value is None or isinstance(value, dtype):
        return value or default
    for python_type, same in ((bool, bool_), (int, int64), (float, float64), (complex, complex128)):
        if value is python_type:
            return same
    raise TypeError(f"{name}: dtype must be a miniflow dtype, got {value!r}")
