"""Makes the functor, method, in-place method and operators of a plain elementwise op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from miniflow.core.dispatch import dispatch
from miniflow.core.live import Live
from miniflow.core.methods import attach
from miniflow.core.op import Policy
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.dlpack import refuse_foreign
from miniflow.ops.host import as_tensor
from miniflow.ops.inplace import in_place_doc, write
from miniflow.ops.pointwise import Formula, Result
from miniflow.primitives.formula.expr import Expr, apply

_OPERAND_TYPES = (Tensor, float, int, Live, np.number, np.bool_, complex)


class Unary(Protocol):
    op: Formula

    def __call__(self, input: Tensor) -> Tensor: ...


class Binary(Protocol):
    op: Formula

    def __call__(self, input: Operand, other: Operand) -> Tensor: ...


def opcode(name: str, operands: int = 2) -> Callable[..., Expr]:
    """The formula that consists of one opcode of csrc/common/opcodes.h."""
    if operands == 1:
        return lambda input: apply(name, input)
    return lambda input, other: apply(name, input, other)


def unary(
    name: str,
    doc: str,
    function: Callable[[Expr], Expr] | None = None,
    result: Result = Result.FLOAT,
    policy: Policy = Policy.KEEP,
) -> Unary:
    """Define an op of one operand. Without a `function`, its formula is the opcode `name`."""
    expr = Formula(name, function or opcode(name, operands=1), result, policy)

    def functor(input: Tensor) -> Tensor:
        return dispatch(expr, input)

    def in_place(self: Tensor) -> Tensor:
        return write(self, expr, self)

    return _published(expr, doc, functor, in_place)


def binary(
    name: str,
    doc: str,
    function: Callable[[Expr, Expr], Expr] | None = None,
    result: Result = Result.SAME,
    operator: str | None = None,
) -> Binary:
    """Define an op of two operands. `operator` names its special methods: "mul" for `__mul__`."""
    expr = Formula(name, function or opcode(name), result)

    def functor(input: Operand, other: Operand) -> Tensor:
        return dispatch(expr, input, other)

    def in_place(self: Tensor, other: Operand) -> Tensor:
        return write(self, expr, self, other)

    if operator:
        attach_operators(operator, expr, None if result is Result.BOOL else in_place)
    return _published(expr, doc, functor, in_place)


def _published(op: Formula, doc: str, functor: Any, in_place: Any) -> Any:
    name, functor.op = op.name, op
    for function, public_name in ((functor, name), (in_place, f"{name}_")):
        function.__name__ = function.__qualname__ = public_name
        attach(public_name, function)
    functor.__doc__ = op.function.__doc__ = doc  # `miniflow ops` shows the function's docstring
    in_place.__doc__ = in_place_doc(name)
    return functor


def attach_operators(name: str, functor: Any, in_place: Callable[..., Tensor] | None) -> None:
    """Give Tensor an operator's special methods, such as `__add__`, `__radd__` and `__iadd__`.

    A comparison passes no `in_place`, and gets no reflected method either, because Python reflects
    a comparison by swapping its operands.
    """
    is_op = isinstance(functor, Formula)  # calling `dispatch` directly saves 2% of `a + b`

    def forward(self: Tensor, other: Operand) -> Tensor:
        if not isinstance(other, _OPERAND_TYPES):
            refuse_foreign(name, [other])
            is_array = isinstance(other, np.ndarray)
            return functor(self, as_tensor(other)) if is_array else NotImplemented
        return dispatch(functor, self, other) if is_op else functor(self, other)

    def reflected(self: Tensor, other: Operand) -> Tensor:
        if isinstance(other, _OPERAND_TYPES):
            return functor(other, self)
        refuse_foreign(name, [other])
        return NotImplemented

    def augmented(self: Tensor, other: Operand) -> Tensor:
        assert in_place is not None
        return in_place(self, as_tensor(other) if isinstance(other, np.ndarray) else other)

    attach(f"__{name}__", forward)
    if in_place is not None:
        attach(f"__r{name}__", reflected)
        attach(f"__i{name}__", augmented)
