"""Matrix products on a GPU, by cuBLASLt."""

from __future__ import annotations

from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.elementwise import contiguous, copy
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.cublaslt import GemmStep, leading_dimension
from miniflow.runtime.plan import Plan, round_up

_WORTH_PADDING = 1 << 24  # multiplications
_WORTH_SPLITTING = 1 << 29  # likewise; below this the extra launches cost more than they gain
_LONG = 1024
_DEEP, _FEW_RESULTS = 8192, 1 << 17


def launch(
    plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, addend: Buffer | None
) -> None:
    """Plan a product on stacks of matrices.

    cuBLASLt's quick 16-bit kernels need sizes that divide by 8. So in a large product, the
    remainder of a long axis is split off into a small product of its own. So is that of the
    rows in a deep product with few results, such as the gradient of a head for 65 characters.
    Otherwise cuBLASLt would not share out the depth, and most of the GPU would be idle.
    """
    (_, m, k), n = a.shape, b.shape[2]
    is_deep = k >= _DEEP and c.meta.numel <= _FEW_RESULTS
    if (dtype := plan.gpu.library_dtype(a.dtype)) is not a.dtype:
        wide = plan.scratch(c.shape, dtype)
        launch(plan, wide, contiguous(plan, a, dtype), contiguous(plan, b, dtype), bias, addend)
        copy(plan, c, wide)
    elif a.dtype.itemsize != 2 or (c.meta.numel * k < _WORTH_SPLITTING and not is_deep):
        _launch_cublaslt(plan, c, a, b, bias, addend)
    elif parts := _end_and_rest(n):
        for part in parts:
            row, term = bias and bias.narrow(0, *part), addend and addend.narrow(2, *part)
            launch(plan, c.narrow(2, *part), a, b.narrow(2, *part), row, term)
    elif parts := _end_and_rest(m, 32 if is_deep else _LONG):
        for part in parts:
            term = addend and addend.narrow(1, *part)
            launch(plan, c.narrow(1, *part), a.narrow(1, *part), b, bias, term)
    elif parts := _end_and_rest(k):
        end, rest = parts  # the short end goes first, since rounding its small sum loses little
        _launch_cublaslt(plan, c, a.narrow(2, *end), b.narrow(1, *end), bias, addend)
        _launch_cublaslt(plan, c, a.narrow(2, *rest), b.narrow(1, *rest), None, c)
    else:
        _launch_cublaslt(plan, c, a, b, bias, addend)


def _end_and_rest(size: int, shortest: int = _LONG) -> list[tuple[int, int]]:
    """The (start, length) of the remainder and of the rest, or [] if splitting would not pay."""
    end = size % 8
    return [(size - end, end), (0, size - end)] if end and size > shortest else []


def _launch_cublaslt(
    plan: Plan, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, addend: Buffer | None
) -> None:
    # Tensor cores are several times slower on rows that start off a 16-byte boundary, as they do
    # with an odd vocabulary. Padded copies cost less than that.
    pads = a.dtype.itemsize == 2 and c.meta.numel * a.shape[2] >= _WORTH_PADDING
    a, b = _readable(plan, a, pads), _readable(plan, b, pads)
    result = _padded(plan, c) if pads and not c.rows_aligned else c
    fits = addend and addend.dtype is c.dtype and addend.meta.same_layout(result.meta)
    if addend and not (fits and addend.meta.aligned):
        copy(plan, result, addend)
        addend = result
    plan.add(GemmStep(result, a, b, bias and contiguous(plan, bias, c.dtype), addend))
    if result is not c:
        copy(plan, c, result)


def _padded(plan: Plan, like: Buffer) -> Buffer:
    count, rows, columns = like.shape
    pitch = round_up(columns, ALIGNMENT // like.dtype.itemsize)
    return plan.scratch((count, rows, pitch), like.dtype).narrow(2, 0, columns)


def _readable(plan: Plan, x: Buffer, must_align: bool) -> Buffer:
    """`x`, or a copy of it, with its rows or its columns contiguous."""
    order = (0, 2, 1) if x.strides[2] != 1 and x.strides[1] == 1 else (0, 1, 2)
    if leading_dimension(x.meta) and (x.permute(order).rows_aligned or not must_align):
        return x
    target = _padded(plan, x.permute(order)).permute(order)
    copy(plan, target, x)
    return target
