"""Tensors as text, laid out as PyTorch's are."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from miniflow.base import dtypes
from miniflow.base.errors import ArgumentError, TracingError
from miniflow.core.methods import method
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor
from miniflow.ops.host import read

__all__ = ["set_printoptions"]

_PREFIX = "tensor("


@dataclasses.dataclass
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=math.inf),
}
_options = _Options()


def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """Choose how tensors print. A `profile` ("default", "short" or "full") is applied first.

    A tensor of more than `threshold` elements shows only `edgeitems` at each end of each dim.
    """
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ArgumentError(
            f"set_printoptions: profile must be one of {[*_PROFILES]}, got {profile!r}"
        )
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    start = _options if profile is None else _PROFILES[profile]
    _options = dataclasses.replace(start, sci_mode=sci_mode, **changes)


def _shown(array: Any, is_summary: bool) -> Any:
    """Nested lists of the numbers to print, with `...` in place of those left out."""
    edge = _options.edgeitems
    if not array.ndim:
        return array.item()
    if is_summary and len(array) > 2 * edge:
        head, tail = array[:edge], array[len(array) - edge :]
        return [*_shown(head, True), ..., *_shown(tail, True)]
    return array.tolist() if array.ndim == 1 else [_shown(part, is_summary) for part in array]


def _numbers(shown: Any) -> list[Any]:
    if isinstance(shown, list):
        return [number for part in shown for number in _numbers(part)]
    return [] if shown is ... else [shown]


def _common_style(numbers: list[Any], is_float: bool) -> tuple[Callable[[Any], str], int]:
    """One notation and one width for all numbers. Zeros, infinities and NaNs affect neither."""
    if not is_float:
        return str, max((len(str(number)) for number in numbers), default=1)
    telling = [number for number in numbers if number and math.isfinite(number)]
    least, most = min(map(abs, telling), default=1), max(map(abs, telling), default=1)
    is_scientific = _options.sci_mode
    if is_scientific is None or not telling:
        is_scientific = most / least > 1000 or most > 1e8 or least < 1e-4
    are_whole = all(number.is_integer() for number in telling)
    spec = (
        f".{_options.precision}e"
        if is_scientific
        else "#.0f"
        if are_whole
        else f".{_options.precision}f"
    )
    return f"{{:{spec}}}".format, max((len(format(number, spec)) for number in telling), default=1)


def _complex_style(numbers: list[Any]) -> tuple[Callable[[Any], str], int]:
    real, real_width = _common_style([number.real for number in numbers], True)
    imaginary, imaginary_width = _common_style([number.imag for number in numbers], True)

    def spell(number: complex) -> str:
        second = imaginary(number.imag)
        return f"{real(number.real).rjust(real_width)}{'+' * (second[0] != '-')}{second}j"

    return spell, real_width + 1 + imaginary_width - any(number.imag < 0 for number in numbers)


def _bracketed(shown: Any, ndim: int, indent: int, spell: Callable[[Any], str], width: int) -> str:
    if not ndim:
        return spell(shown).rjust(width)
    if ndim > 1:
        inner = (ndim - 1, indent + 1, spell, width)
        lines = ["..." if part is ... else _bracketed(part, *inner) for part in shown]
    else:
        cells = [" ..." if number is ... else spell(number).rjust(width) for number in shown]
        count = max((_options.linewidth - indent) // (width + 2), 1)
        lines = [", ".join(cells[i : i + count]) for i in range(0, len(cells), count)]
    return "[" + ("," + "\n" * max(ndim - 1, 1) + " " * (indent + 1)).join(lines) + "]"


def _values(x: Tensor) -> str | None:
    """The values as text, or None if there are none: while tracing, and on the meta device."""
    if thread.modes.tracer or x.is_meta:
        return None
    try:
        array: np.ndarray[Any, Any] = read(x, "printing")
    except TracingError:
        return None
    if not x.numel():
        return "[]"
    shown = _shown(array, x.numel() > _options.threshold)
    numbers = _numbers(shown)
    is_complex = x.is_complex()
    style = _complex_style(numbers) if is_complex else _common_style(numbers, x.is_floating_point())
    return _bracketed(shown, x.ndim, len(_PREFIX), *style)


@method
def __repr__(x: Tensor) -> str:
    values = _values(x)
    shows_values = values is not None and x.numel() > 0
    notes = [f"device='{x.device}'"] * (not x.is_cpu)
    if not shows_values and (values is None or x.ndim != 1):
        notes.append(f"size={tuple(x.shape)}")
    kind = x.dtype._kind if shows_values else dtypes.Kind.FLOAT
    if x.dtype is not dtypes.DEFAULT_OF_KIND[kind]:
        notes.append(f"dtype={x.dtype}")
    if x.requires_grad:
        notes.append("requires_grad=True" if x.is_leaf else f"grad_fn={x.grad_fn!r}")

    text = _PREFIX + (values or "...")
    used = len(text) - text.rfind("\n") + 1
    for note in notes:
        if used + len(note) + 2 > _options.linewidth:
            text, used = f"{text},\n{' ' * len(_PREFIX)}{note}", len(_PREFIX) + len(note)
        else:
            text, used = f"{text}, {note}", used + len(note) + 2
    return text + ")"
