"""Decides how the threads of a generated kernel share the work. See csrc/cuda/loop.cuh.

A pack is a few neighbouring elements that are loaded together, and a team is the threads that share
a row. `tiling` picks one of five schemes: plain elementwise work, sums down the columns, rows held
in registers, such rows with sums as well, or rows so wide that they must stream.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from miniflow.base.meta import ALIGNMENT
from miniflow.primitives.formula.rows import TURNS
from miniflow.primitives.formula.space import Space, first_position, is_positions
from miniflow.runtime.plan import Plan, ceil_div

_MOST_LANES = 512  # the largest team in which each thread can still have 128 registers
_MOST_HELD = 32  # the most elements of a row that one thread holds in registers


class Tiling(NamedTuple):
    size: int  # elements in a pack
    packs: int  # packs in each thread
    lanes: int  # threads in a team
    teams: int  # teams in a block
    packing: str
    leader: int  # the operand whose alignment the packs follow
    pieces: int = 1
    segments: int = 1
    streams: bool = False  # the row passes through in chunks, once for each stage of reductions
    resident: int = 0  # blocks that must fit on a multiprocessor; 0 leaves that to the compiler

    @property
    def threads(self) -> int:
        return self.lanes * self.teams


def tiling(plan: Plan, space: Space) -> Tiling:
    size, packing, leader = packs_of(space)
    count = ceil_div(space.width + (size - 1) * (packing == "kShifted"), size)  # packs in a row
    if space.is_flat:
        return Tiling(size, 1, 256, 1, packing, leader, segments=ceil_div(count, 256))
    if not space.is_coupled:
        return _for_sums(plan, space, Tiling(size, 1, 1, 1, packing, leader), count)
    lanes, packs = _team(plan, space, size, count, packing)
    held = Tiling(size, packs, lanes, max(128 // lanes, 1), packing, leader)
    if space.sums:
        return _persistent(plan, space, held)
    if packs * size > _MOST_HELD or packs > 8:
        return Tiling(size, 4, _MOST_LANES, 1, packing, leader, space.rows, 1, True, 2)
    return held._replace(pieces=ceil_div(space.rows, held.teams))


def packs_of(space: Space) -> tuple[int, str, int]:
    """Return the size of a pack, how packs lie in a row, and the operand that decides that."""
    sums = dict(space.sums)
    walking = [
        (number, x)
        for number, x in enumerate(space.buffers)
        if x.strides[-1] and not is_positions(x) and number not in sums
    ]
    largest = [(number, x) for number, x in walking if not x.meta.has_repeats] or walking
    if not largest:
        return 1, "kWhole", 0
    # A row that is held in registers gets packs of 16 bytes of its widest operand. Other work gets
    # packs of 16 bytes of its narrowest operand.
    itemsizes = [x.dtype.itemsize for _, x in (walking if space.is_flat else largest)]
    size = min(ALIGNMENT // (max if space.is_coupled else min)(itemsizes), 8)
    leader, x = largest[0]
    if turns := {node.opcode for node in space.nodes} & set(TURNS):
        (turn,) = turns
        if turn == "turn_halves":
            return math.gcd(size, space.width // 2), "kHalves", leader
        return math.gcd(size, space.width), "kWhole", leader
    if space.row_axes > 1:
        return math.gcd(size, space.shape[-1]), "kWhole", leader
    if x.strides[-1] == 1 and any(stride % size for stride in x.strides[:-1]):
        if not sums and x.meta.aligned:
            return size, "kShifted", leader
        size = math.gcd(size, *x.strides[:-1])
    return size, "kRagged" if space.width % size else "kWhole", leader


def _team(plan: Plan, space: Space, size: int, count: int, packing: str) -> tuple[int, int]:
    """Return (lanes, packs) for a row that is held in registers.

    Teams are kept small, since every thread pays for its own set-up and for the reductions.
    """
    halves = 2 if packing == "kHalves" else 1
    is_heavy = space.sums or (size == 8 and _registers(space, _MOST_HELD) > 64)
    wanted = 8 if size == 1 else 3 if is_heavy else 4
    if space.rows * min(count, _MOST_LANES) <= _MOST_LANES * plan.gpu.multiprocessors:
        wanted = 1  # there are too few rows to hide latency, so use more threads for each
    count, wanted, lanes = ceil_div(count, halves), ceil_div(wanted, halves), 1
    while lanes < _MOST_LANES and count > lanes * (wanted if lanes >= 8 else 1):
        lanes *= 2
    return lanes, halves * ceil_div(count, lanes)


def _registers(space: Space, held: int) -> int:
    """Estimate a thread's registers, if it holds `held` elements of each load and each sum."""
    loaded = sum(
        max(space.buffers[node.payload].dtype.itemsize, 4)
        for node in space.nodes
        if node.opcode == "load" and node not in space.per_row
    )
    summed = sum(formula.dtype.itemsize for _, formula in space.sums)
    return 32 + held * (loaded + summed) // 4


def _persistent(plan: Plan, space: Space, held: Tiling) -> Tiling:
    """Tile rows that are reduced and also summed down, as in the gradient of a norm.

    There is one block for each multiprocessor. A team takes many rows, and keeps its sums in
    registers.
    """
    multiprocessors = plan.gpu.multiprocessors
    is_light = _registers(space, held.size * held.packs) <= 128
    has_work = space.rows * held.lanes > 256 * multiprocessors
    teams = max((512 if is_light and has_work else 256) // held.lanes, 1)
    pieces = min(ceil_div(space.group_rows, teams), multiprocessors // space.groups)
    return held._replace(teams=teams, pieces=max(pieces, 1), resident=1)


def _for_sums(plan: Plan, space: Space, packs: Tiling, count: int) -> Tiling:
    """Tile sums that need no reduction along the row, by cutting the columns into strips.

    With narrow strips a block can take all the rows, so that no second launch is needed.
    """
    is_small = space.rows * space.width <= 1 << 21
    # Sums alone can make do with few blocks, but any other output would be slowed down by that.
    is_short = is_small and space.group_rows <= 1024 and len(space.sums) == len(space.formulas)
    is_narrow = is_short and not all(space.is_row_output(number) for number, _ in space.sums)
    # If there are enough columns, each thread adds up all the rows of its own columns.
    is_wide = space.group_rows < (128 if count >= 256 * plan.gpu.multiprocessors else 8)
    lanes, widest = 1, 256 if is_wide else 4 if is_narrow else 32
    while lanes < min(count, widest):
        lanes *= 2
    each = 2 if not is_small and _registers(space, 2 * packs.size) <= 80 else 1
    resident = min(max(320 // _registers(space, each * packs.size), 1), 4)
    teams, segments = 256 // lanes, ceil_div(count, lanes * each)
    is_whole = is_short or (is_wide and count >= 256)
    wanted = 1 if is_whole else resident * plan.gpu.multiprocessors // (space.groups * segments)
    pieces = max(min(wanted, ceil_div(space.group_rows, 2 * teams)), 1)
    return packs._replace(
        packs=each, lanes=lanes, teams=teams, pieces=pieces, segments=segments, resident=resident
    )


def access(space: Space, tiling: Tiling, operand: int) -> str:
    """How the elements of a pack lie in an operand."""
    x = space.buffers[operand]
    if x.strides[-1] != 1:
        return "kStrided" if x.strides[-1] else "kBroadcast"
    unit, is_aligned = min(tiling.size, ALIGNMENT // x.dtype.itemsize), x.meta.aligned
    if is_positions(x):  # four neighbouring positions share a block of random bits
        unit, is_aligned = 4, first_position(x) % 4 == 0
    outer = x.strides[:-1]
    if tiling.packing == "kShifted":
        outer = tuple(a - b for a, b in zip(outer, space.buffers[tiling.leader].strides))
    fits = tiling.size == 1 or (is_aligned and all(stride % unit == 0 for stride in outer))
    return "kPacked" if fits else "kStrided"
