"""How batch norm's CUDA kernels share out the work, for each of their two layouts."""

from __future__ import annotations

from typing import NamedTuple

from miniflow.runtime.params import constant
from miniflow.runtime.plan import Gpu, ceil_div, round_up

_WARP = 32
_TALLEST_SLAB = 2048  # in rows; for a taller slab, more blocks are worth a second launch


class Tiling(NamedTuple):
    file: str
    tile: tuple[int, ...]  # the last template arguments
    grid: tuple[int, ...]
    block: tuple[int, ...]
    pieces: int  # how many pieces each channel is cut into


def over_planes(batch: int, channels: int, length: int) -> Tiling:
    size, packs = (1, 8) if length % 4 else (4, 4)
    threads, most = ceil_div(batch * length, size * packs), constant("kBatchNormLanes")
    lanes = round_up(threads, _WARP)
    # Small teams overlap their work best, but each team must read every piece's measurements.
    if threads > most:
        lanes = 256 if threads <= 256 * most else most
    pieces, teams = ceil_div(threads, lanes), 4 if lanes == _WARP else 1
    blocks = ceil_div(channels * pieces, teams)
    return Tiling("batch_norm_planes.cu", (size, packs), (blocks,), (lanes, teams), pieces)


def over_columns(gpu: Gpu, rows: int, channels: int) -> Tiling:
    """Tile a channels-last matrix into slabs of columns.

    Wide slabs use whole cache lines. A short matrix gets narrower slabs, to have more blocks.
    """
    size, width, is_tall = 1 if channels % 4 else 4, 32, rows > _TALLEST_SLAB
    while width > 8 and channels < width * (1 if is_tall else gpu.multiprocessors // 2):
        width //= 2
    across, slabs = width // size, ceil_div(channels, width)
    wanted = ceil_div(rows, constant("kSlabRows"))
    down = min(round_up(wanted, _WARP // across), constant("kSlabThreads") // across)
    pieces = min(ceil_div(wanted, down), max(2 * gpu.multiprocessors // slabs, 1)) if is_tall else 1
    return Tiling("batch_norm_columns.cu", (size,), (slabs, pieces), (across, down), pieces)
