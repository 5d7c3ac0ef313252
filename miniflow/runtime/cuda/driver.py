"""cuda-python's driver API returns a status beside each result; this turns it into an exception."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

__all__ = ["check", "cu"]


def check(result: tuple[Any, ...]) -> Any:
    """Return the result of a driver call, or raise if its status is an error."""
    if result[0]:
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise RuntimeError(
                "CUDA does not work in a process that was forked after its parent had started it, "
                "which even cuda.is_available() does. Start the process with "
                'multiprocessing.get_context("spawn"), or fork before that call.'
            )
        description = cu.cuGetErrorString(result[0])[1].decode()
        raise RuntimeError(f"CUDA failed with {result[0].name}: {description}")
    return result[-1]
