"""Tokenises a text into a memory-mapped file, and draws batches from that file."""

from __future__ import annotations

import hashlib
import itertools
import math
import mmap
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

import miniflow as flow
from miniflow import Tensor
from miniflow.cli.recipe import DEFAULT_VOCAB_SIZE
from miniflow.cli.text import find_files, is_json_lines, read_pieces
from miniflow.models.files import (
    CONFIG,
    GENERATION_CONFIG,
    FileError,
    Settings,
    find_folder,
    read_json,
    replacing,
)
from miniflow.models.tokenizer import (
    CharTokenizer,
    Tokenizer,
    code_points,
    read_tokenizer,
    train_bpe,
)
from miniflow.models.tokenizer_files import MAIN_FILE, TOKENIZER_FILES

IGNORED = -100  # the target that cross_entropy skips
NO_TOKENIZER = f"has no {MAIN_FILE}, nor vocab.json and merges.txt"
_MOST_VALIDATION_TOKENS = 1 << 20
_BPE_SAMPLE = 1 << 24  # characters
_PIECES_AT_ONCE = 32
_CHECKSUM_BYTES = 4  # a file of tokens ends with their CRC-32
_STEPS_AT_ONCE = 16  # the batches of this many steps go to the device together


class Text:
    """A run's text. A first reading checks it, and finds its length, characters and digest."""

    def __init__(
        self,
        paths: list[str],
        encoding: str | None,
        run_folder: Path,
        field: str | None = None,
        follows_links: bool = True,
    ) -> None:
        self._files = find_files(paths, run_folder, follows_links)
        self._encoding, self._field = encoding, field
        if field is None and (path := next(filter(is_json_lines, self._files), None)):
            ways = "--text-field KEY trains on one field, and --chat on conversations"
            print(
                f"miniflow: note: {path} is read as plain text, JSON and all; {ways}",
                file=sys.stderr,
            )
        self.name = ", ".join(paths) or "pydoc_data.topics"
        seen, digest, self.length = np.zeros(sys.maxunicode + 1, bool), hashlib.sha256(), 0
        for piece in self.pieces("reading"):
            seen[code_points(piece)] = True
            digest.update(piece.encode())
            self.length += len(piece)
        self.characters = [chr(point) for point in np.flatnonzero(seen)]
        self.digest = digest.hexdigest()

    def pieces(self, activity: str) -> Iterator[str]:
        with tqdm(desc=activity, unit=" chars", unit_scale=True, delay=2, leave=False) as bar:
            for piece in read_pieces(self._files, self._encoding, self._field):
                yield piece
                bar.update(len(piece))


def make_tokenizer(name: str, vocab_size: int | None, text: Text) -> Tokenizer:
    if name == "char":
        return CharTokenizer(text.characters)
    if name == "bpe":
        stride = max(1, math.ceil(text.length / _BPE_SAMPLE))
        sample = itertools.islice(text.pieces("learning tokens"), 0, None, stride)
        return train_bpe(sample, vocab_size or DEFAULT_VOCAB_SIZE)
    if tokenizer := read_tokenizer(find_folder(name, CONFIG, *TOKENIZER_FILES)):
        return tokenizer
    raise FileError(f"{name}: {NO_TOKENIZER}")


def special_tokens(name: str, tokenizer: Tokenizer) -> dict[str, Any]:
    """The start and end tokens of a borrowed tokenizer, from its files and its model's configs."""
    folder = find_folder(name, CONFIG, GENERATION_CONFIG)
    paths = filter(Path.exists, (folder / GENERATION_CONFIG, folder / CONFIG))
    files, size = [Settings(read_json(path), path) for path in paths], tokenizer.vocab_size

    def ids(key: str) -> tuple[int, ...]:
        named = [
            tokenizer.named_token(key),
            *(i for s in files for i in s.tokens(f"{key}_id", None)),
        ]
        return tuple(dict.fromkeys(i for i in named if i is not None and 0 <= i < size))

    return {"start_token": next(iter(ids("bos_token")), None), "end_tokens": ids("eos_token")}


def token_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(max(tokenizer.vocab_size - 1, 0))


def write_tokens(text: Text, tokenizer: Tokenizer, path: Path) -> None:
    dtype, pieces = token_type(tokenizer), text.pieces("tokenising")
    checksum = 0
    with replacing(path) as partial, partial.open("wb") as file:
        while group := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
            try:
                ids = tokenizer.encode_pieces(group, follows=file.tell() > 0)
            except ValueError as error:
                raise FileError(f"{text.name}: {error}") from None
            file.write(data := ids.astype(dtype).tobytes())
            checksum = zlib.crc32(data, checksum)
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))


def has_whole_tokens(path: Path) -> bool:
    """Whether the file of tokens exists and matches its checksum. A copy may be cut short."""
    left, checksum = path.stat().st_size - _CHECKSUM_BYTES if path.exists() else 0, 0
    if left <= 0:
        return False
    with path.open("rb") as file:
        while data := file.read(min(left, 1 << 20)):
            left, checksum = left - len(data), zlib.crc32(data, checksum)
        return file.read() == checksum.to_bytes(_CHECKSUM_BYTES, "little")


class Corpus:
    """A text's tokens. The last tenth, up to a limit, is for validation, the rest for training."""

    def __init__(self, path: Path, dtype: np.dtype[Any], context: int, name: str) -> None:
        self.path, self.context, self.mean_length = path, context, context
        self.count = (path.stat().st_size - _CHECKSUM_BYTES) // dtype.itemsize
        held_out = min(math.ceil(self.count / 10), _MOST_VALIDATION_TOKENS)
        if min(held_out, self.count - held_out) <= context:
            needed = max(10 * context + 1, context + 1 + held_out)
            raise FileError(
                f"{name}: found {self.count} tokens, and a context of {context} needs {needed}, "
                "for one window in training and one in validation; add text or lower --context"
            )
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._advise("MADV_RANDOM")
        tokens = np.frombuffer(self._memory, dtype, self.count)
        self.training, self.validation = tokens[:-held_out], tokens[-held_out:]

    def _advise(self, advice: str) -> None:
        if sys.platform != "win32":
            self._memory.madvise(getattr(mmap, advice))

    def largest_token(self) -> int:
        return int(max(self.training.max(), self.validation.max()))

    def batches(self, size: int, seed: int, start: int, device: str) -> Iterator[list[Tensor]]:
        """Yield inputs and targets from random offsets, for each step from `start` on.

        A batch depends on the seed and the step alone, so a resumed run needs no other state.
        """
        windows = np.lib.stride_tricks.sliding_window_view(self.training, self.context + 1)
        first_group, skip = divmod(start, _STEPS_AT_ONCE)
        for group in itertools.count(first_group):
            random = np.random.default_rng([seed, group])
            drawn = windows[random.integers(len(windows), size=(_STEPS_AT_ONCE, size))]
            if self._memory.size() > 1 << 26:  # or a long run would keep the whole file resident
                self._advise("MADV_DONTNEED")
            inputs, targets = _on(device, drawn[..., :-1]), _on(device, drawn[..., 1:])
            yield from ([inputs[i], targets[i]] for i in range(skip, _STEPS_AT_ONCE))
            skip = 0

    def validation_batches(
        self, size: int, limit: int | None, device: str
    ) -> list[tuple[Tensor, Tensor, int]]:
        """Up to `limit` batches, each as its inputs, its targets and the number of targets.

        With no limit, every validation token but the first is a target exactly once.
        """
        count = len(self.validation) - 1
        batches = math.ceil(count / (size * self.context))
        padding = (0, batches * size * self.context - count)
        tokens, shape = self.validation.astype(np.int32), (size, batches, self.context)
        # Each batch takes windows from all over the split, so a few batches are a fair sample.
        inputs, targets = (
            np.pad(part, padding, constant_values=filler).reshape(shape).swapaxes(0, 1)[:limit]
            for part, filler in ((tokens[:-1], 0), (tokens[1:], IGNORED))
        )
        counts = (targets != IGNORED).sum((1, 2)).tolist()
        return list(zip(_on(device, inputs), _on(device, targets), counts))


def _on(device: str, tokens: NDArray[Any]) -> Tensor:
    """Copy tokens to the device, and widen them to int64 only there, to transfer fewer bytes."""
    narrow = tokens.astype(np.uint8 if tokens.dtype == np.uint8 else np.int32, order="C")
    return flow.from_numpy(narrow).to(device).long()
