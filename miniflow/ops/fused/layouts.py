"""Layout strings such as "BM(H3K)", and the views that turn them into logical [B, M, H, K].

B is the batch, M the sequence, H the heads and K the head size. Brackets merge axes. "(BM)" lays
sequences end to end, and is seen as a batch of one. A digit packs that many tensors into one: "H3K"
holds a query, a key and a value for each head. Each packed tensor takes one *slot*.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from miniflow.base.errors import ArgumentError, require, type_name
from miniflow.base.strides import Shape
from miniflow.core.call import CACHE_SIZE
from miniflow.core.tensor import Tensor
from miniflow.ops.concatenation import Split
from miniflow.ops.views import Permute, Slice, View

QUERY, KEY, VALUE = range(3)  # the roles of packed tensors
LOGICAL_ORDER = (0, 1, 2, 3)


class Layout(NamedTuple):
    text: str
    order: Shape  # the logical axes (B, M, H, K are 0 to 3), in the layout's order
    slots: int  # how many tensors the layout packs
    merges_heads: bool
    is_ragged: bool

    def slot(self, name: str, role: int) -> int:
        """The slot that holds the query, key or value. A layout of two slots has no query."""
        if self.slots == 2 and role == QUERY:
            raise ArgumentError(f"{name}: layout {self.text} holds no query")
        return 0 if self.slots == 1 else role + self.slots - 3


def _parse(text: str) -> Layout:
    order = tuple("BMHK".index(letter) for letter in text if letter.isalpha())
    slots = 3 if "3" in text else 2 if "2" in text else 1
    return Layout(text, order, slots, text.endswith(")"), text.startswith("("))


_NAMES = (
    "BMHK", "BHMK", "MBHK",
    "BM(HK)", "BM(H2K)", "BM(H3K)",
    "MB(HK)", "MB(H2K)", "MB(H3K)",
    "(BM)HK", "(BM)(HK)", "(BM)(H2K)", "(BM)(H3K)",
)  # fmt: skip
Choices = dict[str, Layout]
ANY: Choices = {text: _parse(text) for text in _NAMES}
BATCHED: Choices = {text: layout for text, layout in ANY.items() if not layout.is_ragged}
UNPACKED: Choices = {text: layout for text, layout in BATCHED.items() if layout.slots == 1}


def choose(name: str, argument: str, text: str | None, choices: Choices) -> Layout:
    """The layout that an argument names."""
    if not isinstance(text, str) or text not in choices:
        raise ArgumentError(f"{name}: {argument} must be one of {', '.join(choices)}, got {text!r}")
    return choices[text]


def unpack(
    name: str,
    x: Tensor,
    layout: Layout,
    *roles: int,
    head_size: int | None = None,
    heads: int | None = None,
) -> list[Tensor]:
    """A [B, M, H, K] view of `x` for each role. Merged heads need `head_size` or `heads`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a tensor in layout {layout.text}, got {type_name(x)}")
    unfold, cut, picks, permute = _views(name, x._meta.shape, layout.text, roles, head_size, heads)
    whole = unfold(x) if unfold else x
    parts = cut(whole) if cut else whole
    picked = [parts[i] for i in picks] if isinstance(parts, tuple) else [parts] * len(roles)
    return [permute(part) for part in picked] if permute else picked


@functools.lru_cache(CACHE_SIZE, typed=True)
def _views(
    name: str, shape: Shape, text: str, roles: Shape, head_size: int | None, heads: int | None
) -> tuple[View | None, Slice | Split | None, Shape, Permute | None]:
    """The view ops of `unpack`. Those that would change nothing are None."""
    layout = ANY[text]
    unfolded = _unfolded_shape(name, tuple(shape), layout, head_size, heads)
    size, picks = unfolded[3] // layout.slots, tuple(layout.slot(name, role) for role in roles)
    cut: Slice | Split | None = None
    if layout.slots > 1:  # one Split for several roles, so that one Cat joins their gradients
        cut = Split(3, (size,) * layout.slots) if roles[1:] else Slice(3, picks[0] * size, size)
    to_logical = tuple(map(layout.order.index, LOGICAL_ORDER))
    return (
        None if unfolded == shape else View(unfolded),
        cut,
        picks,
        None if to_logical == LOGICAL_ORDER else Permute(to_logical),
    )


def _unfolded_shape(
    name: str, shape: Shape, layout: Layout, head_size: int | None, heads: int | None
) -> Shape:
    """The shape as four axes in the layout's order. The last holds all the slots of one head."""
    head_size, heads = (None if n is None else operator.index(n) for n in (head_size, heads))
    subject, rank = f"{name}: layout {layout.text}", 4 - layout.merges_heads - layout.is_ragged
    require(len(shape) == rank, f"{subject} needs {rank} dims, got shape {shape}")
    unfolded = (1, *shape) if layout.is_ragged else shape
    if layout.merges_heads:
        known = head_size if head_size is not None else heads
        require((known or 0) > 0, f"{subject} needs a positive head size, got {head_size}")
        unit = layout.slots * (known or 0)
        other, rest = divmod(shape[-1], unit)
        require(not rest, f"{subject} needs a multiple of {unit} in the last dim, got {shape}")
        split = (other, unit) if head_size is not None else (known or 0, layout.slots * other)
        unfolded = (*unfolded[:2], *split)
    found_heads, found_size = unfolded[layout.order.index(2)], unfolded[3] // layout.slots
    require(heads in (None, found_heads), f"{subject} must hold {heads} heads, got shape {shape}")
    require(head_size in (None, found_size), f"{subject} must have K = {head_size}, got {shape}")
    return unfolded


def pack(x: Tensor, layout: Layout) -> Tensor:
    """The inverse of `unpack`: a view of a [B, M, H, K] tensor in a layout with a single slot."""
    for view in _inverse_views(x._meta.shape, layout.text):
        x = view(x)
    return x


@functools.lru_cache(CACHE_SIZE)
def _inverse_views(shape: Shape, text: str) -> list[Permute | View]:
    layout = ANY[text]
    views: list[Permute | View] = [] if layout.order == LOGICAL_ORDER else [Permute(layout.order)]
    sizes = [shape[axis] for axis in layout.order]
    if layout.merges_heads:
        sizes[2:] = [sizes[2] * sizes[3]]
    if layout.is_ragged:
        del sizes[0]
    return views if len(sizes) == 4 else [*views, View(tuple(sizes))]
