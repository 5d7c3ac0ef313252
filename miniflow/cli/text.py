"""Finds the training text's files, and reads them in pieces. An encoding is never guessed."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from miniflow.models.files import FileError

BLOCK = 1 << 20  # bytes read at once
PIECE = 1 << 14  # the most characters in a piece
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_LONGEST_LINE = 1 << 26  # characters, in JSON Lines
_ONE_A_LINE = "JSON Lines has one whole object on each line"
# The first bytes of formats that get mistaken for text, and the advice for each.
_NOT_TEXT = {
    rb"\x1f\x8b": "compressed with gzip; unpack it, or give it a name that ends in .gz",
    rb"BZh[1-9]1AY&SY": "compressed with bzip2; unpack it first",
    rb"\xfd7zXZ\x00": "compressed with xz; unpack it first",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    rb"PK\x03\x04": "a zip archive, or an office document; unpack it, or save it as text",
    rb".{257}ustar(  )?\x00": "a tar archive; unpack it first",
    rb"PAR1\x15": "a Parquet table; convert it to JSON Lines first",
    rb"%PDF-\d": "a PDF; extract its text first",
}
# Matches up to the last single space or line end between two words. No token spans that point, so
# a piece that ends there gets the same tokens as it would within the whole text.
_WHOLE_WORDS = re.compile(r".*\w(?=\s\w)|.*\S(?=\s\S)", re.DOTALL)


def find_files(paths: Sequence[str], skip: Path, follows_links: bool = True) -> list[Path]:
    """The files that `paths` name. A folder gives all its files, unless hidden or under `skip`."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(_regular(path))
        elif found := list(_walk(path, skip.resolve(), {path.resolve()}, follows_links)):
            files += found
        else:
            raise FileError(f"{path}: this folder has no text files outside the run's own")
    return files


def _walk(folder: Path, skip: Path, seen: set[Path], follows_links: bool) -> Iterator[Path]:
    """Yield the files under `folder`. Each folder is read once, so a cycle of links ends."""
    for path in sorted(folder.iterdir()):
        real = Path(os.path.realpath(path))
        if path.name.startswith(".") or real.is_relative_to(skip) or real in seen:
            continue
        if not path.is_dir():
            yield from [_regular(path)] if follows_links else filter(Path.is_file, [path])
        elif follows_links or not path.is_symlink():
            seen.add(real)
            yield from _walk(path, skip, seen, follows_links)


def _regular(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise FileError(f"{path}: not a regular file, and the text is read more than once")
    raise FileError(f"{path}: {'a broken link' if path.is_symlink() else 'no such file or folder'}")


def is_json_lines(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson"))


def read_pieces(
    files: Sequence[Path], encoding: str | None, field: str | None = None
) -> Iterator[str]:
    """Yield the files' text in pieces, or the default text if there are no files.

    Where a piece ends depends only on the text, so the same text always gives the same tokens.
    """
    pending = ""
    for text in _joined(files, encoding, field) if files else _default_text():
        pending, start = pending + text, 0
        while len(pending) - start > PIECE:
            words = _WHOLE_WORDS.match(pending, start + PIECE // 2, start + PIECE)
            end = words.end() if words else start + PIECE
            yield pending[start:end]
            start = end
        pending = pending[start:]
    if pending:
        yield pending


def _default_text() -> Iterable[str]:
    from pydoc_data.topics import topics

    return (topics[name] for name in sorted(topics))


def _joined(files: Sequence[Path], encoding: str | None, field: str | None) -> Iterator[str]:
    documents: Iterable[Iterable[str]] = (_decoded(path, encoding) for path in files)
    if field is not None:
        documents = ([text] for path in files for text in _fields(path, encoding, field))
    last = "\n"
    for document in documents:
        if last != "\n":  # a document's last word does not run into the next one's first
            yield (last := "\n")
        for text in filter(None, document):
            yield text
            last = text[-1]


def _fields(path: Path, encoding: str | None, field: str) -> Iterator[str]:
    for place, record in read_records(path, encoding):
        if field not in record:
            raise FileError(f"{place}: has no field {field!r}, only {json.dumps([*record])[:200]}")
        if not isinstance(text := record[field], str):
            raise FileError(f"{place}: {field!r} must be a string, got {json.dumps(text)[:80]}")
        if half := re.search("[\ud800-\udfff]", text):
            raise FileError(f"{place}: {half[0]!a} is half a character, and not valid Unicode")
        yield re.sub("\r\n?", "\n", text)


def read_records(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield ("FILE, line N", object) for each line of a JSON Lines file that is not blank."""
    for number, line in _lines(path, encoding):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            problem = (
                f"{error.msg}, column {error.colno}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            raise FileError(f"{place}: not valid JSON ({problem}); {_ONE_A_LINE}") from None
        if not isinstance(record, dict):
            raise FileError(f"{place}: holds a {type(record).__name__}; {_ONE_A_LINE}")
        yield place, record


def _lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Only a line feed ends a line, since a JSON string may hold Unicode's other line ends."""
    number, pending = 1, ""
    for text in _decoded(path, encoding):
        *lines, rest = text.split("\n")
        for line in lines:
            yield number, pending + line
            number, pending = number + 1, ""
        pending += rest
        if len(pending) > _LONGEST_LINE:
            raise FileError(f"{path}, line {number}: over {_LONGEST_LINE:,} characters long")
    yield number, pending


def _decoded(path: Path, given: str | None) -> Iterator[str]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from _decoded_file(file, path, given)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"{path}: not a whole gzip file ({error})") from None


def _decoded_file(file: io.BufferedIOBase, path: Path, given: str | None) -> Iterator[str]:
    start = file.read(512)
    file.seek(0)
    for pattern, problem in _NOT_TEXT.items():
        if re.match(pattern, start, re.DOTALL):
            raise FileError(f"{path}: {problem}")
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    encoding = marked or given or "utf-8"
    decoder = _decoder(encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    while True:
        block, held = file.read(BLOCK), decoder.getstate()[0]
        offset = file.tell() - len(block)
        # A NUL byte is valid UTF-8, but it is a sure sign of UTF-16 or of a binary file.
        nul = block.find(0) if not given and encoding == "utf-8" else -1
        try:
            text = decoder.decode(block if nul < 0 else block[:nul], final=not block)
        except UnicodeError as error:
            offset += getattr(error, "start", 0) - len(held)
            raise _unreadable(path, offset, f"not valid {encoding}", marked) from None
        if nul >= 0:
            raise _unreadable(path, offset + nul, "a NUL byte", marked)
        # Files that were joined with `cat` have byte order marks inside, too.
        yield newlines.decode(text.replace("\ufeff", ""), final=not block)
        if not block:
            return


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "text".encode(encoding)
    except (LookupError, UnicodeError):
        raise ValueError(f"--encoding {encoding}: Python knows no such text encoding") from None
    return codecs.getincrementaldecoder(encoding)()


def _unreadable(path: Path, offset: int, problem: str, marked: str | None) -> FileError:
    advice = "if this is text, give its --encoding (cp1252, latin-1, utf-16-le, utf-16-be, ...)"
    if marked:
        advice = (
            "its byte order mark overrides --encoding, so the file is damaged or mixes encodings"
        )
    return FileError(f"{path}: {problem} at byte offset {offset}; {advice}")
