"""Traces the backward of a function under `flow.compile`, which eager autograd will run later.

The backward is appended to the forward's program, after a Boundary instruction at which a replay
pauses. The gradients of the function's results, the *seeds*, are copied in during that pause.

One program serves whichever results the loss turns out to use. An unused result gets a seed of
zeros, but zero times infinity is NaN, which would spoil the gradients of the used results. So a
*gate* stands wherever the backward paths from different results meet. A gate is
`where(flag, gradient, 0)`, and its flag is true only if the gradient comes from a result in use.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from miniflow.autograd.function import UserFunction
from miniflow.autograd.walk import topological_order, walk
from miniflow.base import dtypes
from miniflow.base.errors import ReplayError, TracingError
from miniflow.core.node import Edge, Node, edge_meta
from miniflow.core.tensor import Tensor
from miniflow.lazy.capture.tracer import is_traced
from miniflow.lazy.compiler import Compiler
from miniflow.lazy.guards.code import is_followed
from miniflow.lazy.guards.slots import Fact
from miniflow.lazy.guards.spies import listening
from miniflow.lazy.guards.watch import Watch
from miniflow.lazy.ir import Boundary, Instruction, Ref
from miniflow.ops.arithmetic import where

Sources = frozenset[int]  # the positions of the results from which a gradient comes


@dataclass
class Backward:
    """What a replay needs to run the part of a program after the boundary."""

    outputs: list[int]  # the positions of the differentiable results
    seeds: list[Ref]  # where the gradients of those results are copied to
    gates: list[Sources]
    open_gates: Ref | None  # where the gates' flags are copied to
    feeds: dict[int, set[int]]  # for each result, the other results that it is computed from
    parameters: list[Tensor]
    # For each input and then each parameter: the position of its gradient among the program's
    # results, and the sources of that gradient. None if it gets no gradient.
    gradients: list[tuple[int, Sources] | None]
    settings: list[Fact]  # the Python values that the user's hooks and backward functions read


def trace_backward(
    compiler: Compiler, inputs: list[Tensor], results: list[Tensor]
) -> Backward | None:
    """Add a boundary, trace the backward after it, and append the gradients to `results`."""
    outputs = [i for i, y in enumerate(results) if _has_tape(y)]
    if not outputs:
        return None
    parameters = [x for x in compiler.captured_tensors.values() if x.requires_grad]
    if not all(x.is_leaf for x in parameters):
        raise TracingError(
            f"{compiler.name} uses a tensor that has a history but is not among its arguments. "
            "Pass it as one, so that its gradient can flow back."
        )
    ready = [*map(compiler.ref_of, results), *(value.whole() for value in compiler.written_state())]
    boundary = Instruction(Boundary(), ready)
    boundary.outputs = seeds = [Ref.fresh(results[i]._meta.dense(), boundary) for i in outputs]
    compiler.program.instructions.append(boundary)

    edges: dict[int, Any] = {i: results[i]._gradient_edge() for i in outputs}
    # This comes before the patterns, which may merge unrelated ops and so mix up their sources.
    sources = _sources(edges)
    feeds = {i: {j for j in outputs if j != i and i in sources[edges[j]]} for i in outputs}
    wanted = [(x, 0) for x in inputs + parameters if x.requires_grad]
    compiler.runs_hooks = False
    roots = compiler.before_backward(list(edges.values()), wanted)
    gates, open_gates = _add_gates(compiler, dict(zip(outputs, roots)), boundary)
    found, settings = _walk(compiler, roots, seeds, wanted, parameters)

    gradients: list[tuple[int, Sources] | None] = []
    for x in inputs + parameters:
        gradients.append((len(results), sources[x, 0]) if x in found else None)
        results += [found[x]] if x in found else []
    feeds = {outer: inner for outer, inner in feeds.items() if inner}
    return Backward(outputs, seeds, gates, open_gates, feeds, parameters, gradients, settings)


def _has_tape(y: Tensor) -> bool:
    """Whether `y` needs a gradient, and no call of `autograd.grad` has freed its history."""
    edge = y._gradient_edge()
    return bool(edge) and not any(x.saved is None and x._slots for x in _nodes_behind([edge]))


def _nodes_behind(roots: Any) -> list[Node]:
    return [x for x in topological_order(target for target, _ in roots) if isinstance(x, Node)]


def _sources(roots: dict[int, Edge]) -> dict[Any, Sources]:
    """For each edge, node and leaf behind the roots: the results whose gradients reach it."""
    sources: dict[Any, Sources] = defaultdict(frozenset)
    for position, edge in roots.items():
        sources[edge] |= {position}
        sources[edge[0]] |= {position}
    for node in _nodes_behind(roots.values()):
        for edge in filter(None, node.edges):
            sources[edge] |= sources[node]
            sources[edge[0]] |= sources[node]
    return sources


def _add_gates(
    compiler: Compiler, roots: dict[int, Edge], boundary: Instruction
) -> tuple[list[Sources], Ref | None]:
    sources = _sources(roots)
    meetings = [
        (node, position, edge)
        for node in _nodes_behind(roots.values())
        for position, edge in enumerate(node.edges)
        if edge and sources[edge[0]] != sources[node]
    ]
    gates = list(dict.fromkeys(sources[node] for node, _, _ in meetings))
    if not gates:
        return [], None
    open_gates = Ref.fresh(boundary.outputs[0].meta.new([len(gates)], dtypes.bool_), boundary)
    boundary.outputs = [*boundary.outputs, open_gates]
    flags = dict(zip(gates, compiler.new_tensor(open_gates).unbind()))
    for node, position, edge in meetings:
        # A gate is a hook on a dummy view. A view adds a node to the tape but no instruction to the
        # program, so the values of `x` are never needed.
        x = compiler.new_tensor(Ref.fresh(edge_meta(edge).dense()), edge)
        gate = x.view(x.shape)
        gate.register_hook(functools.partial(_if_open, flags[sources[node]]))
        node.edges[position] = gate._gradient_edge()
    return gates, open_gates


def _if_open(flag: Tensor, gradient: Tensor) -> Tensor:
    return where(flag.to(gradient.device), gradient, 0)


def _runs_users_code(node: Node) -> bool:
    expr = node.call.expr
    return bool(node.hooks) or expr.runs_user_code or is_followed(type(expr).__module__)


def _walk(
    compiler: Compiler, roots: list[Edge], seeds: list[Ref], wanted: Any, parameters: list[Tensor]
) -> tuple[dict[Tensor, Tensor], list[Fact]]:
    found: dict[Tensor, Tensor] = {}

    def collect(edge: Edge, gradient: Tensor, is_shared: bool) -> None:
        is_copied = is_shared or gradient._meta.has_repeats
        found[edge[0]] = gradient.clone() if is_copied else gradient

    watch, hooks = Watch(), [x._hooks for x in parameters]
    try:
        for x in parameters:  # the eager backward that calls this program will run their hooks
            x._hooks = None
        with contextlib.ExitStack() as stack:
            users_nodes = [node for node in _nodes_behind(roots) if _runs_users_code(node)]
            for listener in (compiler.state, watch) if users_nodes else ():
                stack.enter_context(listening(listener))
            for node in users_nodes:
                watch.add(node.hooks, "a hook")
                if isinstance(expr := node.call.expr, UserFunction):
                    watch.add((expr.function, vars(expr.ctx)), expr.name)
            walk(roots, list(map(compiler.new_tensor, seeds)), wanted, collect, False, False)
    except TracingError:
        raise
    except RuntimeError as error:  # eager mode would raise it only if backward were called
        raise ReplayError(f"the backward of {compiler.name} cannot be traced: {error}") from error
    finally:
        for x, own in zip(parameters, hooks):
            x._hooks = own
    facts = [watched.fact(key) for watched in watch.seen.values() for key in watched.used()]
    return found, [fact for fact in facts if _is_setting(fact[1])]


def _is_setting(x: Any) -> bool:
    return isinstance(x, int | float | str) or (isinstance(x, Tensor) and not is_traced(x))
