"""Writes the API reference with pdoc: `python scripts/write_reference.py FOLDER`.

A namespace is public if a public package imports it by name. Many public functions and classes are
defined in the engine's packages, and the reference shows them under their public names only.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import miniflow
from miniflow.core.op import Properties

if TYPE_CHECKING:
    import pdoc.doc

TELLING_DECORATORS = ("@staticmethod", "@classmethod", "@contextlib.contextmanager")


class AsWritten:
    """An annotation as it is spelled in the source. Evaluating it would expose engine modules."""

    def __init__(self, text: str) -> None:
        self.text = re.sub(r"\b(devices|dtypes|builtins)\.", "", text)

    def __repr__(self) -> str:
        return self.text


def unevaluated(annotation: object, *context: object) -> object:
    return AsWritten(annotation) if isinstance(annotation, str) else annotation


def namespaces(module: ModuleType) -> Iterator[ModuleType]:
    """The module and all the public namespaces below it."""
    yield module
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.ImportFrom) and node.module == module.__name__:
            for alias in node.names:
                yield from namespaces(importlib.import_module(f"{node.module}.{alias.name}"))


def public_names(module: ModuleType) -> list[str]:
    """The module's `__all__`, or else the names that it defines, or else those that it imports."""
    members = {name: x for name, x in vars(module).items() if not name.startswith("_")}
    homes = {name: getattr(x, "__module__", None) or "" for name, x in members.items()}
    own = [name for name, home in homes.items() if home == module.__name__]
    gathered = [name for name, home in homes.items() if home.startswith("miniflow")]
    names = vars(module).get("__all__", gathered if module is miniflow else own or gathered)
    return sorted((name for name in names if not inspect.ismodule(members[name])), key=str.lower)


def tidy_class(kind: pdoc.doc.Class, public: set[int]) -> None:
    """Hide private base classes, and list their members (such as Tensor's ops) on the class."""
    ours = [base for base in kind.obj.__mro__[1:] if base.__module__.startswith("miniflow")]
    hidden = list(itertools.takewhile(lambda base: id(base) not in public, ours))
    names = {member.name for member in kind.own_members}.union(*map(vars, hidden))
    if Properties in hidden:  # only the engine's own ops declare these
        names -= {*vars(Properties), *Properties.__annotations__} - {"name"}
    if shown := ours[len(hidden) :][:1]:
        names.discard("extra_repr")
    if hidden:
        kind.bases = [(base.__module__, base.__name__, base.__name__) for base in shown]
    kind.docstring = inspect.cleandoc(kind.obj.__doc__ or "")  # never that of a base class
    kind.own_members = [kind.members[n] for n in sorted(names & kind.members.keys(), key=str.lower)]


def tidy(page: pdoc.doc.Module, public: set[int]) -> None:
    for kind in page.classes:
        tidy_class(kind, public)
    for member in [*page.functions, *(m for kind in page.classes for m in kind.own_members)]:
        if member.kind == "function":
            member.decorators = [x for x in member.decorators if x in TELLING_DECORATORS]


def write(folder: Path) -> None:
    # Imported here, so that tests/test_docstrings.py can list the public names without pdoc.
    import pdoc.doc
    import pdoc.doc_types
    import pdoc.render

    pdoc.doc.safe_eval_type = pdoc.doc_types.safe_eval_type = unevaluated
    modules = list(namespaces(miniflow))
    for module in modules:
        module.__all__ = public_names(module)
    public = {id(getattr(module, name)) for module in modules for name in module.__all__}
    pages = {module.__name__: pdoc.doc.Module(module) for module in modules}
    pdoc.render.configure(footer_text=f"miniflow {miniflow.__version__}", show_source=False)
    folder.mkdir(parents=True, exist_ok=True)
    for name, page in pages.items():
        page.submodules = [pages[other] for other in pages if other.rpartition(".")[0] == name]
        tidy(page, public)
    miniflow.__all__.append("_C")  # pdoc leaves names with an underscore out of its menu
    for name, page in pages.items():
        path = folder / f"{name.replace('.', '/')}.html"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(pdoc.render.html_module(page, pages), "utf-8")
    (folder / "index.html").write_text(pdoc.render.html_index(pages), "utf-8")
    (folder / "search.js").write_text(pdoc.render.search_index(pages), "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
