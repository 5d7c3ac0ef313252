"""`dispatch`, the function that every op goes through.

It casts the operands, records the op for autograd, and then runs the op in eager mode or traces it
in lazy mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from miniflow.base.errors import ArgumentError, type_name
from miniflow.base.meta import NUMBER_METAS
from miniflow.core.call import Call, ComplexCall, Conversion, prepare
from miniflow.core.live import Live
from miniflow.core.modes import switched, thread
from miniflow.core.node import Node
from miniflow.core.tensor import UNTRACKED, Tensor, wrap
from miniflow.runtime.plan import BoundPlan

if TYPE_CHECKING:
    from miniflow.core.op import OpExpr
    from miniflow.core.protocols import Profiler

_PLAIN_METAS = {**NUMBER_METAS, type(None): None}
_NUMPY_FAMILIES = {bool: np.bool_, int: np.integer, float: np.floating, complex: np.complexfloating}
_new_object = object.__new__

# For an OpExpr or an op class, the function `rule(expr, *operands)` that applies the op to complex
# tensors. ops/composed/complex_rules.py fills this table.
COMPLEX_RULES: dict[object, Callable[..., Any]] = {}


def dispatch(expr: OpExpr, *operands: Any) -> Any:
    """Apply an op to its operands. The result is a tensor, or a tuple if `infer` returns one."""
    modes = thread.modes
    metas: list[Any] = []
    edges: list[Any] = []  # collected before any cast, so that a cast needs no node of its own
    # Bit i is set if operand i needs a gradient. Working that out in Node would add 18% to `a + b`.
    needs = 0
    for x in operands:
        edge = None
        if isinstance(x, Tensor):
            metas.append(x._meta)
            if modes.grad_enabled:
                # `_gradient_edge` is inlined except for views, as a call would add 3% to `a + b`.
                if x._base is not None:
                    edge = x._gradient_edge()
                elif x._requires_grad:
                    edge = x._edge or (x, 0)
                if edge is not None:
                    needs |= 1 << len(edges)
        elif type(x) in _PLAIN_METAS:
            metas.append(_PLAIN_METAS[type(x)])
        elif isinstance(x, Live):
            metas.append(x._meta)
        else:
            return dispatch(expr, *[plain_operand(expr.name, x) for x in operands])
        edges.append(edge)
    try:
        call, conversions = prepare(expr, modes.autocast, *metas)
    except ComplexCall:  # unlike an `if`, a `try` costs nothing when the operands are real
        return _on_complex(expr, operands)

    writes = call.writes
    if writes and needs:
        raise RuntimeError(f"{expr.name} works in place and has no gradient: use no_grad()")
    node = Node(call, edges, needs) if needs and call.differentiable else None
    if conversions:
        operands = _convert(operands, conversions)

    if not call.has_plan:
        is_view = call.view_offsets is not None
        outputs = _views(call, operands[0], node) if is_view else _decomposed(call, operands)
    elif modes.tracer is None:
        outputs = _run(call, operands, modes.profiler)
    else:
        outputs = modes.tracer.trace(call, operands, node)
    if writes:  # calling `_count_writes` for every op would add 3% to `a + b`
        _count_writes(operands, writes)

    if node is not None:
        node.record(operands, outputs)
    if modes.observers:
        for observer in modes.observers:
            observer(call, operands, outputs, node)
    return tuple(outputs) if call.returns_tuple else outputs[0]


def _on_complex(expr: OpExpr, operands: Sequence[Any]) -> Any:
    rule = COMPLEX_RULES.get(expr) or COMPLEX_RULES.get(type(expr))
    if rule is None:
        way_out = "apply it to .real and .imag, or to view_as_real()"
        raise NotImplementedError(f"{expr.name} does not take complex tensors: {way_out}") from None
    return rule(expr, *operands)


def plain_operand(op_name: str, x: Any) -> Any:
    """Convert a NumPy scalar, or an instance of a subclass of a number type, to a plain number."""
    if x is None or isinstance(x, Tensor | Live):
        return x
    for kind, family in _NUMPY_FAMILIES.items():
        if isinstance(x, (kind, family)):
            return kind(x)
    raise TypeError(f"{op_name}: expected a tensor or a number, got {type_name(x)}")


def _convert(operands: Sequence[Any], conversions: list[Conversion]) -> Any:
    converted = list(operands)
    for index, dtype, device in conversions:
        if tracer := thread.modes.tracer:
            tracer.cell_of(operands[index])  # capture the operand itself, not its detached alias
        x = operands[index].detach()
        converted[index] = x.to(dtype) if x._meta.device is device else x.to(device, dtype)
    return converted


def _count_writes(operands: Sequence[Any], writes: tuple[int, ...]) -> None:
    for index in writes:
        if operands[index] is not None:
            operands[index]._storage.version += 1


def _views(call: Call, x: Tensor, node: Node | None) -> list[Any]:
    """The outputs of a view op, which share the storage of `x`. No kernel runs."""
    base = x if x._base is None else x._base
    untracked = x._base_edge is UNTRACKED or (node is None and base._requires_grad)
    views = []
    for meta, offset in zip(call.outputs, call.view_offsets or ()):
        assert meta is not None
        view = wrap(x._storage, meta, x._offset + offset)
        view._base, view._base_edge = base, UNTRACKED if untracked else base._edge
        views.append(view)
    return views


def _decomposed(call: Call, operands: Sequence[Any]) -> list[Any]:
    """Run an op that has no kernel for this device, by calling its `decompose`.

    The tape still records a single op, and backward uses that op's own gradient.
    """
    with switched(grad_enabled=False, autocast=()):
        results = call.expr.decompose(*operands)
        outputs = list(results) if isinstance(results, tuple) else [results]
        found = [y._meta.new() if isinstance(y, Tensor) else y for y in outputs]
        if found != list(call.outputs):
            problem = f"`infer` promises {list(call.outputs)}, but `decompose` gives {found}"
            raise ArgumentError(f"{call.expr.name}: {problem}")
        # Copy the results, since `decompose` may return an operand, or strides of its own choosing.
        return [y if y is None else y.new_empty(y.shape).copy_(y) for y in outputs]


def _run(call: Call, operands: Sequence[Any], profiler: Profiler | None) -> list[Any]:
    allocate, workspace_bytes, launch = call.launcher
    arguments = []
    for x in operands:
        arguments.append(x._storage.address + x._offset if isinstance(x, Tensor) else x)
    outputs: list[Any] = []
    for meta in call.outputs:
        if meta is None:
            outputs.append(None)
            arguments.append(None)
        else:
            y = _new_object(Tensor)  # `wrap` is inlined, as a call would add 3% to `a + b`
            y._storage = storage = allocate(meta.nbytes)
            y._meta, y._offset = meta, 0
            outputs.append(y)
            arguments.append(storage.address)
    if workspace_bytes:
        workspace = allocate(workspace_bytes)
        arguments.append(workspace.address)
    if profiler is None:
        launch(*arguments)
    else:
        profiler.launch(call.device, [BoundPlan(call.plan.steps, arguments, call.expr.name)])
    return outputs
