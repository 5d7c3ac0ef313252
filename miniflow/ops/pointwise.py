"""Ops that work element by element.

Each op is a formula: an expression for one element of the result. Inference, the gradient and the
kernels for both devices are all derived from the formula.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta, result_dtype
from miniflow.base.strides import Shape, broadcast_shapes
from miniflow.core.call import CACHE_SIZE
from miniflow.core.node import Context
from miniflow.core.op import Policy
from miniflow.ops.loop_op import Loop, LoopOp
from miniflow.primitives.formula.derivatives import derivative
from miniflow.primitives.formula.expr import Expr, depends_on_position, load, loads, substitute


class Pointwise(LoopOp):
    """The base of elementwise ops. The operands broadcast to one shape, which all outputs have."""

    any_output_strides = True

    def may_overwrite(self, operand: int) -> bool:
        return True

    def formulas(self, *args: Any, **kwargs: Any) -> tuple[Expr, ...]:
        """`formulas(self, *operand metas)`: one typed expression for each output.

        In an expression, `load(i, dtype)` stands for an element of operand i.
        """
        raise NotImplementedError

    def layout(self, formulas: tuple[Expr, ...], *metas: Meta) -> Meta:
        """The outputs' layout: their axes lie in memory as in the first full-size operand."""
        tensors = [meta for meta in metas if not meta.is_number]
        if not tensors:
            raise TypeError("expected at least one tensor, got only numbers: wrap one in tensor()")
        shape = broadcast_shapes(*(meta.shape for meta in tensors))
        whole = [meta for meta in tensors if meta.shape == shape and not meta.has_repeats]
        if whole and not depends_on_position(formulas):
            return whole[0].dense()
        return tensors[0].new(shape)

    def infer(self, *metas: Meta) -> Meta | tuple[Meta, ...]:
        if None in metas:
            raise TypeError("expected a tensor or a number, got None")
        formulas = self.formulas(*metas)
        layout = self.layout(formulas, *metas)
        outputs = tuple(layout.dense(formula.dtype) for formula in formulas)
        return outputs[0] if len(outputs) == 1 else outputs

    def loops(self, *metas: Meta) -> list[Loop]:
        formulas = self.formulas(*metas)
        return [Loop(self.layout(formulas, *metas).shape, formulas)]

    def saves(self, needs: tuple[bool, ...], *metas: Meta) -> tuple[Shape, Shape]:
        backward = _backward(self, metas, needs, None)
        return backward.inputs, backward.outputs

    def gradient(self, ctx: Context, *grads: Any) -> Any:
        given = None if len(grads) == 1 else tuple(grad is not None for grad in grads)
        op, inputs, outputs, sources = _backward(self, ctx.metas, ctx.needs, given)
        if op is not None:
            saved = [ctx.inputs[i] for i in inputs] + [ctx.outputs[i] for i in outputs]
            computed = op(*(grad for grad in grads if grad is not None), *saved)
            grads += computed if isinstance(computed, tuple) else (computed,)
        return [None if source is None else grads[source] for source in sources]


class Result(enum.Enum):
    """How a formula's dtype follows from its operands' common dtype."""

    SAME = enum.auto()  # the common dtype
    NUMERIC = enum.auto()  # the common dtype, which must not be bool
    INTEGER = enum.auto()  # the common dtype, which must not be floating
    FLOAT = enum.auto()  # integers become the default floating dtype
    BOOL = enum.auto()
    FIRST = enum.auto()  # the first operand's dtype, whatever the others are


class Formula(Pointwise):
    """An elementwise op, given by a Python function from operand elements to output elements."""

    name: str
    function: Callable[..., Any]
    result: Result = Result.FLOAT
    policy: Policy = Policy.KEEP

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        dtype = metas[0].dtype if self.result is Result.FIRST else result_dtype(metas)
        if self.result is Result.FLOAT and not dtype.is_floating_point:
            dtype = dtypes.DEFAULT_OF_KIND[dtypes.Kind.FLOAT]
        elif self.result is Result.INTEGER:
            require(not dtype.is_floating_point, f"expected integers or bools, got {dtype}")
        elif self.result is Result.NUMERIC:
            require(
                dtype is not dtypes.bool_,
                "expected numbers, got bool tensors: use ~, & or ^, or .int()",
            )
        operands = [load(i, meta.dtype) for i, meta in enumerate(metas)]
        if self.result is Result.BOOL and dtype.is_floating_point:
            operands = [x.cast(dtype) for x in operands]  # so that tensor(0.1) == 0.1
        results = self.function(*(x.cast(dtypes.compute_type(dtype)) for x in operands))
        dtype = dtypes.bool_ if self.result is Result.BOOL else dtype
        return tuple(y.cast(dtype) for y in (results if isinstance(results, tuple) else [results]))

    def __repr__(self) -> str:
        return self.name


class TypedFormulas(Pointwise):
    """An op made from expressions whose dtypes are already fixed, such as a derived gradient."""

    name: str
    results: tuple[Expr, ...]
    is_made_up = True

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        return self.results

    def __repr__(self) -> str:
        return self.name


class Generate(Pointwise):
    """Makes a new tensor, laid out as `meta`, by evaluating `function` for each element.

    The operands are single numbers, such as a fill value or a random key. The function can also use
    `index()`, the element's position, and `uniform()`, a random number. `full`, `arange`,
    `linspace` and `randint` are this op.
    """

    name: str
    function: Callable[..., Expr]
    meta: Meta

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        operands = (load(i, meta.dtype) for i, meta in enumerate(metas))
        return (self.function(*operands).cast(self.meta.dtype),)

    def layout(self, formulas: tuple[Expr, ...], *metas: Meta) -> Meta:
        return self.meta

    def __repr__(self) -> str:
        return self.name


class _Backward(NamedTuple):
    op: TypedFormulas | None  # takes the given output gradients, then the saved values
    inputs: Shape  # the positions of the operands that must be saved
    outputs: Shape  # the positions of the outputs that must be saved
    # For each operand, its gradient's position in (*output gradients, *results of `op`).
    sources: list[int | None]


@functools.lru_cache(CACHE_SIZE)
def _backward(
    op: Pointwise, metas: tuple[Meta, ...], needs: tuple[bool, ...], given: tuple[bool, ...] | None
) -> _Backward:
    """Differentiate an op's formulas, giving one op that computes all its operands' gradients.

    `needs` says which operands need a gradient, and `given` which outputs received one (None if
    there is only one output).
    """
    formulas = op.formulas(*metas)
    shape, count = op.layout(formulas, *metas).shape, len(metas)
    # Loads are numbered: the operands, the outputs, then the outputs' gradients (the seeds). The
    # end of this function renumbers them to match the gradient op's own operands.
    first_seed = count + len(formulas)
    seeds = {
        k: load(first_seed + k, y.dtype) for k, y in enumerate(formulas) if not given or given[k]
    }
    results: list[Expr] = []
    sources: list[int | None] = []
    for i, meta in enumerate(metas):
        parts = [derivative(formulas[k], load(i, meta.dtype), seed) for k, seed in seeds.items()]
        terms = [part for part in parts if part is not None and needs[i]]
        if not terms:
            sources.append(None)
        elif (total := sum(terms[1:], terms[0])) in seeds.values():
            sources.append(total.payload - first_seed)  # the gradient is dy itself: no kernel
        else:
            sources.append(len(formulas) + len(results))
            results.append(total.cast(meta.dtype if meta.shape == shape else formulas[0].dtype))
    if not results:
        return _Backward(None, (), (), sources)

    # Where a derivative contains an output's expression, as exp's does, read the saved output.
    unrounded = [y.args[0] if y.opcode == "cast" else y for y in formulas]
    saved_outputs = {
        value: load(count + k, y.dtype).cast(value.dtype)
        for k, (value, y) in enumerate(zip(unrounded, formulas))
        if value.opcode not in ("load", "constant")
    }
    finished = substitute(results, saved_outputs)
    saved = [x for x in loads(finished) if x.payload < first_seed]
    order = {x: load(position, x.dtype) for position, x in enumerate([*seeds.values(), *saved])}
    return _Backward(
        TypedFormulas(f"{op.name}_grad", substitute(finished, order)),
        tuple(x.payload for x in saved if x.payload < count),
        tuple(x.payload - count for x in saved if x.payload >= count),
        sources,
    )
