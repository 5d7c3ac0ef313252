"""Plans the kernel of csrc/cuda/gemm/matvec.cuh, and generates its prologue and epilogues.

That kernel multiplies a few rows by a matrix of weights, as in decoding, and its header defines
octets, slices, parts and stretches. `_shape` sizes the blocks, and `_body` writes their code.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.formula.cuda_tiling import Tiling, packs_of
from miniflow.primitives.formula.cuda_writer import Writer, block, kernel_name, loop_type
from miniflow.primitives.formula.expr import load
from miniflow.primitives.formula.loop import BoundLoop
from miniflow.primitives.formula.rows import REDUCTIONS, TURNS, is_scattered
from miniflow.primitives.formula.space import Space
from miniflow.primitives.gemm.product import Formulas, Part, Product, is_window, lined_up, parts_of
from miniflow.runtime.cuda.kernel import Kernel, instance_name
from miniflow.runtime.cuda.steps import KernelStep
from miniflow.runtime.params import Params, constant
from miniflow.runtime.plan import Gpu, Plan, ceil_div, round_up

_SOURCE = """\
#include "cuda/gemm/matvec.cuh"
using Input = Operands<MatvecHead, {count}>;
__global__ void __launch_bounds__({threads}, {resident}) {name}(MF_PARAMS(Input) p) {{
  {matvec} matvec(p.head);
{body}
}}
"""
_COUNT = "[[maybe_unused]] constexpr int kCount = {}::kCount;"
_MOST_ROWS = {2: 8, 4: 4}  # by itemsize; on tensor cores, eight rows cost as much as one
_MOST_OCTETS = 32
_MOST_LOADS = 9
_SMALL_WEIGHTS = 6 << 20  # bytes
_MOST_HELD = 32  # the most elements of the left operand that a thread of the prologue holds


class _Shape(NamedTuple):
    """The shape of a block, which has a warp for each octet of columns and slice of the depth."""

    octets: int
    slices: int
    loads: int
    resident: int  # blocks that must fit on a multiprocessor

    @property
    def threads(self) -> int:
        return 32 * self.octets * self.slices


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _windows(part: Part) -> tuple[Sequence[int], int]:
    """The first column of each window, and the span of a stretch.

    Where rotary pairs the two halves of a head, each half counts as a window.
    """
    if "turn_halves" in _turns(part.space):
        span = part.space.width // 2
        return (part.first_columns[0], part.first_columns[0] + span), span
    return part.first_columns, part.space.width


def _reduces(space: Space) -> bool:
    return any(node.opcode in REDUCTIONS for node in space.nodes)


def _least_octets(part: Part) -> int:
    firsts, span = _windows(part)
    return len(firsts) * (_power_of_two(ceil_div(span, 8)) if _reduces(part.space) else 1)


def _shape(gpu: Gpu, product: Product, parts: list[Part]) -> _Shape:
    """Choose the shape of a block.

    A small matrix is spread over many threads, to cut latency. A large matrix needs many loads in
    flight, and few enough blocks that the prologue is not repeated too often.
    """
    (depth, columns), is_small = product.b.shape, product.b.meta.nbytes <= _SMALL_WEIGHTS
    wanted_loads, most_warps, resident = (5, 16, 512) if is_small else (_MOST_LOADS, 8, 768)
    steps = ceil_div(depth * product.b.dtype.itemsize, 4 * ALIGNMENT)
    octets = max(map(_least_octets, parts))
    slices = min(_power_of_two(ceil_div(steps, wanted_loads)), most_warps)
    while octets * slices < 8 and columns >= 32 * octets * gpu.multiprocessors:
        octets *= 2
    slices = max(min(slices, (16 if octets > 4 else most_warps) // octets), 4 // octets, 1)
    share = ceil_div(steps, slices)
    loads = ceil_div(share, ceil_div(share, _MOST_LOADS))
    return _Shape(octets, slices, loads, max(resident // (32 * octets * slices), 1))


def launch(plan: Plan, product: Product, formulas: Formulas) -> bool:
    """Plan the product and its formulas. Returns False if this kernel cannot do the work."""
    _, a, b, *_ = product
    rows, depth = a.shape
    is_readable = b.permute((1, 0)).rows_aligned and depth * b.dtype.itemsize % ALIGNMENT == 0
    if rows > _MOST_ROWS.get(a.dtype.itemsize, 0) or not is_readable:
        return False
    prologue = _prologue(product, formulas)
    parts = parts_of(product, formulas, dtypes.float32, adds_bias=False)
    if not (prologue and parts and _fit(prologue, parts)):
        return False
    shape, padded_rows = _shape(plan.gpu, product, parts), _power_of_two(rows)
    tiling = _prologue_tiling(prologue, shape.threads)
    shared_bytes = shape.slices * padded_rows * 8 * shape.octets * 4
    shared_bytes += rows * (round_up(depth, 64) + 32) * a.dtype.itemsize
    if tiling.size * tiling.packs > _MOST_HELD or shared_bytes > plan.gpu.shared_bytes - 2048:
        return False

    spaces = [prologue, *(part.space for part in parts)]
    segments = [
        ceil_div(span * len(firsts), 8 * shape.octets) for firsts, span in map(_windows, parts)
    ]
    fields = [space.fields(1, count, {}) for space, count in zip(spaces, [1, *segments])]
    counts = (part.stretches * count for part, count in zip(parts, segments))
    *first_blocks, blocks = itertools.accumulate(counts, initial=0)
    head = {"weights": b, "pitch": b.strides[1], "prologue": fields[0]["space"]}
    head["parts"] = list(map(_part_fields, parts, fields[1:], first_blocks))
    operands = [operand for each in fields for operand in each["operands"]]
    name = kernel_name("matvec", *spaces)
    epilogues = [(part, _epilogue_tiling(part, shape, padded_rows)) for part in parts]
    body = _body(prologue, tiling, epilogues, formulas.has_constant_right)
    # A large matrix is limited by memory, so the sooner the next kernel starts to load, the better.
    if b.meta.nbytes > _SMALL_WEIGHTS:
        body.insert(0, "let_next_kernel_start();")
    source = _SOURCE.format(
        name=name,
        count=len(operands),
        threads=shape.threads,
        resident=shape.resident,
        matvec=instance_name("Matvec", a.dtype, b.dtype, padded_rows, len(parts), *shape[:3]),
        body=textwrap.indent("\n".join(body), "  "),
    )
    params = Params("MatvecParams", head=head, operands=operands)
    params = params.cut_after("operands", len(operands))
    step = KernelStep(Kernel(source, name), params, blocks, shape.threads, shared_bytes)
    step.starts_early = True
    plan.add(step)
    return True


def _prologue(product: Product, formulas: Formulas) -> Space | None:
    """The prologue's space. Its first output is the left operand, which stays in shared memory."""
    a = product.a
    if not formulas.prologue:  # just copy a, which may have any layout, to a dense stand-in
        like = a.view(a.shape, (a.shape[1], 1))._replace(slot=-1)
        part = lined_up(BoundLoop(a.shape, [load(0, a.dtype)], [a], [like]), like)
        return part and part.space
    loop = formulas.prologue
    pairs = list(zip(loop.formulas, loop.outputs))
    left = [pair for pair in pairs if is_window(pair[1], a)]
    pairs = left + [pair for pair in pairs if formulas.stores_left or not is_window(pair[1], a)]
    part = lined_up(loop._replace(formulas=[y for y, _ in pairs], outputs=[y for _, y in pairs]), a)
    is_whole = part and len(left) == 1 and part.space.width == a.shape[1]
    return part.space if part and is_whole and not _turns(part.space) else None


def _turns(space: Space) -> set[str]:
    return {node.opcode for node in space.nodes if node.opcode in TURNS}


def _fit(prologue: Space, parts: list[Part]) -> bool:
    spaces = [prologue, *(part.space for part in parts)]

    def checks(space: Space) -> int:
        return sum(x.opcode == "require" or is_scattered(x) for x in space.nodes)

    return (
        len(parts) <= constant("kMaxParts")
        and sum(len(space.buffers) for space in spaces) <= constant("kMaxMatvecOperands")
        and all(not space.sums and checks(space) <= 1 for space in spaces)
        and all(_least_octets(part) <= _MOST_OCTETS for part in parts)
        and all(len(part.first_columns) == 1 for part in parts if part.space.is_coupled)
    )


def _prologue_tiling(space: Space, threads: int) -> Tiling:
    size = packs_of(space)[0]
    while space.width % size:
        size //= 2
    count = space.width // size
    # A team of several warps needs a hardware barrier of its own, and only 15 are free.
    lanes = 32 if count <= 32 else min(max(_power_of_two(count), threads // 8), threads)
    return Tiling(size, ceil_div(count, lanes), lanes, threads // lanes, "kWhole", 0)


def _epilogue_tiling(part: Part, shape: _Shape, rows: int) -> Tiling:
    """Tile an epilogue so that a thread takes single elements, or both of a rotary pair."""
    columns, turns = 8 * shape.octets // len(part.first_columns), _turns(part.space)
    size = 2 if "turn_neighbours" in turns else 1
    lanes = min(columns // (2 if turns else 1), 32, shape.threads // rows)
    packing = "kHalves" if "turn_halves" in turns else "kWhole"
    return Tiling(size, columns // (size * lanes), lanes, shape.threads // lanes, packing, 0)


def _part_fields(part: Part, fields: dict[str, Any], first_block: int) -> dict[str, Any]:
    firsts, span = _windows(part)
    return {
        "span": span,
        "space": fields["space"],
        "first_block": first_block,
        "stretches": part.stretches,
        "windows": len(firsts),
        "first_columns": firsts,
    }


def _body(
    prologue: Space, tiling: Tiling, epilogues: list[tuple[Part, Tiling]], is_constant: bool
) -> list[str]:
    """The kernel's body. The epilogues load before the prologue runs, so the latencies overlap."""
    left = {prologue.outputs[0][0]: "matvec.keep_left(at, row, {});"}
    writer = Writer(prologue, tiling, on_chip=left)
    head = "matvec.prologue<At>(p.operands, [&](At& at, int row)"
    # Prefetch small weights, such as a norm's, which have left the cache since the last token.
    prefetches = block(head, (writer.prefetch(x.payload) for x in prologue.loaded_arrays), ");")
    before = block(head, [_COUNT.format("At"), *writer.row_body()], ");")
    loops = [f"using At = {loop_type(prologue, tiling)};"]
    loads, after, first = [], [], len(prologue.buffers)
    for number, (part, tiling) in enumerate(epilogues):
        at, space, writer = f"at{number}", part.space, Writer(part.space, tiling)
        loop = f"matvec.epilogue<{loop_type(space, tiling)}>({number}, p.operands + {first})"
        loops.append(f"auto {at} = {loop};")
        first += len(space.buffers)
        for node in (node for node in space.nodes if node.opcode == "load"):
            if (i := node.payload) in part.windows:
                writer.on_chip[i] = f"matvec.product<{part.windows[i]}>(at)"
                continue
            loads.append(f"const auto {at}_x{i} = {writer.load(node, at)};")
            prefetches += [writer.prefetch(i, at)] * (node not in space.per_row)
            writer.on_chip[i] = f"{at}_x{i}"
        lines = [f"auto& at = {at};", _COUNT.format(f"decltype({at})"), *writer.row_body()]
        after += block(f"if (matvec.is_in({number}, at{number}))", lines)
    enter = block(f"matvec.enter<{str(is_constant).lower()}>([&]", prefetches, ");")
    return [*loops, *enter, *loads, *before, "matvec.multiply();", *after]
