"""cuda-python's driver API returns a status beside each result; this turns it into an exception."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

__all__ = ["check", "cu"]


def check(result: tuple[Any, ...]) -> Any:
    """The result of a driver call."""
    if result[0]:
        description = cu.cuGetErrorString(result[0])[1].decode()
        raise RuntimeError(f"CUDA failed with {result[0].name}: {description}")
    return result[-1]
