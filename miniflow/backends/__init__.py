"""Flags that tune PyTorch's back ends. Scripts may set and read them; only cuDNN's have an effect.

In particular float32 matrix products are always computed in full float32, never in TF32.
"""

from miniflow.backends import cuda, cudnn, mps
from miniflow.base.errors import require

__all__ = ["get_float32_matmul_precision", "set_float32_matmul_precision"]

_precision = "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """Store the setting, for scripts that set it. miniflow always computes at "highest"."""
    global _precision
    known = ("highest", "high", "medium")
    require(precision in known, f"the matmul precision must be in {known}, got {precision!r}")
    _precision = precision


def get_float32_matmul_precision() -> str:
    """The value last given to `set_float32_matmul_precision`, or "highest" by default."""
    return _precision
