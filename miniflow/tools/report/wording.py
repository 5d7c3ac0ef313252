"""How the page spells ops, layouts, sizes and formulas."""

from __future__ import annotations

from miniflow.base.meta import Meta
from miniflow.core.op import OpExpr
from miniflow.lazy.passes.nest import FusedLoop
from miniflow.ops.inplace import Update
from miniflow.ops.loop_op import LoopOp
from miniflow.ops.pointwise import Pointwise


def is_elementwise(expr: OpExpr) -> bool:
    return isinstance(expr, Pointwise | Update)


def has_formulas(expr: OpExpr) -> bool:
    return isinstance(expr, LoopOp | Update)


def kind_of(expr: OpExpr) -> str:
    is_anchor = isinstance(expr, FusedLoop) and expr.row
    return (
        "fused"
        if expr.is_fused or is_anchor
        else "elementwise"
        if is_elementwise(expr)
        else "other"
    )


def short_meta(meta: Meta) -> str:
    return f"{meta.dtype._name}[{','.join(map(str, meta.shape))}]"


def in_units(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} GiB"
