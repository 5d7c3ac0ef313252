"""Lists the ops. Defining one registers it: it is a subclass of OpExpr, or a named instance."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from miniflow.base.frames import PACKAGE
from miniflow.core.op import OpExpr, ViewOp, instances_of
from miniflow.extension.fused_op import FusedOp
from miniflow.ops.functors import opcode
from miniflow.ops.pointwise import Generate, Pointwise, Result


class OpInfo(NamedTuple):
    name: str
    attrs: tuple[str, ...]
    devices: str
    gradient: str
    source: str
    description: str


def ops() -> list[OpInfo]:
    """Every op that is defined, gradient ops and your own too, by name."""
    found: dict[tuple[str, str], OpInfo] = {}
    for op in filter(_is_complete, _descendants(OpExpr)):
        named = instances_of(op) if "name" in op.attr_names else []
        for expr in named:
            info = _describe(op, expr.name, getattr(expr, "function", None))
            if getattr(expr, "result", None) in (Result.BOOL, Result.INTEGER):
                info = info._replace(gradient="none")
            found[info.name, info.source] = info
        for name in () if named else getattr(op, "names", [op.name]):
            info = _describe(op, name, None)
            found[info.name, info.source] = info
    return sorted(found.values())


def _descendants(op: Any) -> Iterator[Any]:
    for child in op.__subclasses__():
        if not child.is_made_up:
            yield from (child, *_descendants(child))


def _is_complete(op: Any) -> bool:
    """False for the base classes that only share code."""
    if any(not hasattr(op, name) and name not in op.attr_names for name in op.__annotations__):
        return False  # a class variable is left for subclasses to set
    if issubclass(op, ViewOp):
        return op.windows is not ViewOp.windows
    if issubclass(op, Pointwise):
        return op.formulas is not Pointwise.formulas
    return op.infer is not OpExpr.infer and op.plan is not OpExpr.plan


def _describe(op: Any, name: str, formula: Any) -> OpInfo:
    attrs = [attr for attr in op.attr_names if attr not in ("name", "function")]
    if formula and issubclass(op, Pointwise):
        attrs = [attr for attr in attrs if attr not in ("result", "policy")]
    description = inspect.cleandoc(formula.__doc__ or "" if formula else op.__doc__ or "")
    return OpInfo(
        name, tuple(attrs), _devices(op), _gradient(op), _source(formula or op), description
    )


def _devices(op: Any) -> str:
    if issubclass(op, ViewOp):
        return "any (a view)"
    if issubclass(op, FusedOp):
        return "any (decomposed)" if op.cuda is FusedOp.cuda else "cuda, cpu (decomposed)"
    return ", ".join(op.planned_on)


def _gradient(op: Any) -> str:
    has_rule = op.gradient is not OpExpr.gradient or op.decompose is not OpExpr.decompose
    if not has_rule or op.writes or issubclass(op, Generate):
        return "none"
    ways = {
        Pointwise.gradient: "from formula",
        OpExpr.gradient: "from decompose",
        FusedOp.gradient: "from decompose",
    }
    return ways.get(op.gradient, "written")


def _source(definition: Any) -> str:
    if getattr(definition, "__code__", None) is opcode("").__code__:
        return "csrc/common/opcodes.h"
    try:
        return inspect.getfile(definition).replace(PACKAGE, "miniflow/")
    except (TypeError, OSError):  # typed in at a prompt
        return definition.__module__
