"""Text to token ids and back. Every tokenizer is stored as a Hugging Face tokenizer.json."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from miniflow.models.files import FileError, import_hub_extra
from miniflow.models.tokenizer_files import (
    MAIN_FILE,
    SETTINGS_FILE,
    named_tokens,
    read_tokenizer_files,
)

Span = tuple[int, int]  # the start and the end of a token's characters in a text

_PLAIN_CONFIG = {SETTINGS_FILE: '{"tokenizer_class": "PreTrainedTokenizerFast"}'}
_NOT_A_TOKEN = "<no such token>"
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what an incomplete UTF-8 character decodes to


class Tokenizer:
    """Wraps a tokenizer of the `tokenizers` package, which is imported on first use."""

    def __init__(self, files: dict[str, str], origin: object = MAIN_FILE) -> None:
        self.files, self._origin = files, origin

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of tokenizer_config.json."""
        return json.loads(self.files.get(SETTINGS_FILE, "{}"))

    @functools.cached_property
    def _engine(self) -> Any:
        tokenizers = import_hub_extra("tokenizers")
        try:
            engine = tokenizers.Tokenizer.from_str(self.files[MAIN_FILE])
        except Exception as error:  # the package raises nothing more specific
            raise FileError(f"{self._origin}: not a valid tokenizer ({error})") from None
        engine.no_padding()
        engine.no_truncation()
        engine.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        # A BPE model that has no `unk_token` silently drops unknown characters. Naming a token that
        # is not in the vocabulary makes the model raise instead.
        drops = isinstance(engine.model, tokenizers.models.BPE) and engine.model.unk_token is None
        if drops and "ByteLevel" not in repr(engine.pre_tokenizer):
            engine.model.unk_token = _NOT_A_TOKEN
        return engine

    @property
    def vocab_size(self) -> int:
        """The highest token id, plus one."""
        return max(self._engine.get_vocab().values(), default=-1) + 1

    def named_token(self, name: str) -> int | None:
        """The id of "eos_token" or the like, if the tokenizer has one."""
        text = named_tokens(self.settings).get(name)
        return None if text is None else self._engine.token_to_id(text)

    def is_added(self, token: int) -> bool:
        """Whether the id is an added token, such as a special token, and not a learned piece."""
        return token in self._engine.get_added_tokens_decoder()

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, with any start and end tokens that the model expects around it."""
        with self._encoding(text):
            return self._engine.encode(text).ids

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        """The text's tokens without start or end tokens, and the span of each in the text."""
        with self._encoding(text):
            encoding = self._engine.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @contextlib.contextmanager
    def _encoding(self, text: str) -> Iterator[None]:
        """Turn a failure to encode `text` into an error that says what is wrong with the text."""
        if not text.isascii() and text.encode(errors="replace").decode() != text:
            raise ValueError(f"the text {text[:200]!a} is not valid Unicode")
        engine = self._engine
        try:
            yield
        except Exception as error:
            for token in engine.get_added_tokens_decoder().values():
                text = text.replace(token.content, "")
            if unknown := [x for x in set(text) if not _can_encode(engine, x)]:
                raise _unknown_characters(unknown) from None
            raise FileError(f"{self._origin}: cannot encode the text ({error})") from None

    def encode_pieces(self, pieces: list[str], follows: bool) -> NDArray[np.integer]:
        """Encode consecutive pieces of a long text, without start or end tokens.

        `follows` says that more text came before the first piece.
        """
        # Some tokenizers treat the start of a text specially. Later pieces are therefore encoded
        # after a dummy word, whose tokens are then dropped.
        lead = "a" * _can_encode(self._engine, "a")
        leads = [lead * (x[0].isspace() and (follows or i > 0)) for i, x in enumerate(pieces)]
        texts = [lead, *(lead + piece for lead, piece in zip(leads, pieces))]
        with self._encoding("".join(pieces)):
            word, *rows = self._engine.encode_batch_fast(texts, add_special_tokens=False)
        skips = [len(word) * len(lead) for lead in leads]
        return np.concatenate([np.array(row.ids[n:], np.int64) for row, n in zip(rows, skips)])

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the tokens. Special tokens and ids beyond the vocabulary give no text."""
        return self._engine.decode(list(ids))

    def continue_text(self, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """Yield the text that `ids` add after the tokens `before`, in whole characters."""
        # A token's text depends on the tokens before it, so a few of those are decoded with it.
        # They must start on a character boundary.
        tails = (list(before[-count:]) for count in range(8, 12))
        known = next((x for x in tails if not self.decode(x).startswith(_BROKEN)), list(before))
        fresh: list[int] = []
        for token in ids:
            fresh.append(token)
            if (text := self._addition(known, fresh)) and not text.endswith(_BROKEN):
                yield text
                known, fresh = fresh, []
        if fresh:
            yield self._addition(known, fresh)

    def _addition(self, known: list[int], fresh: list[int]) -> str:
        """The text that the tokens `fresh` add after the tokens `known`.

        One invalid byte garbles a whole run of byte tokens, including tokens that were already
        shown. In that case `fresh` is decoded alone.
        """
        shown, whole = self.decode(known), self.decode(known + fresh)
        return whole[len(shown) :] if whole.startswith(shown) else self.decode(fresh)


class CharTokenizer(Tokenizer):
    """A tokenizer with one token for each character. It does not need the `tokenizers` package."""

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

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        return self.encode(text), [(i, i + 1) for i in range(len(text))]

    def is_added(self, token: int) -> bool:
        return False

    def encode_pieces(self, pieces: list[str], follows: bool) -> NDArray[np.integer]:
        text = "".join(pieces)
        ids = self._token_of[code_points(text)]
        if (ids < 0).any():
            raise _unknown_characters(set(text).difference(self._characters))
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self._characters[token] for token in ids if token < self.vocab_size)


def _can_encode(engine: Any, text: str) -> bool:
    with contextlib.suppress(Exception):
        engine.encode(text, add_special_tokens=False)
        return True
    return False


def _unknown_characters(characters: Iterable[str]) -> ValueError:
    names = ", ".join(f"{x!r} (U+{ord(x):04X})" for x in sorted(characters)[:10])
    return ValueError(f"the model's vocabulary has no {names}")


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def train_bpe(pieces: Iterable[str], vocab_size: int) -> Tokenizer:
    """Train a byte-level BPE tokenizer, like GPT-2's, which can encode any text."""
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
    """Build a tokenizer from the texts of its files.

    The result is a `CharTokenizer` only if tokenizer.json is exactly what that class writes. Once
    another library has saved the file again, it loads as an ordinary BPE tokenizer.
    """
    spec = json.loads(files[MAIN_FILE])
    if spec.get("decoder") == {"type": "Fuse"}:
        characters = list(spec.get("model", {}).get("vocab", ()))
        if all(isinstance(x, str) and len(x) == 1 for x in characters):
            by_character = CharTokenizer(characters)
            if json.loads(by_character.files[MAIN_FILE]) == spec:
                by_character.files = files
                return by_character
    return Tokenizer(files, origin)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    files = read_tokenizer_files(folder)
    return None if files is None else tokenizer_from(files, folder / MAIN_FILE)
