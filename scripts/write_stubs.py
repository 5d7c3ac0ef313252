"""Writes the stubs for the names that are attached at import: Tensor's methods, and `_C`."""

from __future__ import annotations

import inspect
import re
import sys
from pathlib import Path
from typing import Any

import miniflow
from miniflow.core.methods import TensorMethods

PACKAGE = Path(miniflow.__file__).parent
HEADER = "# Written by scripts/write_stubs.py (`make stubs`).\n"
# Methods such as `Tensor.float` hide these names inside the class.
SHADOWED = re.compile(r"(?<![\w.])(bool|int|float|type)\b")


def annotation(text: str, function: Any, imports: set[str]) -> str:
    """Qualify each name in an annotation with the module in which `function` is defined."""

    def qualify(match: re.Match[str]) -> str:
        name = match[0]
        if name in ("Tensor", "Any") or name not in function.__globals__:
            return SHADOWED.sub(r"builtins.\1", name)
        imports.add(module := function.__globals__["__name__"])
        return f"_{module.replace('.', '_')}.{name}"

    return re.sub(r"(?<![\w.\"'])[A-Za-z_]\w*", qualify, text)


def method_stub(name: str, function: Any, imports: set[str]) -> str:
    if isinstance(function, property):
        result = annotation(function.fget.__annotations__["return"], function.fget, imports)
        return f"    @property\n    def {name}(self) -> {result}: ...\n"
    signature, source = inspect.signature(function), inspect.unwrap(function)
    is_named = source.__globals__.get(source.__code__.co_name) is function
    if is_named and not name.startswith("__"):  # then "go to definition" leads on to the functor
        imports.add(module := source.__globals__["__name__"])
        return f"    {name} = _{module.replace('.', '_')}.{source.__code__.co_name}\n"
    parts, star = [], False
    for position, p in enumerate(signature.parameters.values()):
        if p.kind is p.KEYWORD_ONLY and not star:
            parts.append("*")
        star |= p.kind in (p.VAR_POSITIONAL, p.KEYWORD_ONLY)
        prefix = "*" if p.kind is p.VAR_POSITIONAL else "**" if p.kind is p.VAR_KEYWORD else ""
        text = f"{prefix}{p.name}: {annotation(p.annotation, source, imports)}"
        parts.append(text + " = ..." * (p.default is not p.empty) if position else "self")
    result = annotation(signature.return_annotation, source, imports)
    ignore = "  # type: ignore[override]" * (name in ("__eq__", "__ne__"))
    return f"    def {name}({', '.join(parts)}) -> {result}: ...{ignore}\n"


def stubs() -> dict[Path, str]:
    imports: set[str] = set()
    attached = {
        name: value
        for name, value in sorted(vars(TensorMethods).items())
        if isinstance(value, property) or inspect.isfunction(value)
    }
    methods = "".join(method_stub(name, value, imports) for name, value in attached.items())
    modules = "".join(f"import {name} as _{name.replace('.', '_')}\n" for name in sorted(imports))
    fused = [(getattr(miniflow._C, name).__module__, name) for name in sorted(miniflow._C.__all__)]
    return {
        PACKAGE / "core" / "methods.pyi": (
            f"{HEADER}import builtins\nfrom collections.abc import Callable\n"
            f"from typing import Any, TypeVar\n\n{modules}"
            "from miniflow.core.tensor import Tensor\n\n"
            'Functor = TypeVar("Functor", bound=Callable[..., Any])\n\n'
            "def attach(name: str, functor: Any) -> None: ...\n"
            "def method(functor: Functor) -> Functor: ...\n\n"
            f"class TensorMethods:\n{methods}"
        ),
        PACKAGE / "_C.pyi": HEADER + "".join(f"from {m} import {n} as {n}\n" for m, n in fused),
    }


if __name__ == "__main__":
    stale = {p: text for p, text in stubs().items() if not p.exists() or p.read_text() != text}
    if "--check" in sys.argv and stale:
        sys.exit(f"out of date, so run `make stubs`: {[path.name for path in stale]}")
    for path, text in stale.items():
        path.write_text(text)
