"""Mirrors, which are the modules that `import torch.*` gives, and the import hook for them."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from miniflow.mock_torch import absent
from miniflow.mock_torch.additions import ADDITIONS, MOVED, NOT_MIRRORED
from miniflow.mock_torch.placeholders import placeholder

_MISSING: Any = object()
# By (module, name), the value that the last assignment replaced. `del` restores that value.
_replaced: dict[tuple[str, str], Any] = {}


@functools.cache
def _original(path: str) -> ModuleType | None:
    """The miniflow module whose names the `torch.*` module at `path` exposes, if there is one."""
    if any(f"{path}.".startswith(f"{hidden}.") for hidden in NOT_MIRRORED):
        return None
    name = MOVED.get(path, "miniflow" + path.removeprefix("torch"))
    try:
        is_there = importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # its parent is missing, or is not a package
        return None
    return importlib.import_module(name) if is_there else None


def _is_module(path: str) -> bool:
    return path in ADDITIONS or path in absent.NAMES or _original(path) is not None


class Mirror(ModuleType):
    """A `torch.*` module that forwards to a miniflow module. Lookups never modify that module."""

    def __getattr__(self, name: str) -> Any:
        value = self._find(name)
        if value is _MISSING and absent.is_mentioned_at_import(sys._getframe(1)):
            return placeholder(f"{self.__name__}.{name}")
        if value is _MISSING:
            raise AttributeError(f"module {self.__name__!r} (miniflow) has no attribute {name!r}")
        self._keep(name, value)
        return value

    def _find(self, name: str) -> Any:
        path, original = f"{self.__name__}.{name}", _original(self.__name__)
        if name in (added := ADDITIONS.get(self.__name__, {})):
            return added[name]
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if name.startswith("__"):
            return _MISSING
        value = getattr(original, name, _MISSING)
        if value is not _MISSING and not isinstance(value, ModuleType):
            return value
        if _is_module(path) or path in absent.PACKAGES:
            return importlib.import_module(path) if FINDER.is_active() else _mirror(path)
        if name in absent.NAMES.get(self.__name__, ()) or absent.is_in_package(path):
            return placeholder(path)
        return value if isinstance(value, ModuleType) and path not in NOT_MIRRORED else _MISSING

    def __setattr__(self, name: str, value: Any) -> None:
        """Forward a new flag or a patch to the miniflow module, where miniflow's code reads it."""
        original = _original(self.__name__)
        old = _MISSING if name.startswith("__") else getattr(original, name, _MISSING)
        if old is _MISSING or isinstance(old, ModuleType):
            vars(self)[name] = value
        elif not isinstance(value, Mirror):  # a submodule never hides a function of its name
            _replaced[self.__name__, name] = old
            setattr(original, name, value)
            vars(self).pop(name, None)
            self._keep(name, value)

    def __delattr__(self, name: str) -> None:
        """Restore a patched flag.

        A flag is not in the mirror's `vars`, so patching tools assume that the flag is inherited,
        and undo their patch by deleting the attribute.
        """
        if name not in vars(self) and (self.__name__, name) in _replaced:
            setattr(_original(self.__name__), name, _replaced.pop((self.__name__, name)))
        else:
            super().__delattr__(name)

    def _keep(self, name: str, value: Any) -> None:
        # Flags are not cached, because they can also be set through the miniflow module.
        if not isinstance(value, bool | int | str):
            vars(self)[name] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)

    def __dir__(self) -> list[str]:
        original = _original(self.__name__)
        shown = {
            name
            for name, value in (vars(original) if original else {}).items()
            if not isinstance(value, ModuleType) or _is_module(f"{self.__name__}.{name}")
        }
        return sorted(shown | set(ADDITIONS.get(self.__name__, ())))


@functools.cache
def _mirror(path: str) -> Mirror:
    """Create a mirror. Classes and functions are copied in at once, for code that reads `vars`."""
    mirror, original = Mirror(path), _original(path)
    names = (vars(original) if original else {}) | ADDITIONS.get(path, {})
    vars(mirror).update({k: x for k, x in names.items() if callable(x) and not k.startswith("__")})
    return mirror


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def is_active(self) -> bool:
        return self in sys.meta_path

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        is_torch = fullname.partition(".")[0] == "torch"
        is_known = is_torch and (_is_module(fullname) or absent.is_in_package(fullname))
        if not (is_known or fullname in absent.REGISTRATIONS):
            return None
        spec = importlib.machinery.ModuleSpec(fullname, self, origin=__file__, is_package=True)
        spec.has_location = True
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return ModuleType(spec.name) if spec.name in absent.REGISTRATIONS else _mirror(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A mirror has no code to run."""


FINDER = _Finder()
