"""The expression language of formulas. CUDA compiles it and the CPU interprets it.

A formula is a graph of `Expr` nodes that says how to compute one element of an output. Its leaves
load operands or are constants, and Python's operators build the rest: `load(0, dtype) * 2 + 1`.

Arithmetic is done in a compute type: float32, float64 or int64. The other dtypes appear only as the
type of a `load` or a `cast`, whose value is held in the matching compute type. Comparisons give 0
or 1.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from miniflow.base import dtypes
from miniflow.base.dtypes import compute_type

Term: TypeAlias = "Expr | float"

POSITIONAL = ("index", "uniform")
# These take many instructions for each element.
SLOW = frozenset((
    "acos", "acosh", "asin", "asinh", "atan2", "cos", "cosh", "erf", "erfc", "erfinv", "exp",
    "expm1", "fast_exp", "fast_gelu", "fast_gelu_slope", "fmod", "gelu", "gelu_slope", "hypot",
    "log", "log10", "log1p", "log2", "pow", "quotient", "sigmoid", "silu", "silu_slope", "sin",
    "sinh", "tan", "tanh", "uniform",
))  # fmt: skip

_WIDTH_ORDER = (dtypes.int64, dtypes.float32, dtypes.float64)
_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()


class Expr:
    """A node of a formula, which stands for one element's value.

    Nodes are interned, so equal subexpressions are the same object and are computed only once.
    """

    opcode: str  # from csrc/common/opcodes.h, or one of those that this file makes
    args: tuple[Expr, ...]
    dtype: dtypes.dtype
    payload: Any  # such as a load's operand number, a constant's value or a requirement's message

    def __new__(
        cls, opcode: str, args: tuple[Expr, ...], dtype: dtypes.dtype, payload: Any = None
    ) -> Expr:
        key = (opcode, args, dtype, repr(payload))
        if (self := _interned.get(key)) is None:
            self = _interned[key] = super().__new__(cls)
            self.opcode, self.args, self.dtype, self.payload = opcode, args, dtype, payload
        return self

    def cast(self, dtype: dtypes.dtype) -> Expr:
        if self.opcode == "cast" and self.dtype is compute_type(self.args[0].dtype):
            return self.args[0].cast(dtype)  # that cast only widened, so it lost nothing
        return self if dtype is self.dtype else Expr("cast", (self,), dtype)

    def __add__(self, other: Term) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Term) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __lt__(self, other: Term) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Term) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Term) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Term) -> Expr:
        return apply("le", other, self)

    def eq(self, other: Term) -> Expr:
        return apply("eq", self, other)

    def ne(self, other: Term) -> Expr:
        return apply("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on an element; use where()")

    def __repr__(self) -> str:
        if self.opcode in ("load", "constant"):
            return f"{'x' * (self.opcode == 'load')}{self.payload}"
        name = self.dtype._name if self.opcode == "cast" else self.opcode
        return f"{name}({', '.join(map(repr, self.args))})"


def load(operand: int, dtype: dtypes.dtype) -> Expr:
    return Expr("load", (), dtype, operand)


def constant(value: float, dtype: dtypes.dtype) -> Expr:
    return Expr("constant", (), dtype, float(value) if dtype.is_floating_point else int(value))


def apply(opcode: str, *terms: Term) -> Expr:
    """Apply an opcode, in the widest compute type among its arguments."""
    typed = [term for term in terms if isinstance(term, Expr)]
    if opcode == "where":  # the condition's dtype counts only if both branches are constants
        typed = typed[1:] or typed
    dtype = max((compute_type(term.dtype) for term in typed), key=_WIDTH_ORDER.index)
    args = (t.cast(dtype) if isinstance(t, Expr) else constant(t, dtype) for t in terms)
    return Expr(opcode, tuple(args), dtype)


def where(condition: Expr, if_true: Term, if_false: Term) -> Expr:
    return apply("where", condition, if_true, if_false)


def index() -> Expr:
    """The element's position in row-major order.

    For both `index` and `uniform`, a payload of (first position, strides) numbers the elements in
    another order.
    """
    return Expr("index", (), dtypes.int64)


def uniform(key: Expr) -> Expr:
    """A random float32 in [0, 1), determined by the scalar `key` and the element's position."""
    return Expr("uniform", (key,), dtypes.float32)


def required(value: Expr, holds: Expr, message: str, kind: type[Exception]) -> Expr:
    """Return `value`, but make the op raise `kind(message)` if `holds` is 0 for any element.

    A formula may have only one such message.
    """
    checked = apply("require", value, holds)
    return Expr("require", checked.args, checked.dtype, (message, kind))


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """List every subexpression once, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(roots: Iterable[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """The roots, with some subexpressions swapped for others of the same dtype."""
    roots, new = list(roots), dict(replacements)
    for expr in walk(roots):
        if expr in new:
            continue
        if expr.opcode == "cast":
            new[expr] = new[expr.args[0]].cast(expr.dtype)
        else:
            args = tuple(new[arg] for arg in expr.args)
            new[expr] = Expr(expr.opcode, args, expr.dtype, expr.payload)
    return tuple(new[root] for root in roots)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    """The loads that the roots depend on, by operand number."""
    return sorted((e for e in walk(roots) if e.opcode == "load"), key=lambda e: e.payload)


def depends_on_position(roots: Iterable[Expr]) -> bool:
    return any(expr.opcode in POSITIONAL for expr in walk(roots))


def with_positions(roots: Iterable[Expr], payload_of: Callable[[Any], Any]) -> tuple[Expr, ...]:
    """The roots, with the payload of each `index` and `uniform` mapped to another."""
    roots = list(roots)
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        payload = payload_of(expr.payload) if expr.opcode in POSITIONAL else expr.payload
        new[expr] = Expr(expr.opcode, tuple(new[arg] for arg in expr.args), expr.dtype, payload)
    return tuple(new[root] for root in roots)
