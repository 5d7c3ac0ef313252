"""Makes `import torch` mean miniflow, so that programs and libraries for PyTorch run unchanged.

`mirrors.py` builds each `torch.*` module from three sources: `additions/`, the miniflow module of
the same name, and the placeholders that `absent.py` lists.
"""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from miniflow.base import dtypes
from miniflow.mock_torch.absent import COMPILED_AGAINST_PYTORCH
from miniflow.mock_torch.mirrors import FINDER, Mirror

__all__ = ["disable", "enable", "is_enabled"]

# This folder goes on `sys.path`. It holds the package metadata from which libraries read torch's
# version, and a `torch.py` that enables the mock in spawned processes.
_PATH = str(Path(__file__).with_name("path"))


def is_enabled() -> bool:
    """Whether `import torch` gives miniflow."""
    return FINDER in sys.meta_path


def enable() -> contextlib.AbstractContextManager[object]:
    """Make `import torch` give miniflow: from now on or, in a `with`, until the block ends.

    Raises if PyTorch has been imported already, since libraries may then hold its classes.
    """
    undo = contextlib.ExitStack()
    if is_enabled():
        return undo
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "mock_torch: PyTorch is already imported. Call enable() before anything imports "
            "torch, or start the program with `miniflow run`."
        )
    sys.modules.pop("torch", None)
    sys.meta_path.insert(0, FINDER)
    if _PATH not in sys.path:
        sys.path.insert(1, _PATH)  # programs take the first entry for the script's folder
    for name in COMPILED_AGAINST_PYTORCH:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    dtypes.dtype._library = "torch"  # libraries parse `str(dtype)`
    undo.callback(disable)
    return undo


def disable() -> None:
    """Undo `enable`. Libraries that have imported `torch` in the meantime keep miniflow."""
    if not is_enabled():
        return
    sys.meta_path.remove(FINDER)
    sys.path[:] = [entry for entry in sys.path if entry != _PATH]
    for name, module in list(sys.modules.items()):
        if isinstance(module, Mirror) or (module is None and name in COMPILED_AGAINST_PYTORCH):
            del sys.modules[name]
    dtypes.dtype._library = "miniflow"
