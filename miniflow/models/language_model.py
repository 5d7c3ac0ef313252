"""The base class of the models, which generates text and saves checkpoints for transformers."""

from __future__ import annotations

import math
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.configs import DecoderConfig, T5Config
from miniflow.models.decode_step import STEPS_AHEAD, DecodeStep
from miniflow.models.eval_mode import in_eval_mode, training_modules
from miniflow.models.export import export
from miniflow.models.quantized import check_not_quantized, floats_of
from miniflow.models.sampling import NOT_FINITE, Sampler
from miniflow.models.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Tensor
_CAPACITY_STEP = 256  # cache sizes are multiples of this, so that similar calls share a cache


def check_inputs(name: str, ids: Tensor, mask: Tensor | None = None) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(ids).__name__}")
    if ids.ndim != 2:
        raise ValueError(f"{name} must have shape [batch, time], got {tuple(ids.shape)}")
    if mask is not None and mask.shape != ids.shape:
        shapes = f"{tuple(ids.shape)}, got {tuple(mask.shape)}"
        raise ValueError(f"attention_mask must have the shape of {name}, {shapes}")


def _non_finite_logits(dtype: flow.dtype) -> FloatingPointError:
    cause = "its weights may be damaged"
    if dtype == flow.float16:
        cause = "float16 has probably overflowed, so use bfloat16 or float32"
    return FloatingPointError(f"the model's logits are non-finite (NaN or infinite): {cause}")


def _read_behind(columns: Iterable[Tensor], ahead: int) -> Iterator[list[int]]:
    """Yield the tokens of each [batch, 1] column, once `ahead` more have been launched."""
    pending: deque[Callable[[], Tensor]] = deque()
    for column in columns:
        pending.append(flow.cuda.download_later(column))
        if len(pending) > ahead:
            yield [token for (token,) in pending.popleft()().tolist()]
    for download in pending:
        yield [token for (token,) in download().tolist()]


class LanguageModel(nn.Module):
    """The base class of `Decoder` and `T5`: text generation, and `save_pretrained`."""

    tokens: nn.Embedding
    head: nn.Linear

    def __init__(self, config: DecoderConfig | T5Config, context: int) -> None:
        super().__init__()
        self.config, self._context = config, context
        self.tokenizer: Tokenizer | None = None
        self.generation_config: dict[str, Any] = {}  # the checkpoint's sampling settings
        self._source: str | None = None  # the hub name or folder that it was loaded from
        self._spare: deque[tuple[object, DecodeStep]] = deque(maxlen=1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_spare": deque(maxlen=1)}

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write the config, weights and tokenizer, for transformers or `from_pretrained`.

        LoRA adapters are merged into the saved weights, and also written to `adapter/` for peft.
        If the model has a tensor that the checkpoint format cannot hold, the error names it.
        """
        check_not_quantized("save_pretrained", self)
        export(Path(folder).expanduser(), self)

    def generate(
        self, prompts: Sequence[Prompt] | Tensor, max_new_tokens: int = 100, **options: Any
    ) -> list[Any]:
        """Return each prompt's continuation: text for a text prompt, and token ids for token ids.

        The prompts may differ in length. The options are those of `stream`.
        """
        encoded = self._encode_prompts(prompts)
        results: list[Any] = [[] for _ in encoded]
        for tokens in self.stream(encoded, max_new_tokens, **options):
            for result, token in zip(results, tokens):
                if token is not None:
                    result.append(token)
        for i, prompt in enumerate(prompts):
            if isinstance(prompt, str):
                results[i] = "".join(self._spell(encoded[i], results[i]))
        return results

    def stream_text(self, prompt: str, max_new_tokens: int = 100, **options: Any) -> Iterator[str]:
        """Yield the continuation of one text, piece by piece. The options are those of `stream`."""
        (ids,) = self._encode_prompts([prompt])
        rows = self.stream([ids], max_new_tokens, **options)
        return self._spell(ids, (token for (token,) in rows if token is not None))

    def stream(
        self,
        prompts: Sequence[Prompt] | Tensor,
        max_new_tokens: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        end_tokens: Sequence[int] | None = None,
        use_cache: bool = True,
    ) -> Iterator[list[int | None]]:
        """At each step, yield a list with the next token of every prompt.

        A sequence that has produced an end token gives None from then on. A temperature of 0 is
        greedy. `end_tokens` replaces the end tokens of the config.
        """
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, got {max_new_tokens}")
        ends = self.config.end_tokens if end_tokens is None else end_tokens
        sampler = Sampler(temperature, top_k, top_p, seed)
        return self._stream(self._encode_prompts(prompts), max_new_tokens, sampler, ends, use_cache)

    @flow.no_grad()
    def _stream(
        self,
        prompts: list[list[int]],
        count: int,
        sample: Sampler,
        ends: Sequence[int],
        use_cache: bool,
    ) -> Iterator[list[int | None]]:
        wanted = max(map(len, prompts)) + count
        capacity = min(math.ceil(wanted / _CAPACITY_STEP) * _CAPACITY_STEP, self._context)
        training = training_modules(self)
        running = [True] * len(prompts)
        with self._lent_step(len(prompts), capacity) if use_cache else nullcontext() as step:
            source = self._tokens(prompts, count, sample, step)
            for _ in range(count):
                with in_eval_mode(training):
                    tokens = next(source)
                yield [token if live else None for token, live in zip(tokens, running)]
                running = [live and token not in ends for token, live in zip(tokens, running)]
                if not any(running):
                    break

    @contextmanager
    def _lent_step(self, batch: int, capacity: int) -> Iterator[DecodeStep]:
        """Lend out the last call's `DecodeStep` if its sizes match, or else a new one.

        The step is removed from `_spare` while in use, so two streams never share a cache.
        """
        key = (batch, capacity, self.head.weight.device, floats_of(self.head).dtype)
        try:
            spare_key, step = self._spare.pop()
        except IndexError:
            spare_key = None
        if spare_key != key:
            step = DecodeStep(self, batch, capacity)
        try:
            yield step
        finally:
            self._spare.append((key, step))

    def _tokens(
        self,
        prompts: list[list[int]],
        count: int,
        sample: Sampler,
        step: DecodeStep | None,
        cached: int = 0,
    ) -> Iterator[list[int]]:
        """Yield the next token of each sequence, `count` times.

        The first `cached` tokens of each prompt are already in the step's cache.
        """
        context, ahead = self._context, STEPS_AHEAD[self.head.weight.device.type]
        windows = [row[-context:] for row in self._begin(prompts, step.cache if step else None)]
        while count:
            room = min(count, context + 1 - max(map(len, windows))) if step else 1
            drawn = self._draw(prompts, windows, room, sample, step, cached)
            for tokens in _read_behind(drawn, ahead):
                if NOT_FINITE in tokens:
                    raise _non_finite_logits(floats_of(self.head).dtype)
                yield tokens
                for window, token in zip(windows, tokens):
                    window.append(token)
            count, cached = count - room, 0
            # Dropping a token shifts every position and so invalidates the cache. To make that
            # rare, a full window drops half of its tokens at once.
            half = (context + 1) // 2
            windows = [window[-half:] if len(window) > context else window for window in windows]

    def _draw(
        self,
        prompts: list[list[int]],
        windows: list[list[int]],
        count: int,
        sample: Sampler,
        step: DecodeStep | None,
        cached: int,
    ) -> Iterator[Tensor]:
        """Run the uncached tokens, and iterate over `count` new ones. Without a step that is 1."""
        ids, mask = self._pad([window[cached:] for window in windows])
        if step is not None:
            return step.draw(step.read(ids, mask.sum(1), cached), sample, count)
        last = (flow.arange(len(ids), device=ids.device), mask.sum(1) - 1)
        return iter([sample(self._uncached_logits(prompts, ids)[last])])

    def _pad(self, rows: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Token ids padded on the right, and a mask that is False on the padding."""
        longest = max(map(len, rows))
        padded = [row + [-1] * (longest - len(row)) for row in rows]
        ids = flow.tensor(padded, device=self.head.weight.device)
        return ids.clamp(min=0), ids >= 0

    def _encode_prompts(self, prompts: Sequence[Prompt] | Tensor) -> list[list[int]]:
        rows = prompts.tolist() if isinstance(prompts, Tensor) else prompts
        if isinstance(rows, str) or not len(rows) or isinstance(rows[0], int):
            raise ValueError("expected a list of prompts, each a text or a list of token ids")
        encoded, vocab_size = [], len(self.tokens.weight)
        for prompt in rows:
            if isinstance(prompt, str):
                prompt = self._text_tokenizer().encode(prompt)
            ids = prompt.tolist() if isinstance(prompt, Tensor) else [*map(operator.index, prompt)]
            if not ids:
                if (start := self.config.start_token) is None or isinstance(self.config, T5Config):
                    raise ValueError(
                        "a prompt needs at least one token, since this model has no start token"
                    )
                ids = [start]
            if stray := [token for token in ids if not 0 <= token < vocab_size]:
                raise ValueError(f"token ids must be below {vocab_size}, got {stray[0]}")
            encoded.append(ids)
        return encoded

    def _spell(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        return self._text_tokenizer().continue_text(self._begin([prompt], None)[0], tokens)

    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError("this model came without a tokenizer.json, so it takes only token ids")
        return self.tokenizer

    # Subclasses implement the first two methods below. An encoder-decoder overrides all four.

    def _new_cache(self, batch: int, capacity: int) -> Any:
        raise NotImplementedError

    def _cached_features(self, ids: Tensor, positions: Tensor, cache: Any) -> Tensor:
        """The input of `head` for tokens that follow those in the cache."""
        raise NotImplementedError

    def _begin(self, prompts: list[list[int]], cache: Any) -> list[list[int]]:
        """The sequences to continue. An encoder-decoder also encodes the prompts into `cache`."""
        return prompts

    def _uncached_logits(self, prompts: list[list[int]], ids: Tensor) -> Tensor:
        return self(ids)
