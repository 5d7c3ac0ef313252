"""Plans layer norm and RMS norm. The formulas are in csrc/common/norm.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.rowwise import rows_field
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_REGISTERS = 65536  # the registers of one multiprocessor
_MOST_LANES = 512  # the largest team in which each thread can still have 128 registers


class Forward(NamedTuple):
    """The forward pass's matrices. Rows are contiguous, and gamma and beta have a single row."""

    x: Buffer
    gamma: Buffer | None
    beta: Buffer | None
    y: Buffer


class Backward(NamedTuple):
    """The backward pass's matrices. Rows are contiguous, and gamma has a single row."""

    dy: Buffer
    x: Buffer
    gamma: Buffer | None
    dx: Buffer | None


def holds_rows(plan: Plan, matrices: Forward | Backward) -> bool:
    """Whether these kernels can take the rows. On a GPU, a row must fit in a block's registers."""
    tile = _tile(matrices, 1)
    return not plan.is_cuda or tile.packs <= min(8, 32 // tile.size)


def _fields(matrices: Forward | Backward, mean: Buffer | None, inv_std: Buffer) -> dict[str, Any]:
    return {name: rows_field(matrix) for name, matrix in matrices._asdict().items()} | {
        "mean": mean,
        "inv_std": inv_std,
        "rows": matrices[0].shape[0],
        "width": matrices[0].shape[1],
        "compute_dtype": inv_std.dtype._code,
    }


class Tile(NamedTuple):
    """A CUDA block holds `teams` rows, each in `lanes` threads with `packs` packs of `size`."""

    size: int
    packs: int
    lanes: int
    teams: int


def _tile(matrices: Forward | Backward, wanted_packs: int) -> Tile:
    """The smallest team that holds a row with `wanted_packs` per thread, or else the largest."""
    given = list(filter(None, matrices))
    rows, width = given[0].shape
    size = ALIGNMENT // max(matrix.dtype.itemsize for matrix in given if matrix.shape[0] == rows)
    if width % size or not all(_packs_aligned(matrix, size) for matrix in given):
        size, wanted_packs = 1, 8
    lanes = 8
    while lanes < _MOST_LANES and width > size * lanes * (wanted_packs if lanes >= 16 else 1):
        lanes *= 2
    return Tile(size, ceil_div(width, size * lanes), lanes, 1)


def _packs_aligned(matrix: Buffer, size: int) -> bool:
    return matrix.meta.aligned and (matrix.shape[0] == 1 or matrix.strides[0] % size == 0)


def _types(matrices: Forward | Backward, inv_std: Buffer) -> list[Any]:
    return [inv_std.dtype, *(matrix.dtype if matrix else "Absent" for matrix in matrices)]


def _backward_tile(matrices: Backward, sums: int) -> Tile:
    """A block with as many teams as a multiprocessor has registers for."""
    tile = _tile(matrices, 3)
    loaded = sum(matrix.dtype.itemsize for matrix in matrices[:3] if matrix)
    computed = (1 + sums) * dtypes.compute_type(matrices.x.dtype).itemsize
    registers = 24 + tile.size * tile.packs * (loaded + computed) // 4
    threads = min(_REGISTERS // registers // 128 * 128, 640)
    return tile._replace(teams=max(threads // tile.lanes, 1))


def norm(
    plan: Plan, matrices: Forward, mean: Buffer | None, inv_std: Buffer, epsilon: Buffer
) -> None:
    params = Params("NormParams", **_fields(matrices, mean, inv_std), epsilon=epsilon)
    if not plan.is_cuda:
        plan.add(CpuStep("norm", params))
        return
    tile = _tile(matrices, 4)
    tile = tile._replace(teams=128 // tile.lanes) if tile.lanes <= 32 else tile
    function = kernel("norm.cu", "norm_rows", *_types(matrices, inv_std), bool(mean), *tile)
    blocks = ceil_div(matrices.x.shape[0], tile.teams)
    plan.add(KernelStep(function, params, blocks, tile.lanes * tile.teams))


def norm_grad(
    plan: Plan, matrices: Backward, mean: Buffer | None, inv_std: Buffer, sums: list[Buffer | None]
) -> None:
    """`sums` are the gradients of gamma and beta."""
    (rows, width), compute = matrices.dy.shape, inv_std.dtype
    fields = _fields(matrices, mean, inv_std)
    if not plan.is_cuda:
        # The pieces set the order of the sums, so they must not depend on the thread count.
        pieces = max(min(rows * width // 8192, rows // 16, 64), ceil_div(rows, 1024))
        finish = _sums_fields(plan, sums, compute, pieces, width)
        plan.add(CpuStep("norm_grad", Params("NormGradParams", **fields, sums=finish)))
        return
    tile = _backward_tile(matrices, len(sums) - sums.count(None))
    blocks = min(ceil_div(rows, tile.teams), plan.gpu.multiprocessors)
    finish = _sums_fields(plan, sums, compute, blocks, width)
    wanted = sum(1 << k for k, result in enumerate(sums) if result)
    function = kernel("norm.cu", "norm_rows_grad", *_types(matrices, inv_std), wanted, *tile)
    shared_bytes = tile.teams * width * compute.itemsize if tile.teams > 1 else 0
    params = Params("NormGradParams", **fields, sums=finish)
    plan.add(KernelStep(function, params, blocks, tile.lanes * tile.teams, shared_bytes))
    if any(sums):
        block = constant("kNormSumColumns"), constant("kNormSumPieces")
        grid = ceil_div(width, block[0]), len(sums)
        params = Params("NormSumsParams", **finish)
        plan.add(KernelStep(kernel("norm.cu", "norm_sums", compute), params, grid, block))


def _sums_fields(
    plan: Plan, sums: list[Buffer | None], dtype: dtypes.dtype, pieces: int, width: int
) -> dict[str, Any]:
    partials = plan.scratch((len(sums), pieces, width), dtype)
    results = list(map(rows_field, sums))
    return {"results": results, "partials": partials, "pieces": pieces, "width": width}
