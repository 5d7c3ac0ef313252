"""What ops do with complex operands, in terms of the real and the imaginary parts.

Dispatch looks an op up here when it meets a complex dtype, and refuses any that is not listed.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.dispatch import COMPLEX_RULES
from miniflow.core.methods import Functor
from miniflow.core.tensor import Tensor
from miniflow.ops import arithmetic
from miniflow.ops.complex_views import ViewAsReal, complex_from_new, view_as_real
from miniflow.ops.composed import complex_numbers
from miniflow.ops.concatenation import Cat
from miniflow.ops.convert import Copy, Transfer
from miniflow.ops.creation import Empty, zeros_like
from miniflow.ops.indexing import Put, PutInPlace, Take
from miniflow.ops.inplace import Assign, Update
from miniflow.ops.matmul import Linear, Matmul
from miniflow.ops.pointwise import Generate
from miniflow.ops.random import Sample
from miniflow.ops.reductions import Mean, Sum
from miniflow.ops.scans import Cumsum

__all__: list[str] = []


def _rule(*ops: object) -> Callable[[Functor], Functor]:
    def register(rule: Functor) -> Functor:
        COMPLEX_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _is_complex(x: Any) -> bool:
    return x.dtype.is_complex if isinstance(x, Tensor) else isinstance(x, complex)


def _parts(x: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor or a number, which may itself be real."""
    if _is_complex(x):
        return x.real, x.imag
    return x, zeros_like(x) if isinstance(x, Tensor) else 0


def _joined(real: Tensor, imag: Tensor) -> Tensor:
    part = dtypes.PART_OF[dtypes.complex_of(dtypes.promote_types(real.dtype, imag.dtype))]
    return complex_numbers.complex(real.to(part), imag.to(part))


def _on_each_part(expr: Any, values: Any, before: Any = (), after: Any = ()) -> list[Any]:
    return [expr(*before, *parts, *after) for parts in zip(*map(_parts, values))]


@_rule(arithmetic.ADD, arithmetic.SUB, arithmetic.NEG, Cat)
def _linear(expr: Any, *values: Any) -> Tensor:
    return _joined(*_on_each_part(expr, values))


@_rule(arithmetic.ADD_SCALED)
def _add_scaled(expr: Any, x: Any, y: Any, alpha: Any) -> Tensor:
    return x + alpha * y


@_rule(arithmetic.WHERE)
def _where(expr: Any, condition: Tensor, *values: Any) -> Tensor:
    return _joined(*_on_each_part(expr, values, before=[condition]))


@_rule(arithmetic.MASKED_FILL)
def _masked_fill(expr: Any, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    _check_holds(expr, x)
    return _joined(*(expr(part, mask, fill) for part, fill in zip(_parts(x), _parts(value))))


@_rule(Take)
def _take(expr: Take, x: Tensor, *indices: Tensor) -> Tensor:
    _check_indices(expr, indices)
    return _joined(*_on_each_part(expr, [x], after=indices))


@_rule(Put, PutInPlace)
def _put(expr: Put, x: Tensor, values: Any, *indices: Tensor) -> Any:
    _check_indices(expr, indices)
    _check_holds(expr, x)
    require(expr.combine in (None, "sum"), f"{expr.name}: complex values can only be added up")
    parts = _on_each_part(expr, [x, values], after=indices)
    return () if expr.writes else _joined(*parts)


def _check_indices(expr: Any, indices: Any) -> None:
    require(not any(map(_is_complex, indices)), f"{expr.name}: an index cannot be complex")


def _check_holds(expr: Any, target: Tensor) -> None:
    require(_is_complex(target), f"{expr.name}: complex values do not fit in {target.dtype}")


@_rule(Sum, Mean, Cumsum)
def _sum(expr: Any, x: Tensor) -> Tensor:
    if not expr.dtype.is_complex:  # the gradient of a real operand
        return expr(x.real)
    return _joined(*_on_each_part(expr.replace(dtype=dtypes.PART_OF[expr.dtype]), [x]))


def _product(multiply: Callable[[Any, Any], Tensor], x: Any, y: Any) -> Tensor:
    """A complex product. The compiler's rotary pattern matches the ops of the last line."""
    if not _is_complex(x):
        return _joined(multiply(x, y.real), multiply(x, y.imag))
    if not _is_complex(y):
        return _joined(multiply(x.real, y), multiply(x.imag, y))
    (a, b), (c, d) = _parts(x), _parts(y)
    return _joined(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


COMPLEX_RULES[arithmetic.MUL] = _product


@_rule(Matmul, Linear)
def _matmul(expr: Any, a: Tensor, b: Tensor, *addends: Any) -> Tensor:
    require(a.dtype is b.dtype, f"{expr.name}: dtypes must be equal, got {a.dtype}, {b.dtype}")
    product = _product(lambda x, y: expr(x, y, None, None), a, b)
    return sum((x for x in addends if x is not None), product)


@_rule(arithmetic.SQUARE)
def _square(expr: Any, z: Tensor) -> Tensor:
    return z * z


@_rule(arithmetic.DIV)
def _divide(expr: Any, x: Any, y: Any) -> Tensor:
    if not _is_complex(y):
        return _joined(x.real / y, x.imag / y)
    if not isinstance(y, Tensor):
        return x * (1 / y)
    size = y.abs()  # divide by it twice, because its square may overflow
    return x * (y.conj() / size) / size


@_rule(arithmetic.reciprocal.op)
def _reciprocal(expr: Any, z: Tensor) -> Tensor:
    return 1 / z


@_rule(arithmetic.abs.op)
def _magnitude(expr: Any, z: Tensor) -> Tensor:
    x, y, is_zero = complex_numbers.parts_off_zero(z)
    return x.hypot(y).masked_fill(is_zero, 0)


@_rule(arithmetic.exp.op)
def _exp(expr: Any, z: Tensor) -> Tensor:
    return complex_numbers.polar(z.real.exp(), z.imag)


@_rule(arithmetic.eq.op, arithmetic.ne.op)
def _compare(expr: Any, *values: Any) -> Tensor:
    real, imag = _on_each_part(expr, values)
    return real & imag if expr is arithmetic.eq.op else real | imag


@_rule(Copy)
def _copy(expr: Copy, x: Tensor) -> Tensor:
    if expr.dtype is dtypes.bool_:
        return x != 0
    if not expr.dtype.is_complex:
        warnings.warn("casting complex values to real discards the imaginary part", stacklevel=6)
        return expr(x.real)
    as_parts = expr.replace(dtype=dtypes.PART_OF[expr.dtype])
    if _is_complex(x):
        return complex_from_new(as_parts(view_as_real(x)))
    return _joined(*_parts(as_parts(x)))


@_rule(Update)
def _update(expr: Update, target: Tensor, *operands: Any) -> tuple[()]:
    is_copy = isinstance(expr.source, Assign)
    values = operands[0] if is_copy else expr.source(*operands)
    if is_copy and isinstance(values, Tensor) and not _is_complex(target):
        target.detach().copy_(values.to(target.dtype))
        return ()
    _check_holds(expr, target)
    for part, new in zip(_parts(target.detach()), _parts(values)):
        part.copy_(new)
    return ()


@_rule(Transfer)
def _transfer(expr: Transfer, z: Tensor) -> Tensor:
    return complex_from_new(expr(view_as_real(z)))


@_rule(Empty)
def _empty(expr: Empty) -> Tensor:
    return complex_from_new(Empty(ViewAsReal().retyped(expr.meta))())


@_rule(Generate)
def _full(expr: Generate, *operands: Any) -> Tensor:
    require(expr.name == "full", f"{expr.name}: expected a real dtype and real numbers")
    return Empty(expr.meta)().copy_(operands[0])


@_rule(Sample)
def _sample(expr: Sample, key: Any, offset: Any, scale: Any) -> Tensor:
    """As in PyTorch, each part of a complex normal number has half of the variance."""
    pairs = expr.meta.new((*expr.meta.shape, 2), dtypes.PART_OF[expr.meta.dtype])
    scale = scale * math.sqrt(0.5) if expr.name == "normal" else scale
    return complex_from_new(expr.replace(meta=pairs)(key, offset, scale))
