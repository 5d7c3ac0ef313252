"""Keeps compiled kernels and tuning choices from one run to the next."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path


def cached_path(*key: object) -> Path:
    """Where the disk cache keeps what `key` determines."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = os.environ.get("MINIFLOW_CACHE_DIR") or Path(home, "miniflow")
    return Path(folder, hashlib.sha256(repr(key).encode()).hexdigest())


def read_cached(path: Path) -> bytes | None:
    """None if the entry is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(data[32:]).digest() == data[:32]:
            return data[32:]
    return None


def write_cached(path: Path, data: bytes) -> None:
    # A cache that cannot be written costs time and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, path)
