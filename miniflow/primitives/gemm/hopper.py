"""Plans the kernel of csrc/cuda/gemm/hopper.cuh, and generates its epilogue.

`launch` checks that the kernel suits the product, picks a tile width, and fills in `_SOURCE` with
the lines that `formula/cuda_writer.py` writes for the epilogue's formulas.
"""

from __future__ import annotations

import textwrap
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.primitives.formula.cuda_tiling import Tiling, access
from miniflow.primitives.formula.cuda_writer import Writer, block, kernel_name, loop_type
from miniflow.primitives.formula.loop import launch_in_pieces
from miniflow.primitives.formula.space import Space
from miniflow.primitives.gemm.product import Formulas, Part, Product, lone_part, parts_of
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda.kernel import Kernel, instance_name
from miniflow.runtime.cuda.tma import TensorMapStep, can_be_read
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Gpu, Plan, ceil_div

_SOURCE = """\
#include "cuda/gemm/hopper.cuh"
using Input = Operands<HopperGemmHead, {count}>;
using At = {loop};
__global__ void {cluster}__launch_bounds__({threads}, 1)
    {name}(MF_PARAMS(Input) p, MF_PARAMS(GemmMaps) maps) {{
  {gemm} gemm(p.head);
  gemm.run<At>(maps, p.operands, [&](At& at) {{
    constexpr int kCount = At::kCount;
{body}
  }});
}}
"""
NAME = "gemm"  # the prefix of these kernels' names
_ROWS = 128  # the rows of a tile
_PACK = 8
_SLOTS = {256: 3, 192: 4, 128: 6, 64: 8}  # by a tile's columns: the slots that fit shared memory
_MOST_LOADED = 80  # the most bytes that a finisher's thread may load for one row
_SHALLOW = 1024


class _Tiles(NamedTuple):
    columns: int
    cluster: int
    total: int

    @property
    def finishers(self) -> int:
        return 3 if self.columns == 192 else 4

    @property
    def threads(self) -> int:
        return 256 + 2 * 32 * self.finishers + (128 if self.columns == 256 else 32)

    @property
    def shared_bytes(self) -> int:
        slots = _SLOTS[self.columns] * (_ROWS + self.columns) * 128
        return slots + _ROWS * self.columns * 2 + 8 * self.columns + 256


def _tiles(gpu: Gpu, rows: int, width: int, windows: int) -> _Tiles:
    """Choose the tiles that leave the busiest multiprocessor the least work.

    The cost favours wide tiles, which load less for each result.
    """

    def tiles(columns: int) -> _Tiles:
        across = ceil_div(width, columns // windows)
        is_shared = columns > 64 and rows > _ROWS and rows * across > _ROWS * gpu.multiprocessors
        cluster = 2 if is_shared else 1
        return _Tiles(columns, cluster, ceil_div(rows, _ROWS * cluster) * cluster * across)

    def cost(each: _Tiles) -> int:
        return ceil_div(each.total, gpu.multiprocessors) * (each.columns + 48)

    return min((tiles(columns) for columns in _SLOTS if columns % (64 * windows) == 0), key=cost)


def is_likely_quicker(gpu: Gpu, product: Product) -> bool:
    """Guess whether this kernel beats cuBLASLt followed by a separate kernel for the formulas.

    cuBLASLt wins on a deep product with few tiles, because it can split the depth among blocks.
    """
    return (
        product.a.shape[-1] <= _SHALLOW or product.c.meta.numel >= gpu.multiprocessors * _ROWS * 128
    )


def _mapped(x: Buffer) -> tuple[Buffer, bool] | None:
    """View a [rows, depth] operand as TMA reads it, and say whether that view is transposed."""
    is_across = x.strides[1] != 1
    x = x.permute((1, 0)) if is_across else x
    return (x, is_across) if can_be_read(x) else None


def launch(plan: Plan, product: Product, formulas: Formulas) -> bool:
    """Plan the product and its epilogue. Returns False if this kernel cannot do the work."""
    c, a, b, bias, *_ = product
    left, right = _mapped(a), _mapped(b.permute((1, 0)))
    is_half = a.dtype in dtypes.HALF_FLOATS and a.dtype is b.dtype is c.dtype
    if plan.gpu.capability != 90 or formulas.prologue or not (is_half and left and right):
        return False
    part = lone_part(parts_of(product, formulas, c.dtype, adds_bias=True), product)
    if not part or (bias and bias.strides != (1,)):
        return False
    windows = len(part.first_columns)
    tiles = _tiles(plan.gpu, c.shape[0], part.width, windows)
    lanes = tiles.columns // windows // (tiles.finishers * _PACK)
    tiling = Tiling(_PACK, 1, lanes, 32 // lanes, "kRagged" if part.width % _PACK else "kWhole", 0)
    if part.first_columns[-1] % _PACK or not _is_light(part, tiling):
        return False
    options = (tiles.columns, windows, _SLOTS[tiles.columns], tiles.cluster, left[1], right[1])

    def step(space: Space, fields: dict[str, Any]) -> TensorMapStep:
        name = kernel_name(NAME, space)
        source = _SOURCE.format(
            name=name,
            count=len(space.buffers),
            loop=loop_type(space, tiling),
            cluster="__cluster_dims__(2, 1, 1) " * (tiles.cluster == 2),
            threads=tiles.threads,
            gemm=instance_name("HopperGemm", a.dtype, *options, bias is not None),
            body=textwrap.indent("\n".join(_epilogue(space, tiling, part.windows)), "    "),
        )
        head = {"depth": a.shape[1], "second_window": part.first_columns[-1], "bias": bias}
        head["space"], operands = fields["space"], fields["operands"]
        params = Params("HopperGemmParams", head=head, operands=operands)
        blocks = min(tiles.total, plan.gpu.multiprocessors // tiles.cluster * tiles.cluster)
        shape = (blocks, tiles.threads, tiles.shared_bytes)
        params = params.cut_after("operands", len(operands))
        return TensorMapStep(Kernel(source, name), params, shape, [left[0], right[0]])

    launch_in_pieces(plan, part.space, ceil_div(c.shape[0], 64), 1, step)
    return True


def _is_light(part: Part, tiling: Tiling) -> bool:
    """Whether the epilogue is light enough for the finishers, the warps that run it.

    A finisher has few registers, and no time for rows that it cannot load and store in packs. The
    epilogue must not check its values either, since tuning runs it on memory with arbitrary
    contents.
    """
    space = part.space
    whole = [number for number, x in enumerate(space.buffers) if not x.meta.has_repeats]
    return (
        all(access(space, tiling, number) == "kPacked" for number in whole)
        and len(space.sums) <= 2
        and _PACK * sum(x.dtype.itemsize for x in space.loaded_arrays) <= _MOST_LOADED
        and not any(x.dtype is dtypes.float64 and x not in space.per_row for x in space.nodes)
        and not any(x.opcode == "require" for x in space.nodes)
    )


def _epilogue(space: Space, tiling: Tiling, windows: dict[int, int]) -> list[str]:
    on_chip = {i: f"gemm.product<{window}>(at)" for i, window in windows.items()}
    writer, loads = Writer(space, tiling, on_chip=on_chip), space.loaded_arrays
    fields = (f"At::Elements<{x.dtype._c_type}> x{x.payload};" for x in loads)
    values = ", ".join(map(writer.load, loads))
    writer.on_chip = {x.payload: f"inputs.x{x.payload}" for x in loads}
    prefetches = (writer.prefetch(x.payload) for x in loads if x.payload not in windows)
    head = "gemm.for_each_row(at, prefetch, load, [&](Inputs inputs)"
    return [
        *block("struct Inputs", fields, ";"),
        *block("const auto prefetch = [&]", prefetches, ";"),
        *block("const auto load = [&]", [f"return Inputs{{{values}}};"], ";"),
        *writer.with_sums(block(head, writer.row_body(), ");")),
    ]
