"""Reads conversations from JSON Lines, in the three forms that docs/chat.md describes."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from miniflow.cli.text import find_files, read_records
from miniflow.models.chat_template import Message
from miniflow.models.files import FileError

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class Conversation(NamedTuple):
    place: str  # the file and line, for error messages
    messages: list[Message]
    replies: list[int]  # the indices of the messages that the loss covers
    variables: dict[str, Any]  # extra inputs of the chat template, such as the tools


class Conversations:
    """All the conversations of a run. Every line is checked here, before a model is loaded."""

    def __init__(self, paths: list[str], encoding: str | None, run_folder: Path) -> None:
        self.name, digest = ", ".join(paths), hashlib.sha256()
        self.all: list[Conversation] = []
        for path in find_files(paths, skip=run_folder):
            for place, record in read_records(path, encoding):
                try:
                    self.all.append(Conversation(place, *_parse(record)))
                except ValueError as error:
                    raise FileError(f"{place}: {error}") from None
                digest.update(json.dumps(self.all[-1][1:], sort_keys=True).encode())
        if not self.all:
            raise FileError(f"{self.name}: has no conversations")
        self.digest = digest.hexdigest()


def _parse(record: dict[str, Any]) -> tuple[list[Message], list[int], dict[str, Any]]:
    given = {key: value for key, value in record.items() if value is not None}
    prompt: list[Message] = []  # the loss never covers these messages, even the assistant's
    if "messages" in given:
        rest = _messages(given, "messages")
    elif given.keys() >= {"prompt", "completion"}:
        prompt, rest = _turns(given, "prompt", "user"), _turns(given, "completion", "assistant")
    elif given.keys() >= {"instruction", "output"}:
        parts = _text(given, "instruction"), _text({"input": ""} | given, "input")
        prompt = [{"role": "user", "content": "\n\n".join(filter(str.strip, parts))}]
        rest = [{"role": "assistant", "content": _text(given, "output")}]
    else:
        forms = '"messages", or "prompt" and "completion", or "instruction" and "output"'
        raise ValueError(f"expected {forms}; the line has {json.dumps([*given])[:200]}")
    if given.get("system") and (prompt + rest)[0]["role"] != "system":
        prompt.insert(0, {"role": "system", "content": _text(given, "system")})
    replies = [
        i
        for i, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not replies:
        raise ValueError("has no reply of the assistant's to learn")
    if not isinstance(variables := given.get("chat_template_kwargs", {}), dict):
        raise ValueError('"chat_template_kwargs" must be an object')
    variables |= {key: given[key] for key in ("tools", "documents") if key in given}
    return prompt + rest, replies, variables


def _text(record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record.get(key), str):
        raise ValueError(f'"{key}" must be a string, got {json.dumps(value)[:80]}')
    return value


def _turns(record: dict[str, Any], key: str, role: str) -> list[Message]:
    if isinstance(record[key], list):
        return _messages(record, key)
    return [{"role": role, "content": _text(record, key)}]


def _messages(record: dict[str, Any], key: str) -> list[Message]:
    if not (isinstance(items := record[key], list) and items):
        raise ValueError(f'"{key}" must be a list of messages, got {json.dumps(items)[:80]}')
    messages = []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(item))
        except ValueError as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def _message(item: object) -> Message:
    if not isinstance(item, dict):
        raise ValueError(f'expected an object with "role" and "content", got {item!r:.80}')
    message = {key: value for key, value in item.items() if value is not None}
    if (role := message.get("role")) not in _ROLES:
        raise ValueError(f'"role" must be one of {", ".join(_ROLES)}, got {json.dumps(role)[:80]}')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f'"weight" must be 0 or 1, got {message["weight"]!r:.80}')
    if message.get("tool_calls"):
        message.setdefault("content", "")
    if isinstance(parts := message.get("content"), list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            raise ValueError('each part of "content" must have the type "text"')
        message["content"] = "".join(_text(part, "text") for part in parts)
    return message | {"content": _text(message, "content")}
