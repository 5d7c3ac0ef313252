"""The two views between complex numbers and pairs of reals. No kernel sees a complex dtype."""

from __future__ import annotations

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.core.methods import method
from miniflow.core.node import Context
from miniflow.core.op import ViewOp, Window
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.convert import Copy
from miniflow.ops.views import Region

__all__ = ["view_as_complex", "view_as_real"]


class _Retyping(ViewOp):
    def windows(self, x: Meta) -> Window:
        return x.shape, x.strides, 0


class ViewAsReal(_Retyping):
    """Views its one operand, a complex tensor, as reals with a new last dim of size 2."""

    def retyped(self, x: Meta) -> Meta:
        require(x.dtype.is_complex, f"expected a complex tensor, got {x}")
        strides = (*(2 * stride for stride in x.strides), 1)
        return Meta((*x.shape, 2), dtypes.PART_OF[x.dtype], x.device, strides, x.aligned)

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return view_as_complex(dy if _holds_pairs(dy._meta) else Copy(dy.dtype, True)(dy))


class ViewAsComplex(_Retyping):
    """Views its one operand, a real tensor with a last dim of size 2, as complex numbers."""

    def retyped(self, x: Meta) -> Meta:
        is_valid = x.dtype in dtypes.PART_OF.values() and x.shape[-1:] == (2,)
        require(is_valid, f"expected float32 or float64 with a last size of 2, got {x}")
        require(_holds_pairs(x), f"the last stride must be 1 and the others even, got {x}")
        strides = [stride // 2 for stride in x.strides[:-1]]
        return Meta(x.shape[:-1], dtypes.complex_of(x.dtype), x.device, strides, x.aligned)

    def gradient(self, ctx: Context, dy: Tensor) -> Tensor:
        return view_as_real(dy)


def _holds_pairs(x: Meta) -> bool:
    steps = [stride for size, stride in zip(x.shape[:-1], x.strides) if size > 1]
    return not x.numel or (x.strides[-1] == 1 and not any(step % 2 for step in steps))


def view_as_real(input: Tensor) -> Tensor:
    """The same memory as reals, with a last dim for the real and the imaginary part."""
    require_tensor("view_as_real", input)
    return ViewAsReal()(input)


def view_as_complex(input: Tensor) -> Tensor:
    """The same memory as complex numbers, one for each pair along the last dim."""
    require_tensor("view_as_complex", input)
    return ViewAsComplex()(input)


def complex_from_new(pairs: Tensor) -> Tensor:
    """`view_as_complex` of a temporary. Nothing else holds `pairs`, so the result has no base."""
    z = ViewAsComplex()(pairs)
    z._base = z._base_edge = None
    return z


@method
def _retyped_from(view: Tensor, base: Tensor) -> Tensor:
    """Take `view` from `base` again, where one of the two is complex and the other real."""
    if base.dtype.is_complex:
        return Region.of(view, base)(view_as_real(base))
    return view_as_complex(Region.of(view_as_real(view.detach()), base)(base))
