"""Applies a model's chat template to messages, and finds which of the tokens are replies."""

from __future__ import annotations

import bisect
import datetime
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from miniflow.models.files import import_hub_extra
from miniflow.models.tokenizer import Tokenizer
from miniflow.models.tokenizer_files import SETTINGS_FILE, TEMPLATE_FILE, named_tokens

Message = dict[str, Any]

# Replaces a reply, to show where the template puts the reply. Real text is unlikely to contain it.
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}reply\N{OBJECT REPLACEMENT CHARACTER}"
# An upper bound on the characters in a token. Text beyond `limit` such tokens is not tokenised.
_LONGEST_TOKEN = 64


class ChatTemplate:
    """A model's Jinja template, which turns a list of messages into the text of a prompt.

    The template is downloaded code, so it runs in Jinja's sandbox. The attribute `end_tokens` also
    includes the token with which the template ends a reply. Some templates show the date, which is
    fixed at `now` so that the same messages always give the same tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, end_tokens: Sequence[int], now: datetime.datetime
    ) -> None:
        if tokenizer is None or not (source := _source_of(tokenizer)):
            raise ValueError(
                f"the model has no chat template, in {TEMPLATE_FILE} or in {SETTINGS_FILE}; "
                f"choose an instruction-tuned model, or add a {TEMPLATE_FILE} to its folder"
            )
        self.tokenizer, self._variables = tokenizer, named_tokens(tokenizer.settings)
        self._template = _compiled(source, now)
        known = [*end_tokens, tokenizer.named_token("eos_token")]
        self.end_tokens = tuple(dict.fromkeys(token for token in known if token is not None))
        self.end_tokens += self._closing_token()

    def render(
        self, messages: Sequence[Message], variables: dict[str, Any], prompts: bool = False
    ) -> str:
        """The conversation as text. With `prompts`, the text ends where the next reply begins."""
        given = {"messages": messages, "add_generation_prompt": prompts}
        try:
            known = {"tools": None, "documents": None, **self._variables}
            return self._template.render(known | variables | given)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed: {error or repr(error)}") from None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of the conversation, up to the point where the next reply begins."""
        return self.tokenizer.encode_with_spans(self.render(messages, {}, prompts=True))[0]

    def labelled(
        self, messages: list[Message], replies: Sequence[int], limit: int, variables: dict[str, Any]
    ) -> tuple[list[int], list[bool], bool]:
        """Tokenise a conversation for training on its replies.

        Returns up to `limit` tokens, a flag for each token that says whether it is part of a reply,
        and whether the limit cut a reply short. `replies` are indices into `messages`. A reply
        includes its end token.
        """
        text = self.render(messages, variables)
        ids, spans = self.tokenizer.encode_with_spans(text[: (limit + 1) * _LONGEST_TOKEN])
        starts, stops = [span[0] for span in spans], [span[1] for span in spans]
        is_reply, is_cut = [False] * len(ids), False
        for index in replies:
            start, stop, turn_stop = self._locate(messages, index, text, variables)
            first, last = bisect.bisect_right(stops, start), bisect.bisect_left(starts, stop)
            closing = range(last, bisect.bisect_left(starts, turn_stop))
            last = next((i + 1 for i in closing if ids[i] in self.end_tokens), last)
            is_reply[first:last] = [True] * (last - first)
            if is_cut := last > limit or stop > (limit + 1) * _LONGEST_TOKEN:
                break
        return ids[:limit], is_reply[:limit], is_cut

    def _locate(
        self, messages: list[Message], index: int, text: str, variables: dict[str, Any]
    ) -> tuple[int, int, int]:
        """The offsets in `text` of a reply's start, the end of its content, and its turn's end.

        Templates trim contents and rewrite earlier turns. Searching for the content, or measuring a
        shorter conversation, would therefore give wrong offsets. Instead, the conversation is
        rendered again with `_MARK` in place of the content.
        """
        marked = [*messages[:index], messages[index] | {"content": _MARK}]
        whole = self.render(marked + messages[index + 1 :], variables)
        before, is_shown, after = whole.partition(_MARK)
        closing = self.render(marked, variables).partition(_MARK)[2]
        # The model must write everything after the generation prompt, including any reasoning.
        prompt = self.render(messages[:index], variables, prompts=True) if index else ""
        follows_prompt = bool(index) and text.startswith(prompt)
        if not is_shown:  # some templates leave out the content of a turn that calls a tool
            turn = self.render(messages[: index + 1], variables)
            if not (follows_prompt and text.startswith(turn) and len(turn) > len(prompt)):
                raise ValueError(f"the chat template does not show message {index + 1}")
            return len(prompt), len(prompt), len(turn)
        start = _shared_length(text, before)
        stop = max(start, len(text) - _shared_length(text[::-1], after[::-1]))
        if follows_prompt and len(prompt) > len(self.render(messages[:index], variables)):
            start = min(start, len(prompt))
        return start, stop, stop + _shared_length(text[stop:], closing)

    def _closing_token(self) -> tuple[int, ...]:
        """The special token right after a reply, unless it is an end token already."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        try:
            closing = self.render(turns, {}).partition(_MARK)[2].strip()
            ids = self.tokenizer.encode_with_spans(closing)[0][:1]
        except ValueError:  # a real conversation will raise the template's error later
            return ()
        return tuple(i for i in ids if i not in self.end_tokens and self.tokenizer.is_added(i))


def _shared_length(a: str, b: str) -> int:
    """The length of the longest common prefix of two strings."""
    return bisect.bisect(range(1, len(b) + 1), False, key=lambda n: not a.startswith(b[:n]))


def _source_of(tokenizer: Tokenizer) -> str | None:
    source = tokenizer.files.get(TEMPLATE_FILE) or tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
    source = source.get("default") if isinstance(source, dict) else source
    return source if isinstance(source, str) else None


def _compiled(source: str, now: datetime.datetime) -> Any:
    """Compile a template, with the options, functions and tags that transformers provides."""
    jinja2, sandbox, ext = map(import_hub_extra, ("jinja2", "jinja2.sandbox", "jinja2.ext"))

    class Generation(ext.Extension):  # type: ignore[name-defined]
        """Accepts and ignores `{% generation %}`, a tag for replies. `_locate` finds them."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": now.strftime}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template, line {error.lineno}: {error.message}") from None
