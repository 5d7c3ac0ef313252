"""Plans layer norm and RMS norm. The formulas are in csrc/common/norm.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.primitives.elementwise import elementwise
from miniflow.primitives.formula.expr import Expr, apply, load, uniform, where
from miniflow.primitives.reduce import reduce
from miniflow.primitives.rowwise import pack_size, reduced, rows_field
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Plan, ceil_div

_REGISTERS = 65536  # of a multiprocessor
_MOST_LANES = 512  # each of these threads may still have 128 registers


class Forward(NamedTuple):
    """Matrices with contiguous rows, of which gamma, beta and bias have one."""

    x: Buffer
    gamma: Buffer | None
    beta: Buffer | None
    bias: Buffer | None
    skip: Buffer | None
    y: Buffer
    total: Buffer | None


class Backward(NamedTuple):
    """Matrices with contiguous rows, of which gamma has one."""

    dy: Buffer
    d_total: Buffer | None
    total: Buffer
    gamma: Buffer | None
    dx: Buffer | None
    d_skip: Buffer | None


class Shared(NamedTuple):
    """What both directions take: contiguous statistics, and the prologue's numbers."""

    mean: Buffer | None
    inv_std: Buffer
    alpha: Buffer | None
    key: Buffer | None
    probability: Buffer | None
    scale: Buffer | None


def _fields(matrices: Forward | Backward, shared: Shared) -> dict[str, Any]:
    mean, inv_std, alpha, key, probability, scale = shared
    return {name: rows_field(matrix) for name, matrix in matrices._asdict().items()} | {
        "mean": mean,
        "inv_std": inv_std,
        "rows": matrices[0].shape[0],
        "width": matrices[0].shape[1],
        "compute_dtype": inv_std.dtype._code,
        "alpha": alpha,
        "dropout": key and {"enabled": 1, "key": key, "probability": probability, "scale": scale},
    }


class Tile(NamedTuple):
    """How a CUDA block holds `teams` rows: in `lanes` threads each, with `packs` of `size`."""

    size: int
    packs: int
    lanes: int
    teams: int


def _tile(matrices: Forward | Backward, wanted_packs: int) -> Tile | None:
    """The smallest team that holds a row in `wanted_packs` each. None if no block can hold it."""
    given = list(filter(None, matrices))
    rows, width = given[0].shape
    size = pack_size([matrix for matrix in given if matrix.shape[0] == rows])
    if width % size or not all(_packs_aligned(matrix, size) for matrix in given):
        size, wanted_packs = 1, 8
    lanes = 8
    while lanes < _MOST_LANES and width > size * lanes * (wanted_packs if lanes >= 16 else 1):
        lanes *= 2
    packs = ceil_div(width, size * lanes)
    return Tile(size, packs, lanes, 1) if packs <= min(8, 32 // size) else None


def _packs_aligned(matrix: Buffer, size: int) -> bool:
    return matrix.meta.aligned and (matrix.shape[0] == 1 or matrix.strides[0] % size == 0)


def _types(matrices: Forward | Backward, shared: Shared) -> list[Any]:
    return [shared.inv_std.dtype, *(matrix.dtype if matrix else "Absent" for matrix in matrices)]


def _forward_tile(matrices: Forward) -> Tile | None:
    tile = _tile(matrices, 4)
    return tile._replace(teams=128 // tile.lanes) if tile and tile.lanes <= 32 else tile


def _backward_tile(matrices: Backward, sums: int) -> Tile | None:
    """As many teams as a multiprocessor has registers for."""
    if not (tile := _tile(matrices, 3)):
        return None
    loaded = sum(matrix.dtype.itemsize for matrix in matrices[:4] if matrix)
    computed = (1 + sums) * dtypes.compute_type(matrices.total.dtype).itemsize
    registers = 24 + tile.size * tile.packs * (loaded + computed) // 4
    threads = min(_REGISTERS // registers // 128 * 128, 640)
    return tile._replace(teams=max(threads // tile.lanes, 1))


def norm(plan: Plan, matrices: Forward, shared: Shared, epsilon: Buffer) -> None:
    params = Params("NormParams", **_fields(matrices, shared), epsilon=epsilon)
    if not plan.is_cuda:
        plan.add(CpuStep("norm", params))
    elif tile := _forward_tile(matrices):
        options = bool(shared.mean), bool(shared.key)
        function = kernel("norm.cu", "norm_rows", *_types(matrices, shared), *options, *tile)
        blocks = ceil_div(matrices.x.shape[0], tile.teams)
        plan.add(KernelStep(function, params, blocks, tile.lanes * tile.teams))
    else:
        wide_norm(plan, matrices, shared, epsilon)


def norm_grad(plan: Plan, matrices: Backward, shared: Shared, sums: list[Buffer | None]) -> None:
    """`sums` are the gradients of gamma, beta and bias."""
    (rows, width), compute = matrices.dy.shape, shared.inv_std.dtype
    if not plan.is_cuda:
        # Not a function of the number of threads, so neither are the sums.
        pieces = max(min(rows * width // 8192, rows // 16, 64), ceil_div(rows, 1024))
        finish = _sums_fields(plan, sums, compute, pieces, width)
        plan.add(
            CpuStep("norm_grad", Params("NormGradParams", **_fields(matrices, shared), sums=finish))
        )
        return
    if not (tile := _backward_tile(matrices, len(sums) - sums.count(None))):
        wide_norm_grad(plan, matrices, shared, sums)
        return
    blocks = min(ceil_div(rows, tile.teams), plan.gpu.multiprocessors)
    finish = _sums_fields(plan, sums, compute, blocks, width)
    options = sum(1 << k for k, result in enumerate(sums) if result), bool(shared.key)
    plan.add(
        KernelStep(
            kernel("norm.cu", "norm_rows_grad", *_types(matrices, shared), *options, *tile),
            Params("NormGradParams", **_fields(matrices, shared), sums=finish),
            blocks,
            tile.lanes * tile.teams,
            tile.teams * width * compute.itemsize if tile.teams > 1 else 0,
        )
    )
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


class _Formulas:
    """Lets formulas name buffers. Rows too wide for a block's registers are normalised so, in
    several passes that each spread over the whole GPU."""

    def __init__(self, plan: Plan, like: Buffer, shared: Shared) -> None:
        self.plan, self.shared, self.inputs = plan, shared, [like]
        self.rows, self.width = like.shape
        self.dtype = shared.inv_std.dtype

    def read(self, buffer: Buffer) -> Expr:
        self.inputs.append(buffer)
        return load(len(self.inputs) - 1, buffer.dtype).cast(self.dtype)

    def write(self, buffer: Buffer, formula: Expr) -> Expr:
        elementwise(self.plan, [formula], self.inputs, [buffer])
        return self.read(buffer)

    def column(self, statistic: Buffer) -> Buffer:
        return statistic.view((self.rows, 1), (1, 1))

    def row_mean(self, formula: Expr) -> Expr:
        return self.read(reduced(self.plan, "sum", formula, self.inputs, 1)) / self.width

    def dropped(self, formula: Expr) -> Expr:
        _, _, _, key, probability, scale = self.shared
        if not (key and probability and scale):
            return formula
        self.inputs.append(key)
        drawn = uniform(load(len(self.inputs) - 1, key.dtype))
        keeps = drawn >= self.read(probability).cast(dtypes.float32)
        return formula * where(keeps, self.read(scale), 0)


def wide_norm(plan: Plan, matrices: Forward, shared: Shared, epsilon: Buffer) -> None:
    x, gamma, beta, bias, skip, y, total = matrices
    f = _Formulas(plan, x, shared)
    value = f.dropped(f.read(x) + f.read(bias) if bias else f.read(x))
    if skip and shared.alpha:
        value += f.read(shared.alpha) * f.read(skip)
    if total:
        value = f.write(total, value)
    if shared.mean:
        rough = f.row_mean(value)
        value -= f.write(f.column(shared.mean), rough + f.row_mean(value - rough))
    inv_std = apply("rsqrt", f.row_mean(value * value) + f.read(epsilon))
    value *= f.write(f.column(shared.inv_std), inv_std)
    value = value * f.read(gamma) if gamma else value
    f.write(y, value + f.read(beta) if beta else value)


def wide_norm_grad(
    plan: Plan, matrices: Backward, shared: Shared, sums: list[Buffer | None]
) -> None:
    dy, d_total, total, gamma, dx, d_skip = matrices
    f = _Formulas(plan, dy, shared)
    inv_std, gradient, value = f.read(f.column(shared.inv_std)), f.read(dy), f.read(total)
    normal = (value - f.read(f.column(shared.mean)) if shared.mean else value) * inv_std
    u = gradient * f.read(gamma) if gamma else gradient
    d = inv_std * ((u - f.row_mean(u) if shared.mean else u) - normal * f.row_mean(u * normal))
    d = d + f.read(d_total) if d_total else d
    if d_skip and shared.alpha:
        f.write(d_skip, f.read(shared.alpha) * d)
    d = f.dropped(d)
    if dx:
        f.write(dx, d)
    terms = plan.scratch(dy.shape, f.dtype)
    for result, formula in zip(sums, (gradient * normal, gradient, d)):
        if result:
            f.write(terms, formula)
            reduce(plan, "sum", result, terms, [0])
