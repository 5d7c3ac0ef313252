"""Finding, reading and writing the files of a model, with errors that name the file."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import math
import os
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"


class FileError(ValueError):
    """A file cannot be used. The message starts with its name, and fits on one line."""


def import_hub_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        install = 'install the hub extra, with pip install ".[hub]" in a checkout of miniflow'
        raise ImportError(f"this needs the {name} package: {install}") from None


def find_folder(name_or_folder: str | os.PathLike[str], *patterns: str) -> Path:
    """The model's local folder. For a hub name, download the files that match `patterns` first."""
    name, path = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise FileError(f"{name}: expected a model's folder, got a file")
    if not isinstance(name_or_folder, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileError(f"{name}: no such folder")
    try:
        hub = import_hub_extra("huggingface_hub")
        return Path(hub.snapshot_download(name, allow_patterns=[*patterns]))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        reason = _why_no_download(error)
        raise FileError(f"{name}: no such folder, and no download from the hub: {reason}") from None


def _why_no_download(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return str(error)
    errors = import_hub_extra("huggingface_hub.errors")
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    # The client wraps some of the hub's answers in an error about its own cache.
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.GatedRepoError):
            return f"the model is gated; accept its licence on its page, then {log_in}"
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.RepositoryNotFoundError) or status == 401:
            return f"it has no public model of this name; check the spelling, or {log_in}"
    return " ".join(str(error).split())[:400] or type(error).__name__


def read_text(path: Path) -> str:
    """Read a file in UTF-8, -16 or -32, with or without a byte order mark, with any line ends."""
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    if (data := path.read_bytes()).startswith(b"version https://git-lfs"):
        raise FileError(f"{path}: a Git LFS pointer and not the data; run `git lfs pull`")
    try:
        return path.read_text(json.detect_encoding(data))
    except UnicodeError as error:
        raise FileError(f"{path}: not valid Unicode ({error})") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise FileError(f"{path}: expected a JSON object, got a {type(value).__name__}")
    return value


class Settings:
    """A JSON object whose values are checked as they are read, with errors that name the key.

    A key that is absent or null gives the default, unless the method says otherwise.
    """

    def __init__(self, values: dict[str, Any], path: Path, prefix: str = "") -> None:
        self.values, self.path, self.prefix = values, path, prefix

    def error(self, key: str, requirement: str) -> FileError:
        got = json.dumps(self.values.get(key))
        return FileError(f"{self.path}: {self.prefix}{key} {requirement}, got {got[:200]}")

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int | None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(key, f"must be a whole number from {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float | None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(key, "must be a positive number")
        return float(value)

    def chance(self, key: str, default: float) -> float:
        """A probability, from 0 to 1."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise self.error(key, "must be a number from 0 to 1")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.error(key, "must be true or false")
        return value

    def choice(self, key: str, default: str | None, choices: dict[str, Any]) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"is supported only as one of {', '.join(choices)}")
        return choices[value]

    def only(self, key: str, supported: object) -> None:
        """Raise unless the key is absent or has the one value that miniflow supports."""
        if self.get(key, supported) != supported:
            raise self.error(key, f"is supported only as {json.dumps(supported)}")

    def tokens(self, key: str, default: int | None) -> tuple[int, ...]:
        """One token id or a list of ids, as a tuple. Null means no tokens, and not the default."""
        value = self.values.get(key, default)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.error(key, "must be a token id or a list of them")
        return tuple(ids)

    def token(self, key: str, default: int | None) -> int | None:
        return next(iter(self.tokens(key, default)), None)

    def nullable(self, key: str, default: Any) -> Any:
        """The raw value of a key for which null turns a feature off, and is not the default."""
        return self.values.get(key, default)

    def each_layer(self, key: str, layers: int, choices: tuple[Any, ...]) -> list[Any] | None:
        """A list with one of `choices` for each layer, or None if the key is absent."""
        values = self.get(key, None)
        is_list = isinstance(values, list) and len(values) >= layers
        if values is not None and not (is_list and all(value in choices for value in values)):
            raise self.error(key, f"must give each of {layers} layers one of {json.dumps(choices)}")
        return values and values[:layers]

    def section(self, key: str) -> Settings:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.error(key, "must be an object")
        return Settings(value, self.path, f"{self.prefix}{key}.")


def from_fields(kind: Any, value: Any, name: str = "") -> Any:
    """Convert a stored value to the type `kind`, which may be a dataclass. Raise on a mismatch."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # something or None
        return None if value is None else from_fields(arguments[0], value, name)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        return origin(from_fields(arguments[0], item, name) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        kinds = typing.get_type_hints(kind)
        if unknown := value.keys() - kinds.keys():
            raise ValueError(f"{min(map(str, unknown))} is not a known setting")
        try:
            return kind(**{key: from_fields(kinds[key], x, key) for key, x in value.items()})
        except TypeError as error:  # a missing field
            raise ValueError(error) from None
    if type(value) is kind or (type(value) is int and kind in (float, bool)):
        return value
    raise ValueError(f"{name or kind.__name__} cannot be {value!r:.100}, which has the wrong type")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces `path` atomically."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:  # Windows flushes only what is open for writing
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())
