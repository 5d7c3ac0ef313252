"""Reads safetensors files, with errors that diagnose a bad file, and writes them atomically."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import stat
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError
from miniflow.core.tensor import Tensor
from miniflow.ops.creation import empty
from miniflow.ops.host import from_numpy, numpy_dtype

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Contents: TypeAlias = mmap.mmap | bytes
Array: TypeAlias = np.ndarray[Any, Any]

# From safetensors' dtype names to NumPy's.
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LARGEST_HEADER = 100_000_000  # bytes; the format's own limit


class SafetensorsFile(Mapping[str, Tensor]):
    """The tensors of a safetensors file, by name. Each is read onto the CPU when it is looked up.

    Opening checks the whole header against the file. With `shared`, tensors are views of a private
    (copy-on-write) memory mapping of the file. A tensor at an unaligned offset is still copied.
    """

    def __init__(self, file: File, shared: bool = False, contents: Contents | None = None) -> None:
        self._shared = shared
        self._path = os.fspath(file) if isinstance(file, str | os.PathLike) else None
        self.name = name_of(file)
        self._bytes = read_contents(file, shared) if contents is None else contents
        self._entries, self._data_start = self._read_header()
        self.metadata: dict[str, str] = self._entries.pop("__metadata__", None) or {}
        self._check_offsets()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Tensor:
        array = self.array(name)
        if self._shared and array.flags.aligned and array.flags.writeable:
            return from_numpy(array)
        copied = empty(array.shape, dtype=self.dtype(name), device="cpu")
        copied.numpy()[...] = array
        return copied

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name]["shape"])

    def dtype(self, name: str) -> dtypes.dtype:
        """The dtype of a stored tensor. Raises if miniflow does not have that dtype."""
        stored = self._entries[name]["dtype"]
        if DTYPES.get(stored) not in dtypes.BY_NAME:
            raise self.error(f"the tensor {name!r} has the unsupported dtype {stored}")
        return dtypes.BY_NAME[DTYPES[stored]]

    def array(self, name: str) -> Array:
        """A NumPy view of a tensor's bytes in the file. It may be unaligned and read-only."""
        entry = self._entries[name]
        unsigned = entry["dtype"] in ("U16", "U32", "U64")
        dtype = np.dtype(DTYPES[entry["dtype"]]) if unsigned else numpy_dtype(self.dtype(name))
        begin, end = (self._data_start + offset for offset in entry["data_offsets"])
        return np.frombuffer(self._bytes, np.uint8)[begin:end].view(dtype).reshape(entry["shape"])

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"cannot load {self.name}: {problem}")

    def _read_header(self) -> tuple[dict[str, Any], int]:
        start, size = bytes(self._bytes[:256]), len(self._bytes)
        length = int.from_bytes(start[:8], "little")
        if start[8:9] != b"{" or length > _LARGEST_HEADER:
            raise self.error(diagnosis(start, "safetensors"))
        if 8 + length > size:
            raise self.error(f"it is cut short: its header needs {8 + length} bytes, it has {size}")
        try:
            return json.loads(bytes(self._bytes[8 : 8 + length]).decode()), 8 + length
        except (ValueError, RecursionError) as error:
            raise self.error(f"its header is damaged ({error})") from None

    def _check_offsets(self) -> None:
        import safetensors  # only loading needs it

        size = len(self._bytes)
        with contextlib.suppress(TypeError, KeyError, IndexError):  # safetensors reports these
            ends = [entry["data_offsets"][1] for entry in self._entries.values()]
            if (needed := self._data_start + max(ends, default=0)) > size:
                raise self.error(f"it is cut short: its tensors need {needed} bytes, it has {size}")
        try:
            if self._path is None or not isinstance(self._bytes, mmap.mmap):
                safetensors.deserialize(self._bytes)
            else:
                safetensors.safe_open(self._path, "numpy")
        except safetensors.SafetensorError as error:
            raise self.error(f"its header is damaged ({error})") from None


def name_of(file: File) -> str:
    is_path = isinstance(file, str | os.PathLike)
    return str(file if is_path else getattr(file, "name", "the stream"))


class _Mapping(mmap.mmap):
    def seekable(self) -> Literal[True]:
        """zipfile calls this method, which `mmap` has only from Python 3.13 on."""
        return True


def read_contents(file: File, writable: bool) -> Contents:
    """A private memory mapping of the file, or all its bytes if the file cannot be mapped."""
    if not isinstance(file, str | os.PathLike):
        if not hasattr(file, "read") or not isinstance(data := file.read(), bytes):
            raise TypeError(f"expected a path or a binary file, got {type(file).__name__}")
        return data
    with open(file, "rb") as opened:
        if not (size := os.fstat(opened.fileno()).st_size):  # empty, or a pipe
            return opened.read()
        if sys.platform == "win32":  # Windows cannot replace a file while it is mapped, so copy it
            copy = _Mapping(-1, size)
            opened.readinto(copy)
            return copy
        return _Mapping(
            opened.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        )


def is_zip_archive(contents: Contents) -> bool:
    """Whether the bytes are a zip archive.

    The zip signature is not enough: the header length that starts a safetensors file could have the
    same four bytes. That header then begins with "{".
    """
    return contents[:4] == b"PK\x03\x04" and contents[8:9] != b"{"


def diagnosis(contents: Contents, expected: str) -> str:
    """What a file that is not in the expected format probably is, going by its first bytes."""
    start = bytes(contents[:256])
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not start:
        return "it is empty"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer and not the data; run `git lfs pull`"
    if start.startswith(b"PK\x03\x04"):
        return f"it is a zip archive, as torch.save writes, and not a {expected} file"
    if start.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "it is a bare pickle, as torch.save wrote before PyTorch 1.6: save it again"
    if text.startswith(b"<") and b"\0" not in start:
        return "it is a web page, probably from a download that failed"
    if len(start) <= 8:
        return f"it is cut short: it has only {len(start)} bytes"
    return f"it is not a {expected} file: it starts with {start[:16]!r}"


def write(file: File, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    """Write contiguous arrays as a safetensors file. A path is replaced atomically."""
    import safetensors.numpy

    if not isinstance(file, str | os.PathLike):
        if not hasattr(file, "write"):
            raise TypeError(f"save: expected a path or a binary file, got {type(file).__name__}")
        file.write(safetensors.numpy.save(arrays, metadata))
        return
    path = Path(os.path.realpath(file))  # write to a symlink's target, and keep the link
    if path.exists() and not path.is_file():  # a rename would replace the device or pipe itself
        path.write_bytes(safetensors.numpy.save(arrays, metadata))
        return
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {path.parent} does not exist")
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        mode = stat.S_IMODE((path if path.exists() else temporary).stat().st_mode)
        safetensors.numpy.save_file(arrays, temporary, metadata)
        _flush(temporary, os.O_RDWR)  # Windows flushes only what is open for writing
        temporary.chmod(mode)
        os.replace(temporary, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from None
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can flush a folder
        _flush(path.parent, os.O_RDONLY)


def _flush(path: Path, access: int) -> None:
    descriptor = os.open(path, access)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
