"""A model's chat template: from messages to tokens, and which of those are replies."""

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

# Stands in for a reply, to show where the template puts it. No real reply is likely to hold it.
_MARK = "\N{OBJECT REPLACEMENT CHARACTER}reply\N{OBJECT REPLACEMENT CHARACTER}"
_LONGEST_TOKEN = 64  # characters; text beyond what the wanted tokens could spell is not tokenised


class ChatTemplate:
    """The template comes with a download, so it runs in Jinja's sandbox.

    `end_tokens` gains the token with which the template ends a reply. Some templates show the
    date: it stays `now`, so that the same messages always give the same tokens.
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
        """With `prompts`, the text ends where the next reply begins."""
        given = {"messages": messages, "add_generation_prompt": prompts}
        try:
            known = {"tools": None, "documents": None, **self._variables}
            return self._template.render(known | variables | given)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the chat template failed: {error or repr(error)}") from None

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens that ask for the next reply."""
        return self.tokenizer.encode_with_spans(self.render(messages, {}, prompts=True))[0]

    def labelled(
        self, messages: list[Message], replies: Sequence[int], limit: int, variables: dict[str, Any]
    ) -> tuple[list[int], list[bool], bool]:
        """Up to `limit` tokens, whether each is in one of the replies, and whether a reply was cut.

        `replies` are indices into `messages`. A reply includes its end token.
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
        """Where in `text` a reply starts, where its content stops, and where its turn stops.

        Templates trim contents and rewrite earlier turns, so neither a search for the content nor
        the length of a shorter conversation can tell. A mark in the content's place can.
        """
        marked = [*messages[:index], messages[index] | {"content": _MARK}]
        whole = self.render(marked + messages[index + 1 :], variables)
        before, is_shown, after = whole.partition(_MARK)
        closing = self.render(marked, variables).partition(_MARK)[2]
        # Whatever follows the prompt is for the model to write, such as its reasoning.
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
        except ValueError:  # real conversations will show what the template objects to
            return ()
        return tuple(i for i in ids if i not in self.end_tokens and self.tokenizer.is_added(i))


def _shared_length(a: str, b: str) -> int:
    """Of the longest start that they have in common."""
    return bisect.bisect(range(1, len(b) + 1), False, key=lambda n: not a.startswith(b[:n]))


def _source_of(tokenizer: Tokenizer) -> str | None:
    source = tokenizer.files.get(TEMPLATE_FILE) or tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        source = {x.get("name"): x.get("template") for x in source if isinstance(x, dict)}
    source = source.get("default") if isinstance(source, dict) else source
    return source if isinstance(source, str) else None


def _compiled(source: str, now: datetime.datetime) -> Any:
    """With the options, functions and tags that templates written for transformers rely on."""
    jinja2, sandbox, ext = map(import_hub_extra, ("jinja2", "jinja2.sandbox", "jinja2.ext"))

    class Generation(ext.Extension):  # type: ignore[name-defined]
        """`{% generation %}` marks replies, which are found here without it."""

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
