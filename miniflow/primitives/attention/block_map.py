"""Plans a mask's block map, which tells attention the 64 x 64 blocks that it can skip.

csrc/common/block_map.h describes the map.
"""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.base.meta import Meta
from miniflow.primitives.attention.fields import by_head_fields
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cpu import CpuStep
from miniflow.runtime.cuda.kernel import kernel
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params
from miniflow.runtime.plan import Plan, ceil_div

_BLOCK = 64
_MOST_WARPS = 16


def map_metas(mask: Meta) -> tuple[Meta, Meta]:
    """The metas of a map's kinds and bits. A GPU also keeps each block's bits transposed."""
    batch, heads, queries, keys = mask.shape
    blocks = (batch, heads, ceil_div(queries, _BLOCK), ceil_div(keys, _BLOCK))
    words = _BLOCK * (2 if mask.device.type == "cuda" else 1)
    return mask.new(blocks, dtypes.uint8), mask.new((*blocks, words), dtypes.int64)


def map_fields(kinds: Buffer, bits: Buffer | None) -> dict[str, Any]:
    """The fields of the C++ struct `BlockMap`."""
    batch, heads, query_blocks, key_blocks = kinds.shape
    return {
        "kinds": kinds,
        "bits": bits,
        "batch_stride": heads * query_blocks * key_blocks if batch > 1 else 0,
        "head_stride": query_blocks * key_blocks if heads > 1 else 0,
        "query_blocks": query_blocks,
        "key_blocks": key_blocks,
    }


def map_blocks(plan: Plan, mask: Buffer, kinds: Buffer, bits: Buffer, is_only_mask: bool) -> None:
    if not kinds.meta.numel:
        return
    params = Params(
        "BlockMapParams",
        bias=by_head_fields(mask),
        map=map_fields(kinds, bits),
        dtype=mask.dtype._code,
        is_only_mask=is_only_mask,
        **dict(zip(("batch", "heads", "queries", "keys"), mask.shape)),
    )
    if not plan.is_cuda:
        plan.add(CpuStep("attention_block_map", params))
        return
    width = 16 // mask.dtype.itemsize
    width = width if mask.rows_aligned and mask.shape[3] % width == 0 else 1
    function = kernel("attention/block_map.cu", "attention_block_map", mask.dtype, width)
    warps = min(kinds.shape[3], _MOST_WARPS)
    plan.add(KernelStep(function, params, math.prod(kinds.shape[:3]), 32 * warps))
