"""Finding and counting elements.

Most results have a shape that depends on the data, so those functors wait for the device, and a
graph refuses them.
"""

from __future__ import annotations

import math
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import broadcast_shapes
from miniflow.core.methods import method
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.concatenation import stack
from miniflow.ops.creation import arange, empty, full, zeros, zeros_like
from miniflow.ops.host import read
from miniflow.ops.indexing import Indexing, put_, take
from miniflow.ops.limits import result_type

__all__ = [
    "argwhere", "bincount", "bucketize", "histc", "isin", "masked_select", "nonzero",
    "searchsorted", "unique", "unique_consecutive", "unravel_index",
]  # fmt: skip


def size_from(x: Tensor, name: str) -> int:
    """Read a one-element tensor that decides a size of the result of the function `name`."""
    return int(read(x, f"{name}, whose result has a shape that depends on the data,").item())


def _true_positions(name: str, mask: Tensor) -> Tensor:
    """The positions of the elements that are not zero, in the flattened tensor."""
    mask = mask.bool().flatten()
    ranks = mask.cumsum(0)
    count = size_from(ranks[-1], name) if len(mask) else 0
    # The k-th true position is written to slot k. All false positions go to slot 0, which is cut.
    slots = empty(count + 1, dtype=dtypes.int64, device=mask.device)
    indexing = Indexing(name, (0,), 0, distinct=True)
    return put_(slots, indexing, [ranks * mask], arange(len(mask), device=mask.device))[1:]


def unravel_index(indices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Convert positions in a flattened tensor of this shape to coordinates, one tensor per dim."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(indices % max(size, 1))
        indices = indices // max(size, 1)
    return (indices, *reversed(coordinates))


def true_coordinates(name: str, mask: Tensor) -> tuple[Tensor, ...]:
    return unravel_index(_true_positions(name, mask), mask.shape)


@method
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the nonzero elements: a row each, or with `as_tuple` a tensor per dim."""
    coordinates = true_coordinates("nonzero", input)
    return coordinates if as_tuple else stack(coordinates, 1)[:, : input.ndim]


@method
def argwhere(input: Tensor) -> Tensor:
    """The same as `nonzero`."""
    return nonzero(input)


@method
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is True, as a vector."""
    require(mask.dtype is dtypes.bool_, f"masked_select: expected a bool mask, got {mask.dtype}")
    shape = broadcast_shapes(input.shape, mask.shape)
    positions = _true_positions("masked_select", mask.expand(shape))
    indexing = Indexing("masked_select", (0,), 0, distinct=True)
    return take(input.expand(shape).flatten(), indexing, [positions])


@method
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs in a vector, or the sum of its weights."""
    is_valid = input.ndim == 1 and input.dtype._kind is dtypes.Kind.INTEGER
    require(is_valid, f"bincount: expected a vector of integers, got {input._meta}")
    require(minlength >= 0, f"bincount: minlength must not be negative, got {minlength}")
    if weights is not None:
        fits = weights.shape == input.shape
        require(fits, f"bincount: expected {len(input)} weights, got shape {tuple(weights.shape)}")
        weights = weights if weights.dtype is dtypes.float32 else weights.double()
    length = max(size_from(input.amax(), "bincount") + 1 if len(input) else 0, minlength, 1)
    dtype = dtypes.int64 if weights is None else weights.dtype
    bins = zeros(length if len(input) else minlength, dtype=dtype, device=input.device)
    amounts = 1 if weights is None else weights
    return put_(bins, Indexing("bincount", (0,), 0), [input.long()], amounts, "sum")


@method
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements fall in each equal part of [min, max], by default the elements' range."""
    require(bins > 0 and min <= max, f"histc: cannot cut [{min}, {max}] into {bins} bins")
    x = input.detach().flatten().double()
    if min == max and len(x):
        min, max = x.amin().item(), x.amax().item()
    if min == max:
        min, max = min - 1, max + 1
    require(math.isfinite(max - min), f"histc: the range [{min}, {max}] is not finite")
    places = ((x - min) * bins / (max - min)).nan_to_num().clamp(0, bins - 1).long()
    counts = zeros(bins, dtype=dtypes.int64, device=input.device)
    return counts.index_add_(0, places, ((min <= x) & (x <= max)).long()).to(input.dtype)


@method
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The first of each run of equal elements, or of equal slices along `dim`.

    `return_inverse` adds the run that each element is in, and `return_counts` the length of each
    run.
    """
    items = input.detach().flatten() if dim is None else input.detach().movedim(dim, 0)
    starts = full(items.shape[:1], True, device=input.device)
    starts[1:] = (items[1:] != items[:-1]).unsqueeze(-1).flatten(1).any(1)
    firsts = _true_positions("unique", starts)
    results = [items[firsts] if dim is None else items[firsts].movedim(0, dim)]
    if return_inverse:
        results.append((starts.cumsum(0) - 1).view(input.shape if dim is None else starts.shape))
    if return_counts:
        results.append(firsts.diff(append=firsts.new_full([1], len(items))))
    return tuple(results) if len(results) > 1 else results[0]


@method
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or the distinct slices along `dim`, always sorted.

    `return_inverse` adds each element's position in the result, and `return_counts` how often each
    distinct element occurs.
    """
    items = input.flatten() if dim is None else input.movedim(dim, 0)
    order = arange(len(items), device=input.device)
    for column in reversed(items.unsqueeze(-1).flatten(1).unbind(1)):  # least significant first
        order = order[column[order].argsort()]
    values, runs, counts = unique_consecutive(items[order], True, True, dim=0)
    results = [values if dim is None else values.movedim(0, dim)]
    if return_inverse:
        inverse = runs.scatter(0, order, runs)
        results.append(inverse.view(input.shape) if dim is None else inverse)
    if return_counts:
        results.append(counts)
    return tuple(results) if len(results) > 1 else results[0]


def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """Where each value would go in a sorted row: before its equals, or with `right` after them."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ArgumentError(f"searchsorted: side must agree with right={right}, got {side!r}")
    rows, right = sorted_sequence, right or side == "right"
    if not isinstance(input, Tensor):
        input = full((), input, dtype=result_type(rows, input), device=rows.device)
    fits = rows.ndim == 1 or (rows.ndim and rows.shape[:-1] == input.shape[:-1])
    wanted = f"one sorted row, or one for each row of the values {input._meta}"
    require(fits, f"searchsorted: expected {wanted}, got {rows._meta}")
    values, length = input.flatten() if rows.ndim == 1 else input, rows.shape[-1]
    # A binary search for all values at once: each round decides one bit of every position.
    found = zeros_like(values, dtype=dtypes.int64)
    for bit in reversed(range(length.bit_length())):
        tried = (found + 2**bit).clamp(max=length)
        last = rows.gather(-1, tried - 1)
        found = found.where(last > values if right else last >= values, tried)
    return found.reshape(input.shape).to(dtypes.int32 if out_int32 else dtypes.int64)


def bucketize(
    input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """The bucket that each value falls in, between sorted boundaries."""
    require(boundaries.ndim == 1, f"bucketize: boundaries must be a vector, got {boundaries._meta}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(
    elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Whether each element is among `test_elements`. `assume_unique` has no effect."""
    if not isinstance(test_elements, Tensor):
        found: Any = elements == test_elements
    elif not isinstance(elements, Tensor):
        found = (test_elements == elements).any()
    elif test_elements.numel() <= 16:
        found = (elements.unsqueeze(-1) == test_elements.flatten()).any(-1)
    else:
        known = test_elements.flatten().sort().values
        found = known[searchsorted(known, elements).clamp(max=len(known) - 1)] == elements
    return ~found if invert else found
