"""Keeps compiled kernels and tuning choices from one run to the next."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def _digest(data: bytes) -> bytes:
    import hashlib  # here, like the imports below, since they would slow `import miniflow`

    return hashlib.sha256(data).digest()


def cached_path(*key: object) -> Path:
    """The path of the cache entry for `key`."""
    from platformdirs import user_cache_dir

    folder = os.environ.get("MINIFLOW_CACHE_DIR") or user_cache_dir("miniflow", appauthor=False)
    return Path(folder, _digest(repr(key).encode()).hex())


def read_cached(path: Path) -> bytes | None:
    """The entry's data, or None if the entry is missing or damaged."""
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
