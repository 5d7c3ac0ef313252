"""Flags that tune PyTorch's back ends. Scripts may set and read them; only cuDNN's have an effect.

In particular float32 matrix products are always computed in full float32, never in TF32.
"""

from miniflow.backends import cuda, cudnn, mps
from miniflow.base.errors import require

__all__ = ["get_float32_matmul_precision", "set_float32_matmul_precision"]

_precision = "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """Allow less precision than "highest", which miniflow uses all the same."""
    global _precision
    known = ("highest", "high", "medium")
    require(precision in known, f"the matmul precision must be in {known}, got {precision!r}")
    _precision = precision


def get_float32_matmul_precision() -> str:
    """What was last set."""
    return _precision
