"""What the fused ops that work element by element have in common."""

from __future__ import annotations

from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.core.tensor import Tensor
from miniflow.ops.pointwise import Pointwise
from miniflow.primitives.formula.expr import Expr, load


class FusedPointwise(Pointwise):
    """An elementwise op on tensors of one dtype. Autocast casts them all to the first one's."""

    def operand_dtypes(self, autocast: dtypes.dtype | None, *metas: Any) -> list[Any]:
        first = metas[0] and metas[0].dtype
        castable = (dtypes.float32, *dtypes.HALF_FLOATS) if autocast else ()
        return [first if first in castable and m and m.dtype in castable else None for m in metas]


def same_floats(*operands: Meta) -> list[Expr]:
    """Check that the operands are floating tensors of one shape and dtype, and load each."""
    alike = len({(meta.shape, meta.dtype, meta.is_number) for meta in operands}) == 1
    require(alike, f"expected tensors of one shape and dtype, got {list(operands)}")
    require(operands[0].dtype.is_floating_point, f"expected floats, got {operands[0].dtype}")
    return [load(i, meta.dtype) for i, meta in enumerate(operands)]


def widened(x: Tensor) -> Tensor:
    """`x` in the type that kernels compute in, so that a composition also rounds only once."""
    return x.to(dtypes.compute_type(x.dtype))
