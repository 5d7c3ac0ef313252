"""PyTorch's cuBLAS flags. They have no effect."""

from dataclasses import dataclass

__all__ = ["matmul"]


@dataclass(slots=True)
class _MatmulFlags:
    allow_tf32: bool = False
    allow_bf16_reduced_precision_reduction: bool = True
    allow_fp16_reduced_precision_reduction: bool = True
    fp32_precision: str = "none"


matmul = _MatmulFlags()
