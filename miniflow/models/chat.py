"""A conversation with a model."""

from __future__ import annotations

import datetime
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import miniflow as flow
from miniflow.models.chat_template import ChatTemplate, Message
from miniflow.models.decode_step import DecodeStep
from miniflow.models.decoder import Decoder
from miniflow.models.eval_mode import in_eval_mode, training_modules
from miniflow.models.files import GENERATION_CONFIG, Settings
from miniflow.models.sampling import Sampler

_FIRST_CAPACITY = 2048  # tokens; a conversation that outgrows its cache gets one twice its size
# Settings of transformers' `generate` that we lack, each with the value that turns it off.
_UNSUPPORTED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "num_beams": 1}


class Chat:
    """A conversation with a decoder that has a chat template.

    `messages` holds the turns so far. Their keys and values stay cached, so each turn runs only its
    new tokens. After changing the model's weights, start a new Chat.

    A sampling option that is left out comes from the model's `generation_config`. If neither the
    options nor that config ask for sampling, decoding is greedy.
    """

    def __init__(
        self,
        model: Decoder,
        system: str | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Decoder):
            raise ValueError(f"Chat needs a Decoder model, got a {type(model).__name__}")
        self.model = model
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        now = datetime.datetime.now()
        self._template = ChatTemplate(model.tokenizer, model.config.end_tokens, now)
        self._sample = _sampler(model, temperature, top_k, top_p, seed)
        self._step: DecodeStep | None = None
        self._cached: list[int] = []  # the tokens whose keys and values the step's cache holds

    def reply(self, text: str, max_new_tokens: int = 512) -> str:
        """Return the model's reply to the user's `text`, and add both turns to `messages`."""
        return "".join(self.stream(text, max_new_tokens))

    def stream(self, text: str, max_new_tokens: int = 512) -> Iterator[str]:
        """Like `reply`, but yield the reply piece by piece.

        If you stop iterating early, `messages` keeps the part of the reply that was yielded.
        """
        if not isinstance(text, str):
            raise TypeError(f"a turn must be a str, got {type(text).__name__}")
        if max_new_tokens < 0:
            raise ValueError(f"max_new_tokens must be 0 or more, got {max_new_tokens}")
        turn = {"role": "user", "content": text}
        messages, prompt = self._fitted([*self.messages, turn], max_new_tokens)
        count = min(max_new_tokens, self.model.config.context + 1 - len(prompt))
        return self._pieces(messages, self.model._encode_prompts([prompt])[0], count)

    def _pieces(self, messages: list[Message], prompt: list[int], count: int) -> Iterator[str]:
        reply = {"role": "assistant", "content": ""}
        self.messages[:] = [*messages, reply]
        ends = self._template.end_tokens
        tokens = itertools.takewhile(lambda token: token not in ends, self._tokens(prompt, count))
        for piece in self._template.tokenizer.continue_text([], tokens):
            reply["content"] += piece
            yield piece

    def _fitted(self, messages: list[Message], count: int) -> tuple[list[Message], list[int]]:
        """The messages and their tokens, after dropping old turns to leave room for a reply."""
        context, prompt = self.model.config.context, self._template.prompt(messages)
        if len(prompt) + min(count, context // 4) <= context:
            return messages, prompt
        system, kept = messages[:1] * (messages[0]["role"] == "system"), messages
        # Dropping a turn shifts every later position and so invalidates the cache. To make that
        # rare, half of the context is freed at once.
        for first in [i for i, message in enumerate(messages) if message["role"] == "user"][1:]:
            prompt = self._template.prompt(kept := system + messages[first:])
            if len(prompt) <= context // 2:
                break
        if len(prompt) > context:
            raise ValueError(
                f"this turn needs {len(prompt)} tokens, but the model takes {context} at most; "
                "shorten the message"
            )
        if dropped := len(messages) - len(kept):
            note = (
                f"the context of {context} tokens is full: the oldest {dropped} messages are gone"
            )
            warnings.warn(note, stacklevel=3)
        return kept, prompt

    @flow.no_grad()
    def _tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        model, needed = self.model, len(prompt) + count - 1
        if self._step is None or self._step.capacity < needed:
            capacity = min(max(_FIRST_CAPACITY, needed + len(prompt)), model.config.context)
            self._step, self._cached = DecodeStep(model, 1, capacity), []
        # Reuse only the cached tokens that still match the prompt. A template may rewrite earlier
        # turns, and the text of a reply may tokenise differently from how it was generated.
        pairs = zip(self._cached, prompt[:-1])
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        self._cached, unread = prompt[:shared], prompt[shared:]
        source = model._tokens([prompt], count, self._sample, self._step, shared)
        training = training_modules(model)
        for _ in range(count):
            with in_eval_mode(training):
                row = next(source)
            self._cached += unread
            unread = row
            yield row[0]


def _sampler(
    model: Decoder,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
) -> Sampler:
    s = Settings(model.generation_config, Path(GENERATION_CONFIG))
    if ignored := [key for key, usual in _UNSUPPORTED.items() if s.get(key, usual) != usual]:
        warnings.warn(f"the model's {' and '.join(ignored)} is not applied", stacklevel=3)
    samples = s.flag("do_sample", False)
    if temperature is None:
        is_wanted = samples or top_k is not None or top_p is not None
        temperature = s.positive("temperature", 1) if is_wanted and s.get("temperature", 1) else 0
    if samples:
        top_k = s.size("top_k", 50, least=0) if top_k is None else top_k
        top_p = s.chance("top_p", 1) if top_p is None else top_p
    return Sampler(temperature, top_k, top_p, seed)
