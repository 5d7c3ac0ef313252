"""Packs conversations into batches of only a few shapes, so that lazy mode traces only a few times.

Each forward pass takes one row of tokens, in which several conversations lie end to end. The prefix
that they all share, such as the system message, appears in the row only once. Conversations are
divided among the updates, and then among an update's passes, so that the rows come out about
equally long.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import miniflow as flow
from miniflow import Tensor
from miniflow.cli.conversations import Conversations
from miniflow.cli.corpus import IGNORED
from miniflow.models.chat_template import ChatTemplate
from miniflow.models.files import FileError

_FEWEST_TO_HOLD_OUT = 100  # conversations; a smaller file has none to spare for validation
_MOST_HELD_OUT, _SAMPLED = 256, 64  # conversations, for the last validation and for the others
_UPDATES_AT_ONCE = 32  # conversations are divided among this many updates at a time
_UPDATES_FORESEEN = 256  # the padded shapes are chosen from this many first updates
_ALIGNMENT = 8  # tokens
_SLACK = 1.15  # a shape is worth a trace only if the next longer shape is this many times as long


class Example(NamedTuple):
    """One tokenised conversation. Its "picks" are the positions that the loss covers."""

    tokens: NDArray[np.int32]
    picks: NDArray[np.intp]  # the positions whose next token is in a reply

    @property
    def length(self) -> int:
        return len(self.tokens) - 1


class Shape(NamedTuple):
    """The size of a row: its number of tokens, and its number of picks."""

    length: int
    picks: int

    def holds(self, other: Shape) -> bool:
        return self.length >= other.length and self.picks >= other.picks


class Row(NamedTuple):
    examples: list[Example]
    shared: int  # the length of the prefix that all the examples share

    @property
    def shape(self) -> Shape:
        length = self.shared + sum(example.length - self.shared for example in self.examples)
        return Shape(length, sum(len(example.picks) for example in self.examples))


def tokenise(
    source: Conversations, template: ChatTemplate, context: int
) -> tuple[list[Example], str]:
    """Return the examples, and a line that says how many were cut or dropped for their length."""
    examples, cut, dropped = [], 0, []
    for each in tqdm(source.all, "tokenising", delay=2, leave=False):
        try:
            ids, is_reply, is_cut = template.labelled(
                each.messages, each.replies, context, each.variables
            )
        except ValueError as error:
            raise FileError(f"{each.place}: {error}") from None
        if len(picks := np.flatnonzero(is_reply[1:])):
            examples.append(Example(np.array(ids[: picks[-1] + 2], np.int32), picks))
            cut += is_cut
        else:
            dropped.append(each.place)
    report = f"{len(source.all):,} conversations, {cut:,} cut to --context {context}, "
    report += f"{len(dropped):,} dropped"
    if dropped:
        report += f" for having no reply within it (the first is {dropped[0]})"
    if examples and not any(example.tokens[-1] in template.end_tokens for example in examples):
        report += "; no reply ends with an end token, so the model will not learn to stop"
    if not examples:
        raise FileError(f"{source.name}: {report}")
    return examples, report


class PackedCorpus:
    """Tokenised conversations, split into training and validation, and served as packed rows.

    `rows` is the number of forward passes in an update, over all ranks. A model with a sliding
    window needs `shares_starts=False`: the window measures distance in the row, where the shared
    prefix lies far from the later conversations.
    """

    path = None  # the tokens are in memory

    def __init__(self, examples: list[Example], rows: int, shares_starts: bool = True) -> None:
        self.shares_starts = shares_starts
        self.rows, self.count = rows, sum(len(example.tokens) for example in examples)
        self.mean_length = self.count / len(examples) - 1
        is_large = len(examples) >= _FEWEST_TO_HOLD_OUT
        self.held_out = min(len(examples) // 20, _MOST_HELD_OUT) if is_large else 0
        # Files are often sorted by topic, so the last lines would be no fair sample.
        shuffled = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
        self.training = shuffled[self.held_out :]
        self.validation = shuffled[: self.held_out] or shuffled

    def batches(self, size: int, seed: int, start: int, device: str) -> Iterator[list[Tensor]]:
        """Yield the arguments of `PackedLoss` for `size` conversations, from step `start` on.

        A batch depends on the seed and the step alone, so a resumed run needs no other state.
        """
        foreseen = itertools.islice(self.updates(size, seed, 0), _UPDATES_FORESEEN)
        shapes = _choose_shapes([_shape_of(rows) for rows in foreseen])
        for rows in self.updates(size, seed, start):
            needed = _shape_of(rows)
            shape = next((shape for shape in shapes if shape.holds(needed)), None)
            yield _tensors(rows, shape or _larger_shape(shapes[-1], needed), device)

    def updates(self, size: int, seed: int, start: int) -> Iterator[list[Row]]:
        count = max(1, min(_UPDATES_AT_ONCE, len(self.training) // size))
        group, skip = divmod(start, count)
        examples = self._epochs(seed, group * count * size)
        while True:
            updates = _deal(itertools.islice(examples, count * size), count)
            for i in np.random.default_rng([seed, group, 1]).permutation(count)[skip:]:
                yield [self._row(hand) for hand in _deal(updates[i], self.rows)]
            group, skip = group + 1, 0

    def _row(self, examples: list[Example]) -> Row:
        limit = min(example.picks[0] for example in examples) if self.shares_starts else 0
        starts = np.stack([example.tokens[:limit] for example in examples])
        return Row(examples, int((starts == starts[0]).all(0).cumprod().sum()))

    def _epochs(self, seed: int, start: int) -> Iterator[Example]:
        first_epoch, skip = divmod(start, len(self.training))
        for epoch in itertools.count(first_epoch):
            order = np.random.default_rng([seed, epoch]).permutation(len(self.training))
            yield from (self.training[i] for i in order[skip:])
            skip = 0

    def validation_batches(
        self, size: int, limit: int | None, device: str
    ) -> list[tuple[Any, ...]]:
        """Each batch is the arguments of `PackedLoss`, followed by the number of targets.

        `size` only groups the conversations: the same ones are chosen for any size.
        """
        chosen = self.validation[: None if limit is None else _SAMPLED]
        rows = [self._row(chosen[i : i + size]) for i in range(0, len(chosen), size)]
        return [(*_tensors([row], row.shape, device), row.shape.picks) for row in rows]


def _deal(examples: Iterable[Example], hands: int) -> list[list[Example]]:
    """Divide the examples, like cards, into hands of equal count and about equally many tokens.

    The longest examples go first, each to the hand that has the fewest tokens so far.
    """
    longest_first = sorted(examples, key=lambda example: -example.length)
    dealt: list[list[Example]] = [[] for _ in range(hands)]
    lightest = [(0, hand) for hand in range(hands)]
    for example in longest_first:
        total, hand = heapq.heappop(lightest)
        dealt[hand].append(example)
        if len(dealt[hand]) < len(longest_first) // hands:
            heapq.heappush(lightest, (total + example.length, hand))
    return dealt


def _shape_of(rows: list[Row]) -> Shape:
    return Shape(*map(max, zip(*(row.shape for row in rows))))


def _aligned(length: float, picks: float) -> Shape:
    return Shape(*(_ALIGNMENT * math.ceil(size / _ALIGNMENT) for size in (length, picks)))


def _choose_shapes(needed: list[Shape]) -> list[Shape]:
    """Up to four shapes, shortest first, that hold a quarter, a half, 90% and all of `needed`."""
    needed = sorted(needed)
    shapes: list[Shape] = []
    for share in (1, 0.9, 0.5, 0.25):
        shape = _aligned(*map(max, zip(*needed[: math.ceil(share * len(needed))])))
        if not shapes or shape.length * _SLACK < shapes[0].length:
            shapes.insert(0, shape)
    return shapes


def _larger_shape(largest: Shape, needed: Shape) -> Shape:
    """A shape for the rare update that fits none of the chosen shapes."""
    length = _aligned(largest.length * _SLACK, 0).length
    while length < needed.length:
        length = _aligned(length * 1.5, 0).length
    return Shape(length, length)


def _tensors(rows: list[Row], shape: Shape, device: str) -> list[Tensor]:
    """Pad the rows to `shape`, and return them as the arguments of `PackedLoss`.

    A token's owner is its conversation's number, or 0 in the shared prefix, or -1 in the padding.
    """
    inputs, positions = np.zeros((2, len(rows), shape.length), np.int64)
    picks = np.zeros((len(rows), shape.picks), np.int64)
    owners, targets = np.full_like(inputs, -1), np.full_like(picks, IGNORED)
    for i, (examples, shared) in enumerate(rows):
        inputs[i, :shared], positions[i, :shared] = examples[0].tokens[:shared], range(shared)
        owners[i, :shared], start, picked = 0, shared, 0
        for owner, (tokens, own_picks) in enumerate(examples, 1):
            place = slice(start, start + len(tokens) - 1 - shared)
            inputs[i, place], owners[i, place] = tokens[shared:-1], owner
            positions[i, place] = np.arange(shared, len(tokens) - 1)
            slots = slice(picked, picked + len(own_picks))
            picks[i, slots], targets[i, slots] = start + own_picks - shared, tokens[own_picks + 1]
            start, picked = place.stop, slots.stop
    # The rows' losses get averaged. These weights turn that into the mean over all the targets.
    weights = np.full(len(rows), len(rows) / (targets != IGNORED).sum(), np.float32)
    arrays = (inputs, positions, owners, picks, targets, weights)
    return [flow.from_numpy(array).to(device) for array in arrays]
