"""Finding, reading and writing the files of a model, with errors that name the file."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class FileError(ValueError):
    """A file cannot be used. The message starts with its name, and fits on one line."""


def import_hub_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        install = 'install the hub extra, with pip install ".[hub]" in a checkout of miniflow'
        raise ImportError(f"this needs the {name} package: {install}") from None


def find_folder(name_or_folder: str | os.PathLike[str], *patterns: str) -> Path:
    """The folder itself, or a download of those files of a hub model that match `patterns`."""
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
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FileError(f"{name}: no such folder, and no download from the hub: {reason}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, -16 or -32, with or without a byte order mark."""
    if not path.is_file():
        raise FileError(f"{path}: no such file")
    if (data := path.read_bytes()).startswith(b"version https://git-lfs"):
        raise FileError(f"{path}: a Git LFS pointer and not the data; run `git lfs pull`")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise FileError(f"{path}: expected a JSON object, got a {type(value).__name__}")
    return value


class Settings:
    """The keys of a JSON object, checked as they are read. An absent or null key has a default."""

    def __init__(self, values: dict[str, Any], path: Path) -> None:
        self.values, self.path = values, path

    def error(self, key: str, requirement: str) -> FileError:
        got = json.dumps(self.values.get(key))
        return FileError(f"{self.path}: {key} {requirement}, got {got[:200]}")

    def get(self, key: str, default: Any) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, key: str, default: int, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.error(key, f"must be a whole number from {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(key, "must be a positive number")
        return float(value)

    def chance(self, key: str, default: float) -> float:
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
        if self.get(key, supported) != supported:
            raise self.error(key, f"is supported only as {json.dumps(supported)}")

    def tokens(self, key: str, default: int | None) -> tuple[int, ...]:
        """One token id or several. Here null means none."""
        value = self.values.get(key, default)
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.error(key, "must be a token id or a list of them")
        return tuple(ids)

    def section(self, key: str) -> Settings:
        if not isinstance(value := self.get(key, {}), dict):
            raise self.error(key, "must be an object")
        return Settings(value, self.path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. `path` then changes all at once, or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(text.encode())
