"""The rarer ways to move, repeat, join and cut dims, composed from the views."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.strides import broadcast_shapes, integers, wrap_axis
from miniflow.core.methods import attach, method
from miniflow.core.modes import enable_grad, is_grad_enabled
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import given_tensors, numpy_keywords
from miniflow.ops.composed.searching import searchsorted, size_from
from miniflow.ops.concatenation import cat, stack
from miniflow.ops.convert import contiguous_format
from miniflow.ops.creation import arange
from miniflow.ops.indexing import Indexing, take
from miniflow.ops.inplace import CHANGED_LEAF
from miniflow.ops.pointwise import Formula, Result
from miniflow.ops.views import existing_axis, squeeze, t, transpose, unsqueeze
from miniflow.primitives.formula.expr import Expr, required

__all__ = [
    "atleast_1d", "atleast_2d", "broadcast_tensors", "broadcast_to", "cartesian_prod",
    "flip", "fliplr", "flipud", "hstack", "meshgrid", "movedim", "ravel", "repeat_interleave",
    "roll", "tensor_split", "tile", "unflatten", "vstack",
]  # fmt: skip


def _attach_in_place(functor: Callable[..., Tensor]) -> None:
    """Add the method, such as `squeeze_`, that turns the tensor itself into the functor's view."""

    @functools.wraps(functor)
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.requires_grad and self.is_leaf and is_grad_enabled():
            raise RuntimeError(CHANGED_LEAF)
        with enable_grad():  # even under no_grad, its autograd history must get the new shape
            view = functor(self, *args, **kwargs)
        self._meta, self._edge = view._meta, None if self.is_leaf else view._edge
        return self

    in_place.__doc__ = f"`{functor.__name__}` in place: this tensor itself becomes the view."
    attach(f"{functor.__name__}_", in_place)


for _functor in (squeeze, unsqueeze, transpose, t):
    _attach_in_place(_functor)


def _distinct_axes(name: str, dims: Any, x: Tensor) -> list[int]:
    axes = [wrap_axis(name, dim, x.ndim) for dim in integers(name, dims)]
    require(len(set(axes)) == len(axes), f"{name}: each dim may appear once, got {axes}")
    return axes if x.ndim else []


@method
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move some dims to new places. The others keep their order."""
    sources, places = (_distinct_axes("movedim", [dims], input) for dims in (source, destination))
    require(len(sources) == len(places), f"movedim: {source} and {destination} must pair up")
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources)):
        order.insert(place, axis)
    return input.permute(order)


@method
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dim into several, one size of which may be -1."""
    axis, shape, parts = (
        existing_axis("unflatten", dim, input),
        input.shape,
        integers("unflatten", [sizes]),
    )
    known = math.prod(size for size in parts if size != -1)
    parts = tuple(shape[axis] // known if size == -1 and known else size for size in parts)
    fits = parts and min(parts) >= 0 and math.prod(parts) == shape[axis]
    require(fits, f"unflatten: the sizes must multiply to {shape[axis]}, got {tuple(sizes)}")
    return input.view(*shape[:axis], *parts, *shape[axis + 1 :])


@method
def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector."""
    return input.contiguous().flatten()


@method
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """The same as `Tensor.expand`."""
    return input.expand(size)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor, expanded to the shape that they all broadcast to."""
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(x.expand(shape) for x in tensors)


def meshgrid(*tensors: Any, indexing: str | None = "ij") -> tuple[Tensor, ...]:
    """Coordinate grids: each vector, repeated along the others' dims. "xy" swaps the first two."""
    vectors = given_tensors(tensors)
    require(
        indexing in (None, "ij", "xy"), f'meshgrid: indexing must be "ij" or "xy", got {indexing!r}'
    )
    alike = len({x.dtype for x in vectors}) == 1 and all(x.ndim <= 1 for x in vectors)
    require(alike, f"meshgrid: expected vectors of one dtype, got {[x._meta for x in vectors]}")
    spread = (x.view(x.numel(), *[1] * i) for i, x in enumerate(reversed(vectors)))
    grids = broadcast_tensors(*spread)[::-1]
    swapped = indexing == "xy" and len(grids) > 1
    return tuple(grid.transpose(0, 1) for grid in grids) if swapped else grids


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from each vector. A single vector stays as it is."""
    are_vectors = tensors and all(isinstance(x, Tensor) and x.ndim == 1 for x in tensors)
    require(are_vectors, "cartesian_prod: expected one vector or more")
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1).squeeze(1)


def _with_dims(ndim: int, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple(x[(None,) * (ndim - x.ndim)] for x in given_tensors(arguments))


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, with a leading dim of size 1 if it has none."""
    results = _with_dims(1, tensors)
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, with leading dims of size 1 until it has two."""
    results = _with_dims(2, tensors)
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join vectors end to end, or matrices side by side."""
    return cat(_with_dims(1, [tensors]), int(bool(tensors) and tensors[0].ndim > 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join rows, or matrices, one under the other."""
    return cat(_with_dims(2, [tensors]))


@method
def tensor_split(
    input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
) -> tuple[Tensor, ...]:
    """Cut along `dim` into a number of nearly equal pieces, or at the listed indices."""
    axis, cuts = existing_axis("tensor_split", dim, input), indices_or_sections
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if not isinstance(cuts, Sequence):
        require(cuts > 0, f"tensor_split: the count must be positive, got {cuts}")
        size, longer = divmod(input.shape[axis], cuts)
        return input.split([size + (i < longer) for i in range(cuts)], axis)
    before = (slice(None),) * axis
    return tuple(input[*before, a:b] for a, b in itertools.pairwise([None, *cuts, None]))


@method
def flip(input: Tensor, *axes: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A copy, with the order along these dims reversed."""
    if not axes and dims is None:
        raise TypeError("flip: expected the dims to flip")
    result = input
    for axis in _distinct_axes("flip", axes if dims is None else (*axes, dims), input):
        backwards = arange(input.shape[axis] - 1, -1, -1, device=input.device)
        result = take(result, Indexing("flip", (axis,), axis, distinct=True), [backwards])
    return input.clone() if result is input else result


@method
def flipud(input: Tensor) -> Tensor:
    """Flip dim 0."""
    return flip(input, existing_axis("flipud", 0, input))


@method
def fliplr(input: Tensor) -> Tensor:
    """Flip dim 1."""
    return flip(input, 1)


@method
def roll(
    input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None
) -> Tensor:
    """Shift along `dims`, or along the flattened tensor. The ends wrap around."""
    if dims is None:
        return roll(input.flatten(), shifts, 0).view(input.shape)
    shifts, dims = integers("roll", [shifts]), integers("roll", [dims])
    require(
        dims and len(shifts) == len(dims), f"roll: expected a shift for each of the dims {dims}"
    )
    for shift, dim in zip(shifts, dims):
        size = input.shape[existing_axis("roll", dim, input)]
        moved = shift % max(size, 1)
        input = cat(input.split([size - moved, moved], dim)[::-1], dim)
    return input


@method
def repeat(input: Tensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Tile the whole tensor, with one count of copies for each dim."""
    times = integers("repeat", counts if repeats is None else (*counts, repeats))
    is_valid = len(times) >= input.ndim and min(times, default=0) >= 0
    require(is_valid, f"repeat: expected at least {input.ndim} counts, none negative, got {times}")
    pairs = list(zip(times, (1,) * (len(times) - input.ndim) + input.shape))
    spaced = input.view([size for _, n in pairs for size in (1, n)])
    copies = spaced.expand([size for pair in pairs for size in pair])
    return copies.clone(memory_format=contiguous_format).view([count * n for count, n in pairs])


@method
def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    """`Tensor.repeat`, with a count of 1 for the leading dims that have none."""
    times = integers("tile", counts if dims is None else (*counts, dims))
    return repeat(input, (1,) * (input.ndim - len(times)) + times)


@method
@numpy_keywords
def repeat_interleave(
    input: Tensor,
    repeats: int | Tensor | None = None,
    dim: int | None = None,
    *,
    output_size: int | None = None,
) -> Tensor:
    """Repeat each slice along `dim`, or each element, `repeats` times in a row.

    A tensor of counts makes this wait for the device, unless `output_size` gives their sum.
    """
    if repeats is None:
        input, repeats = arange(len(input), dtype=input.dtype, device=input.device), input
    x = input.flatten() if dim is None else input
    axis = existing_axis("repeat_interleave", dim or 0, x)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if not isinstance(repeats, Tensor):
        fits = repeats >= 0 and output_size in (None, size * repeats)
        require(fits, f"repeat_interleave: cannot repeat {size} slices {repeats} times each")
        copies = x.unsqueeze(axis + 1).expand(*before, size, repeats, *after)
        return copies.clone(memory_format=contiguous_format).flatten(axis, axis + 1)
    fits = repeats.shape in ((), (1,), (size,)) and repeats.dtype._kind is dtypes.Kind.INTEGER
    require(fits, f"repeat_interleave: expected 1 or {size} integer counts, got {repeats._meta}")
    counts = repeats.expand(size)
    total = counts.sum()
    output_size = size_from(total, "repeat_interleave") if output_size is None else output_size
    ends = _CHECKED_COUNT(counts, total, output_size).cumsum(0)
    slices = searchsorted(ends, arange(max(output_size, 0), device=x.device), right=True)
    return x.index_select(axis, slices)


def _checked_count(count: Expr, total: Expr, expected: Expr) -> Expr:
    message = "repeat_interleave: counts must not be negative, and must add up to output_size"
    return required(count, (count >= 0) * total.eq(expected), message, ArgumentError)


_CHECKED_COUNT = Formula("repeat_interleave", _checked_count, Result.INTEGER)
