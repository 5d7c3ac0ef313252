"""Training text as people save it, read in pieces. An encoding is never guessed."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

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
# Up to the last lone space or line end between two words: no token reaches across that.
_WHOLE_WORDS = re.compile(r".*\w(?=\s\w)|.*\S(?=\s\S)", re.DOTALL)


def find_files(paths: Sequence[str], skip: Path) -> list[Path]:
    """A folder stands for all the files under it, but for hidden ones and those under `skip`."""
    files = []
    for path in map(Path, paths):
        if path.is_dir():
            found = [
                file
                for file in sorted(path.rglob("*"))
                if file.is_file()
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
                and not file.resolve().is_relative_to(skip.resolve())
            ]
            if not found:
                raise FileError(f"{path}: this folder has no text files outside the run's own")
            files += found
        elif path.is_file():
            files.append(path)
        elif path.exists():
            raise FileError(f"{path}: not a regular file, and the text is read more than once")
        else:
            raise FileError(f"{path}: no such file or folder")
    return files


def read_pieces(files: Sequence[Path], encoding: str | None) -> Iterator[str]:
    """The files' text, or the default text for none. The same text is always cut alike."""
    pending = ""
    for text in _joined(files, encoding) if files else _default_text():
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


def _joined(files: Sequence[Path], encoding: str | None) -> Iterator[str]:
    last = "\n"
    for path in files:
        if last != "\n":  # a file's last word does not run into the next one's first
            yield (last := "\n")
        for text in filter(None, _decoded(path, encoding)):
            yield text
            last = text[-1]


def _decoded(path: Path, given: str | None) -> Iterator[str]:
    with path.open("rb") as file:
        start = file.read(4)
        file.seek(0)
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        encoding = marked or given or "utf-8"
        decoder = _decoder(encoding)
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        while True:
            block, held = file.read(BLOCK), decoder.getstate()[0]
            offset = file.tell() - len(block)
            # Valid UTF-8, but a sure sign of UTF-16 or of a binary file.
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
