"""Text to token ids and back. Every tokenizer is stored as a Hugging Face tokenizer.json."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from miniflow.models.files import FileError, import_hub_extra, read_json

MAIN_FILE = "tokenizer.json"
# Not read here, but passed on for transformers' sake.
SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_PLAIN_CONFIG = {"tokenizer_config.json": '{"tokenizer_class": "PreTrainedTokenizerFast"}'}


class Tokenizer:
    """Any tokenizer of the `tokenizers` package, which is imported on first use."""

    def __init__(self, files: dict[str, str], origin: object = MAIN_FILE) -> None:
        self.files, self._origin = files, origin

    @functools.cached_property
    def _engine(self) -> Any:
        tokenizers = import_hub_extra("tokenizers")
        try:
            engine = tokenizers.Tokenizer.from_str(self.files[MAIN_FILE])
        except Exception as error:  # the package raises nothing more specific
            raise FileError(f"{self._origin}: not a valid tokenizer ({error})") from None
        engine.no_padding()
        engine.no_truncation()
        return engine

    @property
    def vocab_size(self) -> int:
        return max(self._engine.get_vocab().values()) + 1

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, with any start and end tokens that the model expects around it."""
        if not text.isascii() and text.encode(errors="replace").decode() != text:
            raise ValueError(f"the text {text!a} is not valid Unicode")
        return self._engine.encode(text).ids

    def encode_pieces(self, pieces: list[str], follows: bool) -> NDArray[np.integer]:
        """Consecutive pieces of a long text, with no tokens added. `follows`: text came before."""
        # Some tokenizers mark the start of a text, so later pieces are read behind another word.
        leads = [
            "a" * (piece[0].isspace() and (follows or i > 0)) for i, piece in enumerate(pieces)
        ]
        texts = ["a", *(lead + piece for lead, piece in zip(leads, pieces))]
        word, *rows = self._engine.encode_batch_fast(texts, add_special_tokens=False)
        skips = [len(word) * len(lead) for lead in leads]
        return np.concatenate([np.array(row.ids[n:], np.int64) for row, n in zip(rows, skips)])

    def decode(self, ids: Sequence[int]) -> str:
        return self._engine.decode(list(ids))

    def continue_text(self, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """The text that `ids` add to `before`, as they arrive, in whole characters."""
        known, fresh = list(before[-8:]), []  # a token's spelling depends on its neighbours
        for token in ids:
            fresh.append(token)
            text = self.decode(known + fresh)[len(self.decode(known)) :]
            if text and not text.endswith("\N{REPLACEMENT CHARACTER}"):
                yield text
                known, fresh = fresh, []
        if fresh:
            yield self.decode(known + fresh)[len(self.decode(known)) :]


class CharTokenizer(Tokenizer):
    """One token for each character. Needs no other package."""

    def __init__(self, characters: Sequence[str]) -> None:
        self._characters = characters
        vocab = {character: i for i, character in enumerate(characters)}
        spec = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}}
        model = {"type": "BPE", "vocab": vocab, "merges": []}
        super().__init__({MAIN_FILE: json.dumps(spec | {"model": model}), **_PLAIN_CONFIG})

    @functools.cached_property
    def _token_of(self) -> NDArray[np.int32]:
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        table[code_points("".join(self._characters))] = np.arange(self.vocab_size)
        return table

    @property
    def vocab_size(self) -> int:
        return len(self._characters)

    def encode(self, text: str) -> list[int]:
        return self.encode_pieces([text], False).tolist()

    def encode_pieces(self, pieces: list[str], follows: bool) -> NDArray[np.integer]:
        text = "".join(pieces)
        ids = self._token_of[code_points(text)]
        if (ids < 0).any():
            unknown = sorted(set(text).difference(self._characters))[:10]
            names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in unknown)
            raise ValueError(f"the model's vocabulary has no {names}")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in ids)


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def train_bpe(pieces: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE, as GPT-2 has: it can spell any text."""
    tokenizers = import_hub_extra("tokenizers")
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    engine = tokenizers.Tokenizer(tokenizers.models.BPE())
    engine.pre_tokenizer = byte_level(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    engine.train_from_iterator(pieces, trainer)
    return Tokenizer({MAIN_FILE: engine.to_str(), **_PLAIN_CONFIG})


def tokenizer_from(files: dict[str, str], origin: object) -> Tokenizer:
    spec = json.loads(files[MAIN_FILE])
    if spec.get("decoder") == {"type": "Fuse"}:
        by_character = CharTokenizer(list(spec.get("model", {}).get("vocab", ())))
        if json.loads(by_character.files[MAIN_FILE]) == spec:
            return by_character
    return Tokenizer(files, origin)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / MAIN_FILE
    if not path.exists():
        return None
    files = {MAIN_FILE: json.dumps(read_json(path))}
    for name in SIDE_FILES:
        if (folder / name).is_file():
            files[name] = (folder / name).read_text("utf-8-sig", errors="replace")
    return tokenizer_from(files, path)
