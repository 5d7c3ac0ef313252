"""Keeps compiled kernels and tuning choices from one run to the next."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def _digest(data: bytes) -> bytes:
    import hashlib  # here, like tempfile below, since the two would add 4% to `import miniflow`

    return hashlib.sha256(data).digest()


def cached_path(*key: object) -> Path:
    """Where the disk cache keeps what `key` determines."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = os.environ.get("MINIFLOW_CACHE_DIR") or Path(home, "miniflow")
    return Path(folder, _digest(repr(key).encode()).hex())


def read_cached(path: Path) -> bytes | None:
    """None if the entry is missing or damaged."""
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if _digest(data[32:]) == data[:32]:
            return data[32:]
    return None


def write_cached(path: Path, data: bytes) -> None:
    import tempfile

    # A cache that cannot be written costs time and nothing else.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_digest(data) + data)
        os.replace(file.name, path)
