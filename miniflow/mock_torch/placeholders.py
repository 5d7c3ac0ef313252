"""Stand-ins for what PyTorch has and miniflow lacks. Naming one works, and using it raises."""

from __future__ import annotations

import abc
import functools
from typing import Any, NoReturn


class Placeholder(abc.ABCMeta):
    """The metaclass of placeholders.

    A placeholder is a class that cannot be instantiated. Being a class, it works in `isinstance`,
    in annotations and as a base class.
    """

    _path: str

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        derived = "" if "_path" in vars(cls) else f", on which {cls.__name__} is built,"
        raise NotImplementedError(f"{cls._path}{derived} is not in miniflow")

    __call__ = __enter__ = __exit__ = __iter__ = __contains__ = _refuse
    __int__ = __float__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = _refuse

    def __bool__(cls) -> bool:
        """True if the name looks like a class, since `typing` and others test classes for truth.

        Any other name may stand for a flag whose value is unknown, so testing it raises.
        """
        name = cls.__name__.lstrip("_")
        return (name[:1].isupper() and "_" not in name) or cls._refuse()

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_") or "_path" not in vars(cls):
            raise AttributeError(f"{cls._path} is not in miniflow, and so has no {name!r}")
        return placeholder(f"{cls._path}.{name}")

    def __setattr__(cls, name: str, value: Any) -> None:
        if "_path" in vars(cls) and not name.startswith(("__", "_abc")):
            cls._refuse()
        super().__setattr__(name, value)

    def __getitem__(cls, parameters: Any) -> Placeholder:
        return cls

    def __repr__(cls) -> str:
        return f"<{cls._path}, which is not in miniflow>"


@functools.cache
def placeholder(path: str) -> Placeholder:
    """The placeholder for a dotted name such as "torch.nn.LSTM". Each name has one."""
    module, _, name = path.rpartition(".")
    return Placeholder(name, (), {"_path": path, "__module__": module})
