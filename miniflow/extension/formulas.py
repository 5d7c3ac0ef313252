"""Turns a plain elementwise function into one op, by tracing it and joining its ops' formulas."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.frames import user_line, warn_user
from miniflow.base.meta import NUMBER_METAS, Meta, result_dtype
from miniflow.base.strides import broadcast_shapes
from miniflow.core.dispatch import plain_operand
from miniflow.core.live import Live
from miniflow.core.modes import switched, thread
from miniflow.core.tensor import Tensor
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.guards.opaque import Opaque
from miniflow.lazy.guards.snapshot import Snapshot
from miniflow.lazy.guards.spies import listening
from miniflow.lazy.ir import Instruction, Ref, Value, meta_of
from miniflow.lazy.pipeline import Options
from miniflow.ops.convert import Copy
from miniflow.ops.pointwise import Formula, Pointwise, TypedFormulas
from miniflow.primitives.formula.derivatives import derivative
from miniflow.primitives.formula.expr import (
    Expr,
    constant,
    depends_on_position,
    load,
    substitute,
    walk,
)

_MOST_TRACES = 256  # for each function; there is one for each set of operand layouts
# A kernel takes 20 operands and results, and a gradient has twice as many as its formula. The CPU's
# interpreter takes 256 instructions, some of which load and store.
_MOST_OPERANDS, _MOST_OPERATIONS = 10, 200
_TOO_LONG = "it is too long for one kernel: split it in two, or use flow.compile"


def formula(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator that makes one fused op of a function whose ops all work element by element.

    The op is one kernel on the CPU and on a GPU, and so is its gradient. A graph fuses it with the
    products, norms and losses around it. 16-bit operands are computed in float32 and rounded once.

    Positional parameters are operands: tensors, which broadcast, or numbers, which may change from
    call to call for free. Keyword-only parameters are settings, on which the function may branch.

    >>> @flow.extension.formula
    ... def logit_cap(x, cap):
    ...     return cap * flow.tanh(x / cap)
    >>> logit_cap(flow.tensor([0.0, 1000.0]), 30.0)
    tensor([ 0., 30.])
    """
    if not inspect.isfunction(function):
        raise TypeError(f"formula: expected a function, got {type_name(function)}")
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    traces: dict[object, _Trace] = {}

    @functools.wraps(function)
    def fused(*operands: Any, **settings: Any) -> Any:
        if settings or len(operands) != len(parameters):
            bound = signature.bind(*operands, **settings)
            bound.apply_defaults()
            operands, settings = bound.args, bound.kwargs
            for name, value in settings.items():
                if not isinstance(value, Hashable):
                    problem = f"the setting {name} must be hashable, got {type_name(value)}"
                    raise TypeError(f"{function.__name__}: {problem}")
        operands = tuple(_checked_operand(function, x) for x in operands)
        metas = tuple(map(_meta_of, operands))
        key = metas, *((name, type(value), value) for name, value in settings.items())
        trace = traces.get(key)
        # A graph must see the function run, or it would not know which outside numbers it reads.
        if trace is None or thread.modes.tracer or trace.is_stale():
            if len(traces) >= _MOST_TRACES:
                traces.clear()
            trace = traces[key] = _trace(function, metas, settings)
        return trace.packed(trace.op(*(x for x in operands if x is not None)))

    vars(fused)["_op"] = UserFormula(function.__name__, function)
    return fused


class UserFormula(Formula):
    """Stands for a decorated function in the list of ops. A call runs one of its traces instead."""

    def formulas(self, *metas: Meta) -> tuple[Expr, ...]:
        return _trace(self.function, metas, {}).op.results


class _Trace(NamedTuple):
    op: TypedFormulas
    snapshot: Snapshot  # of the globals and attributes that the function read
    opaque: list[Opaque]  # the sets and NumPy arrays that it read
    returned_type: Any  # Tensor, tuple or a named tuple

    def is_stale(self) -> bool:
        return bool(self.snapshot.difference()) or any(x.has_changed() for x in self.opaque)

    def packed(self, results: Any) -> Any:
        """The op's results, in the form in which the function returned them."""
        if not issubclass(self.returned_type, tuple):
            return results
        return getattr(self.returned_type, "_make", tuple)(_as_tuple(results))


def _checked_operand(function: Callable[..., Any], x: Any) -> Any:
    try:
        return plain_operand(function.__name__, x)
    except TypeError as error:
        advice = "Make any other parameter keyword-only, by putting `*` before it."
        raise TypeError(f"{error}. {advice}") from None


def _meta_of(x: Any) -> Meta | None:
    if isinstance(x, Tensor | Live):
        return x._meta
    return None if x is None else NUMBER_METAS[type(x)]


def _trace(function: Callable[..., Any], metas: tuple[Any, ...], settings: Any) -> _Trace:
    name = function.__name__
    tracer = _FormulaTracer(name, Options())
    try:
        results = tracer.formulas_of(function, metas, settings)
    except ArgumentError as error:
        error.args = (f"the formula {name}: {error}",)
        raise
    for what in tracer.state.unwatchable:
        warn_user(f"the formula {name} cannot watch {what}: pass it as an operand")
    snapshot = Snapshot(tracer.state.seen, tracer.state.facts, [], tracer, [])
    opaque = [state for state in tracer.state.opaque if not state.is_stream]
    return _Trace(TypedFormulas(name, results), snapshot, opaque, tracer.returned_type)


class _FormulaTracer(Compiler):
    """Traces one call, and keeps the formula of each value in terms of the call's operands."""

    def formulas_of(
        self, function: Callable[..., Any], metas: tuple[Any, ...], settings: Any
    ) -> tuple[Expr, ...]:
        given = [meta for meta in metas if meta]
        require(any(not x.is_number for x in given), "expected a tensor among the operands")
        self._formulas: dict[Value, tuple[Ref, Expr]] = {}
        self._varying: set[Value] = set()  # the values that a gradient must pass through
        with switched(tracer=self, grad_enabled=True, autocast=(), observers=()):
            stand_ins = (self._stand_in(i, given) for i in range(len(given)))
            operands = [meta and next(stand_ins) for meta in metas]
            try:
                with listening(self.state):
                    self.state.add(function, self.name)
                    self.state.add(tuple(settings.values()), "a setting")
                    returned = function(*operands, **settings)
                self._refuse_side_effects()
            finally:
                self.undo()
        require(len(self.program.instructions) <= _MOST_OPERATIONS // 2, _TOO_LONG)
        for instruction in self.program.instructions:
            self._add(instruction)
        shape = broadcast_shapes(*(meta.shape for meta in given))
        results = tuple(self._result(y, shape) for y in _as_tuple(returned))
        _check_size(given, results)
        self.returned_type = type(returned)
        return results

    def _refuse_side_effects(self) -> None:
        """Later calls do not run the function, so they would not repeat what it did to Python."""
        changes = any(watched.changes() for watched in self.state.seen.values())
        require(not changes, "it must not assign to anything outside it")
        for state in self.state.opaque:
            advice = ": pass the random number as an operand" if state.is_stream else ""
            require(not state.has_changed(), f"it must not change {state.name}{advice}")

    def _stand_in(self, position: int, metas: list[Meta]) -> Tensor:
        """A number is traced as a 0-d tensor, so that its value does not get into the kernel."""
        meta = metas[position]
        dtype = _dtype_of_number(meta, metas) if meta.is_number else meta.dtype
        # The trace must hold no transfer. Dispatch moves the real operands, or refuses them.
        device = next((x.device for x in metas if x.device is not devices.CPU), devices.CPU)
        x = self.new_input(Meta(meta.shape, dtype, device)).requires_grad_(dtype.is_floating_point)
        ref = self.ref_of(x)
        self._formulas[ref.value] = ref, load(position, meta.dtype).cast(dtypes.compute_type(dtype))
        self._varying.update([ref.value] * (x.requires_grad and not meta.is_number))
        return x

    def _add(self, instruction: Instruction) -> None:
        op, operands, node = instruction.expr, instruction.operands, instruction.node
        require(not instruction.written, f"it must not change an operand in place ({op.name})")
        if not isinstance(op, Pointwise):
            raise ArgumentError(f"{op.name} is not elementwise. flow.compile fuses such code.")
        metas = list(map(meta_of, operands))
        formulas = op.formulas(*metas)
        require(not depends_on_position(formulas), f"pass what {op.name} makes as an operand")
        meanings: dict[Expr, Expr] = {}
        for i, (x, meta) in enumerate(zip(operands, metas)):
            old = load(i, meta.dtype)
            if isinstance(x, Ref):
                meanings[old] = self._formula(x)
            else:
                require(not isinstance(x, Live), "pass an optimizer's numbers as operands")
                meanings[old] = constant(x, dtypes.compute_type(meta.dtype))
                if meta.dtype is not dtypes.bool_:
                    meanings[old.cast(dtypes.float32)] = constant(x, dtypes.float32)
        varying = [i for i, x in enumerate(operands) if getattr(x, "value", 0) in self._varying]
        for y, each in zip(instruction.outputs, substitute(formulas, meanings)):
            is_rounded = each.opcode == "cast" and each.dtype in dtypes.HALF_FLOATS
            if is_rounded and not isinstance(op, Copy):  # only the user's own casts round
                each = each.args[0].cast(dtypes.float32)
            self._formulas[y.value] = y, each
            if varying and y.meta.dtype.is_floating_point:
                self._varying.add(y.value)
                # Dispatch's own casts are not on the tape, so the next op is checked instead.
                is_on_tape = node and not node.hooks and all(node.edges[i] for i in varying)
                require(is_on_tape or (not node and isinstance(op, Copy)), _OWN_GRADIENT)

    def _formula(self, x: Ref) -> Expr:
        require(x.value in self._formulas, "it uses a tensor from outside: pass that as an operand")
        whole, found = self._formulas[x.value]
        require(x.same_as(whole), "it takes a view, which is not elementwise: take that outside")
        return found

    def _result(self, y: Any, shape: tuple[int, ...]) -> Expr:
        require(isinstance(y, Tensor), f"it must return tensors, got {type_name(y)}")
        found = self._formula(ref := self.ref_of(y))
        require(y.shape == shape, f"each result must have the operands' broadcast shape, {shape}")
        require(y.requires_grad or ref.value not in self._varying, _OWN_GRADIENT)
        return found.cast(y.dtype)

    def constant(self, tensor: Tensor, reader: str) -> NoReturn:
        raise ArgumentError(
            f"{reader} needs an operand's value, at\n  {user_line()}\nChoose by value with "
            "flow.where, or make the parameter keyword-only by putting `*` before it."
        )


_OWN_GRADIENT = (
    "it is differentiated as a whole, so it cannot use detach(), no_grad(), a hook or an "
    "autograd.Function. A FusedOp can have a gradient of its own."
)


def _check_size(metas: list[Meta], results: tuple[Expr, ...]) -> None:
    count = len(metas) + len(results)
    require(count <= _MOST_OPERANDS, f"it has {count} operands and results, over {_MOST_OPERANDS}")
    tensors = [load(i, meta.dtype) for i, meta in enumerate(metas) if not meta.is_number]
    seeded = [(y, load(len(metas) + k, y.dtype)) for k, y in enumerate(results)]
    slopes = [derivative(y, x, seed) for y, seed in seeded for x in tensors]
    nodes = walk([*results, *(slope for slope in slopes if slope is not None)])
    require(len(nodes) <= _MOST_OPERATIONS, _TOO_LONG)


def _dtype_of_number(number: Meta, metas: list[Meta]) -> dtypes.dtype:
    """Beside float tensors an int is a float too, so that `1 / n` has the tensors' precision."""
    has_only_floats = all(x.dtype.is_floating_point for x in metas if not x.is_number)
    is_float = number.dtype.is_floating_point or (has_only_floats and number.dtype is dtypes.int64)
    return result_dtype(metas) if is_float else number.dtype


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) and returned else (returned,)
