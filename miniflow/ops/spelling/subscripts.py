"""`x[...]` and `x[...] = value`.

Integers, slices, None and `...` give a view. Tensors, lists and masks then pick from that view.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.core.methods import method
from miniflow.core.modes import thread
from miniflow.core.tensor import Operand, Tensor
from miniflow.ops.composed.searching import true_coordinates
from miniflow.ops.host import tensor
from miniflow.ops.indexing import Indexing, put_, take
from miniflow.ops.views import Slice, select, unsqueeze, view

__all__ = ["index_put"]

_BASIC = (int, slice, type(None), type(...))
_SEQUENCES = (list, tuple, range, np.ndarray)

# Integer tensors and masks, each with the axis of the view at which it starts.
_Pickers = list[tuple[int, Tensor]]


def _normalised(item: Any, x: Tensor) -> Any:
    """Convert an item that is not an int, slice, None or `...` to an index tensor, mask or int."""
    if isinstance(item, (bool, np.bool_, *_SEQUENCES)):
        is_empty = isinstance(item, Sequence) and not item
        item = tensor(item, dtypes.int64 if is_empty else None, x.device)
    if not isinstance(item, Tensor):
        if not hasattr(item, "__index__"):
            hint = "use an int, a slice, a list or a tensor"
            raise IndexError(f"cannot index with a {type(item).__name__}: {hint}")
        return item
    if item.dtype not in (dtypes.int64, dtypes.int32, dtypes.bool_, dtypes.uint8):
        raise IndexError(
            f"an index tensor must be int64, int32 or bool, got {item.dtype}: use .long()"
        )
    item = item.bool() if item.dtype is dtypes.uint8 else item
    return item.to(x.device) if item.is_cpu and item.ndim else item


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is dtypes.bool_


def _items(x: Tensor, index: Any) -> list[Any]:
    """One item for each part of an index, with `...` as the slices that it stands for."""
    # As in PyTorch, a short list that holds more than numbers stands for a tuple.
    is_nested = type(index) is list and len(index) < 32 and any(map(_is_compound, index))
    items: list[Any] = []
    named, ellipsis = 0, None
    for item in index if isinstance(index, tuple) or is_nested else (index,):
        if item is ...:
            if ellipsis is not None:
                raise IndexError("an index may hold one `...`, got several")
            ellipsis = len(items)
            continue
        if type(item) in _BASIC:
            named += item is not None
        else:
            item = _normalised(item, x)
            named += item.ndim if _is_mask(item) else 1
        items.append(item)
    if named > x.ndim:
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}: got {named}")
    if ellipsis is not None:
        items[ellipsis:ellipsis] = [slice(None)] * (x.ndim - named)
    return items


def _is_compound(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, (Tensor, slice, *_SEQUENCES))


def _apply_basic(x: Tensor, index: Any, reads_scalars: bool) -> tuple[Tensor, _Pickers]:
    """Apply the ints, slices, None and `...`. Returns that view, and the index tensors and masks.

    With `reads_scalars`, a 0-d index tensor is read as an int.
    """
    axis, pickers = 0, []
    for item in _items(x, index):
        if item is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif type(item) is slice:
            taken = range(*item.indices(x.shape[axis]))
            if taken.step < 0:
                raise ArgumentError(
                    f"a slice's step must be positive, got {taken.step}: to reverse, use flip"
                )
            if len(taken) != x.shape[axis]:
                x = Slice(axis, taken.start, len(taken), taken.step)(x)
            axis += 1
        elif _is_mask(item):
            if not item.ndim:  # it picks from a new dim of size 1
                x, item = unsqueeze(x, axis), item.view(1).to(x.device)
            if item.shape != x.shape[axis : axis + item.ndim]:
                dims = f"the dims of {tuple(x.shape)} that start at dim {axis}"
                raise IndexError(f"a mask must match {dims}, got shape {tuple(item.shape)}")
            pickers.append((axis, item))
            axis += item.ndim
        elif isinstance(item, Tensor) and (item.ndim or not reads_scalars):
            pickers.append((axis, item))
            axis += 1
        else:
            x = select(x, axis, item)
    return x, pickers


def _indexing(name: str, pickers: _Pickers) -> tuple[Indexing, list[Tensor]]:
    """The Indexing and the index tensors that these pickers stand for.

    As in NumPy, the indices' dims replace the indexed dims, or go first if a slice separates two
    indices.
    """
    indices: dict[int, Tensor] = {}
    for axis, item in pickers:
        indices.update(enumerate(true_coordinates(name, item) if _is_mask(item) else [item], axis))
    # The position of each index among the axes that remain. A 0-d index is skipped, like an int.
    positions = {axis - i for i, (axis, index) in enumerate(indices.items()) if index.ndim}
    position = positions.pop() if len(positions) == 1 else 0
    distinct = len(pickers) == 1 and (_is_mask(pickers[0][1]) or pickers[0][1].numel() == 1)
    return Indexing(name, tuple(indices), position, True, distinct), list(indices.values())


@method
def __getitem__(x: Tensor, index: Any) -> Tensor:
    result, pickers = _apply_basic(x, index, reads_scalars=thread.modes.tracer is None)
    if pickers:
        return take(result, *_indexing("indexing", pickers))
    return view(x, x.shape) if result is x else result


@method
def __setitem__(x: Tensor, index: Any, value: Operand) -> None:
    target, pickers = _apply_basic(x, index, reads_scalars=False)
    is_single = not isinstance(value, Tensor) or value.numel() == 1
    if not pickers:
        target.copy_(_without_leading_ones(value, target.ndim))
    elif is_single and len(pickers) == 1 and _is_mask(pickers[0][1]):
        ((axis, mask),) = pickers  # the True elements are not counted, so a graph can do this
        mask = mask.view(mask.shape + (1,) * (target.ndim - axis - mask.ndim))
        target.masked_fill_(mask, _without_leading_ones(value, 0))
    else:
        if isinstance(value, Tensor) and not any(item.ndim for _, item in pickers):
            value = value.to(x)  # as if the 0-d indices were ints
        put_(target, *_indexing("index_put", pickers), _without_leading_ones(value, 0))


def _without_leading_ones(value: Any, ndim: int) -> Operand:
    while isinstance(value, Tensor) and value.ndim > ndim and value.shape[0] == 1:
        value = value.squeeze(0)
    return value


@method
def index_put_(
    self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """`self[indices] = values`. With `accumulate`, the values are added to what is there."""
    target, pickers = _apply_basic(self, tuple(indices), reads_scalars=False)
    require(pickers, "index_put: expected at least one index tensor")
    combine = "sum" if accumulate else None
    put_(target, *_indexing("index_put", pickers), _without_leading_ones(values, 0), combine)
    return self


@method
def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A copy of `input` after `copy[indices] = values`. With `accumulate`, the values are added."""
    return index_put_(input.clone(), indices, values, accumulate)
