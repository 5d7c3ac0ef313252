"""Fills a kernel's parameter struct.

The struct is declared once, in C++, and its layout is read from that declaration, so the two
languages cannot disagree. Every field is made of 8-byte words (see csrc/common/types.h).
"""

from __future__ import annotations

import functools
import re
import struct
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from miniflow.runtime.buffer import Buffer
from miniflow.runtime.faults import ERROR_SLOT

_PACKAGE = Path(__file__).parents[1]
# Inside the package when installed; beside it in a checkout.
SOURCE_ROOT = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
MAX_WORDS = 4096  # kMaxWords in csrc/cpu/module.cpp


class Field(NamedTuple):
    name: str
    type: str  # "pointer", "i64", "double" or a struct's name
    length: int | None  # an array's length, or None
    offset: int  # in words


@functools.cache
def sources() -> dict[str, str]:
    """Every file under csrc/, by its name in an #include."""
    paths = (p for p in SOURCE_ROOT.rglob("*") if p.suffix in (".h", ".cpp", ".cu", ".cuh"))
    return {p.relative_to(SOURCE_ROOT).as_posix(): p.read_text("utf-8") for p in sorted(paths)}


def _declaration(pattern: str) -> str:
    """The one text in csrc/ that `pattern` captures. A CPU and a CUDA file may both contain it."""
    found = {text for source in sources().values() for text in re.findall(pattern, source, re.S)}
    if len(found) != 1:
        raise LookupError(f"csrc must have one text for {pattern!r}, but has {len(found)}")
    return found.pop()


@functools.cache
def constant(name: str) -> int:
    """The value of a top-level `constexpr int` in csrc/."""
    return int(_declaration(rf"\nconstexpr int {name} = (\d+);"))


@functools.cache
def layout(name: str) -> tuple[int, tuple[Field, ...]]:
    """The size in words, and the fields, of a field type."""
    if name in ("pointer", "i64", "double"):
        return 1, ()
    body = re.sub(r"//.*", "", _declaration(rf"\nstruct {name} \{{(.*?)\n\}};"))
    size, fields = 0, []
    for line in body.split(";")[:-1]:
        match = re.fullmatch(r"\s*(?:const )?(\w+)(\*?) (\w+)(?:\[(\w+)\])?", line)
        if not match:
            raise LookupError(f"struct {name}: cannot read the field {line.strip()!r}")
        type, star, field, bound = match.groups()
        length = None if bound is None else int(bound) if bound.isdigit() else constant(bound)
        fields.append(Field(field, "pointer" if star else type, length, size))
        size += layout(fields[-1].type)[0] * (length or 1)
    assert size <= MAX_WORDS, f"struct {name} is too large"
    return size, tuple(fields)


def word_of(number: float | None) -> int:
    """A number's 64 bits."""
    if isinstance(number, float):
        return int.from_bytes(struct.pack("<d", number), "little", signed=True)
    return int(number or 0)


class Params:
    """A kernel's parameter struct, with every field set except the addresses, which a launch adds.

    A pointer takes a Buffer, an array takes a sequence (the rest is zero), and an inner struct
    takes a dict. A `Scalar` takes a number or a number's Buffer, and a `Fault` takes the result of
    `fault()`. None stands for zero.
    """

    def __init__(self, struct_name: str, /, **fields: Any) -> None:
        self.name = struct_name
        self.words = array("q", bytes(8 * layout(struct_name)[0]))
        self.patches: list[tuple[int, int]] = []  # (word, the argument to add to it)
        self._set(0, struct_name, fields)
        self._end = len(self.words)

    def cut_after(self, array_name: str, length: int) -> Params:
        """Copy only the first `length` entries of the last field, an array, at each launch."""
        field = layout(self.name)[1][-1]
        assert field.name == array_name
        self._end = field.offset + length * layout(field.type)[0]
        return self

    def _set(self, at: int, type: str, value: Any) -> None:
        if value is None:
            return
        if type == "Fault":
            self.patches.append((at, ERROR_SLOT))
            (self.words[at + 1],) = value
        elif isinstance(value, Buffer):
            assert type in ("pointer", "Scalar"), f"{self.name}: a Buffer cannot fill {type}"
            self.words[at] = value.offset
            self.patches.append((at, value.slot))
            if type == "Scalar":
                self.words[at + 1] = not value.by_value
        elif type in ("double", "Scalar"):
            self.words[at] = word_of(float(value) if type == "double" else value)
        elif type in ("pointer", "i64"):
            self.words[at] = value
        else:
            self._set_struct(at, type, value)

    def _set_struct(self, at: int, type: str, values: Mapping[str, Any]) -> None:
        fields = layout(type)[1]
        unmatched = values.keys() ^ {field.name for field in fields}
        assert not unmatched, f"struct {type}: missing or unknown fields {sorted(unmatched)}"
        for field in fields:
            value = values[field.name]
            items = [value] if field.length is None or value is None else value
            assert len(items) <= (field.length or 1), f"{type}.{field.name} is too short"
            step = layout(field.type)[0]
            for i, item in enumerate(items):
                self._set(at + field.offset + i * step, field.type, item)

    def encode(self, kernel: int, known: Mapping[int, float | None]) -> bytes:
        """Encode one step for `_native.run` or `_native.pack`, filling in the `known` arguments."""
        words, waiting = self.words[: self._end], array("q")
        for at, slot in self.patches:
            if slot in known:
                words[at] += word_of(known[slot])
            else:
                waiting.extend((at, slot))
        return (array("q", [kernel, len(words), len(waiting) // 2]) + words + waiting).tobytes()
