"""Lists and describes the ops.

There is no table to register an op in. The registry finds every subclass of OpExpr and, for a class
such as Formula whose attrs include `name`, every instance of that class.
"""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from miniflow.base import devices, dtypes
from miniflow.base.frames import PACKAGE
from miniflow.base.meta import Meta
from miniflow.core.op import OpExpr, ViewOp, instances_of
from miniflow.extension.fused_op import FusedOp
from miniflow.ops.functors import opcode
from miniflow.ops.pointwise import Formula, Generate, Pointwise, Result
from miniflow.primitives.formula.expr import loads
from miniflow.primitives.formula.printing import spelled


class OpInfo(NamedTuple):
    """What `ops` knows about one op.

    `attrs` names the op's static settings, `devices` says where it runs, `gradient` says how it is
    differentiated, and `source` is the file that defines it. `description` is the op's docstring,
    followed for a formula by its operands and the formula itself.
    """

    name: str
    attrs: tuple[str, ...]
    devices: str
    gradient: str
    source: str
    description: str


def ops() -> list[OpInfo]:
    """Every op that is defined, including gradient ops and your own ops, sorted by name."""
    found: dict[tuple[str, str], OpInfo] = {}
    for op in filter(_is_complete, _descendants(OpExpr)):
        named = instances_of(op) if "name" in op.attr_names else []
        infos = [_describe(op, expr.name, expr) for expr in named]
        if not named and not issubclass(op, Formula):
            infos = [_describe(op, name, None) for name in getattr(op, "names", [op.name])]
        for info in infos:
            # Variants that share a name, such as the gates of fused_glu, are listed as one op.
            earlier = found.get((info.name, info.source), info).description
            paragraphs = dict.fromkeys(f"{earlier}\n\n{info.description}".strip().split("\n\n"))
            found[info.name, info.source] = info._replace(description="\n\n".join(paragraphs))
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
        return op.windows is not ViewOp.windows and not op.__name__.startswith("_")
    if issubclass(op, Pointwise):
        return op.formulas is not Pointwise.formulas
    return op.infer is not OpExpr.infer and op.plan is not OpExpr.plan


def _describe(op: Any, name: str, expr: Any) -> OpInfo:
    """`expr` is the instance that has this name, or None if the op is the whole class `op`."""
    function = getattr(expr, "function", None)
    function = function and inspect.unwrap(getattr(function, "func", function))  # of a partial
    attrs = [attr for attr in op.attr_names if attr not in ("name", "function")]
    gradient, text = _gradient(op), inspect.cleandoc(op.__doc__ or "")
    if function and issubclass(op, Pointwise) and not issubclass(op, Generate):
        attrs = [attr for attr in attrs if attr not in ("result", "policy")]
        text = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{_formula_text(expr)}".strip()
        if getattr(expr, "result", None) in (Result.BOOL, Result.INTEGER):
            gradient = "none"
    return OpInfo(name, tuple(attrs), _devices(op), gradient, _source(function or op), text)


def _formula_text(expr: Any) -> str:
    """The op's operands, named after the parameters of its function, and its formula."""
    parameters = inspect.signature(expr.function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    heading = f"Operands: ({', '.join(names)})."
    dtype = dtypes.int64 if getattr(expr, "result", None) is Result.INTEGER else dtypes.float32
    try:
        formulas = expr.formulas(*[Meta([1], dtype, devices.CPU)] * len(names))
    except Exception:  # a user's function may refuse these operands, and must not break the list
        return heading
    results = ["result"] if len(formulas) == 1 else [f"result{i}" for i in range(len(formulas))]
    operands = [names[x.payload] for x in loads(formulas)]
    lines = re.sub(r"\bx(\d+)\b", lambda match: operands[int(match[1])], spelled(formulas, results))
    return f"{heading} For each element:\n{textwrap.indent(lines, '    ')}"


def _devices(op: Any) -> str:
    if issubclass(op, ViewOp):
        return "any (a view)"
    if issubclass(op, FusedOp):
        return "any (decomposed)" if op.cuda is FusedOp.cuda else "cuda, cpu (decomposed)"
    others = [kind for kind in OpExpr.planned_on if kind not in op.planned_on]
    decomposed = others if op.decompose is not OpExpr.decompose else []
    return ", ".join([*op.planned_on, *(f"{kind} (decomposed)" for kind in decomposed)])


def _gradient(op: Any) -> str:
    has_rule = op.gradient is not OpExpr.gradient or op.decompose is not OpExpr.decompose
    if not has_rule or op.writes or op.differentiable_outputs == 0 or issubclass(op, Generate):
        return "none"
    ways = {
        Pointwise.gradient: "from formula",
        OpExpr.gradient: "from decompose",
        FusedOp.gradient: "from decompose",
    }
    return ways.get(op.gradient, "written")


def _source(definition: Any) -> str:
    if getattr(definition, "__code__", None) in (opcode("", 1).__code__, opcode("", 2).__code__):
        return "csrc/common/opcodes.h"
    try:
        return Path(inspect.getfile(definition).replace(PACKAGE, "miniflow/")).as_posix()
    except (TypeError, OSError):  # it was typed at a prompt, so it has no file
        return definition.__module__
