"""The fused ops, under OneFlow's names. Exports the `__all__` of every file in ops/fused."""

import importlib
import pkgutil

from miniflow.ops import fused

__all__: list[str] = []

for _found in pkgutil.iter_modules(fused.__path__):
    _module = importlib.import_module(f"{fused.__name__}.{_found.name}")
    for _name in getattr(_module, "__all__", ()):
        globals()[_name] = getattr(_module, _name)
        __all__ += [_name]
