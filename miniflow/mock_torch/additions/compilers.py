"""Stand-ins for the hints and queries that libraries address to PyTorch's compilers.

Most of them do nothing, because miniflow's tracer runs any Python and needs no hints.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from miniflow import cat, compiler, cuda, jit
from miniflow.mock_torch.additions.machine import answer_no
from miniflow.mock_torch.additions.pytree import tree_leaves, tree_map


def _unchanged(marked: Any = None, *args: Any, **kwargs: Any) -> Any:
    """A decorator that changes nothing, with or without arguments."""
    return _unchanged if marked is None else marked


def _hint(*args: Any, **kwargs: Any) -> None:
    """Ignore a hint about shapes or addresses: a graph checks both at each call anyway."""


def _holds(condition: object) -> bool:
    """No shape is symbolic, so every condition on shapes is known."""
    return bool(condition)


def _associative_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, combine_mode: str = "pointwise"
) -> Any:
    """A parallel prefix scan, which compiled state-space models use.

    Each round doubles `reach`, the number of elements that every partial result covers.
    """
    length, reach = tree_leaves(xs)[0].shape[dim], 1

    def part(start: int, count: int) -> Any:
        return tree_map(lambda x: x.narrow(dim, start, count), xs)

    while reach < length:
        later = combine_fn(part(0, length - reach), part(reach, length - reach))
        xs, reach = tree_map(lambda *parts: cat(parts, dim), part(0, reach), later), 2 * reach
    return xs


_MARKERS: dict[str, Callable[..., Any]] = {
    "allow_in_graph": _unchanged,
    "assume_constant_result": _unchanged,
    "disable": compiler.disable,
    "is_compiling": compiler.is_compiling,
    "is_dynamo_compiling": compiler.is_compiling,
}
_DYNAMO_HINTS = ("graph_break", "mark_dynamic", "mark_static", "mark_static_address", "reset")

ADDITIONS: dict[str, dict[str, Any]] = {
    "torch.compiler": _MARKERS
    | {"cudagraph_mark_step_begin": _hint, "is_exporting": answer_no, "reset": _hint},
    "torch._dynamo": _MARKERS | dict.fromkeys((*_DYNAMO_HINTS, "maybe_mark_dynamic"), _hint),
    "torch._dynamo._trace_wrapped_higher_order_op": {
        "TransformGetItemToIndex": contextlib.nullcontext
    },
    # The compilers' settings keep what a script sets, and have no effect.
    "torch._dynamo.config": {},
    "torch._inductor.config": {name: SimpleNamespace() for name in ("cpp", "trace", "triton")},
    "torch._higher_order_ops.associative_scan": {"associative_scan": _associative_scan},
    "torch.backends.cuda": {
        f"enable_{kernel}_sdp": _hint for kernel in ("cudnn", "flash", "math", "mem_efficient")
    }
    | {"is_built": cuda.is_available},
    "torch.fx": {"wrap": _unchanged},
    "torch.fx._symbolic_trace": {"is_fx_tracing": answer_no},
    "torch.fx.experimental": {},
    "torch.fx.experimental.symbolic_shapes": dict.fromkeys(
        ("guard_or_false", "guard_or_true", "statically_known_true"), _holds
    ),
    "torch.jit": {
        "_overload": _unchanged,
        "_overload_method": _unchanged,
        "_script_if_tracing": jit.script,
        "interface": jit.script,
        "script_if_tracing": jit.script,
    },
    "torch.onnx": {"is_in_onnx_export": answer_no, "register_custom_op_symbolic": _hint},
    "torch.onnx.symbolic_helper": {"parse_args": lambda *kinds: _unchanged},
    "torch.overrides": dict.fromkeys(
        ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"),
        lambda *args: False,
    ),
    "torch.utils._python_dispatch": {"is_traceable_wrapper_subclass": lambda tensor: False},
    "torch._C": {"_get_tracing_state": lambda: None, "_log_api_usage_once": _hint},
}
