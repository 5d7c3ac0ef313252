"""PyTorch's flags for cuBLAS and for its attention kernels. They have no effect."""

import contextlib
from dataclasses import dataclass

__all__ = ["matmul", "sdp_kernel"]


@dataclass(slots=True)
class _MatmulFlags:
    allow_tf32: bool = False
    allow_bf16_reduced_precision_reduction: bool = True
    allow_fp16_reduced_precision_reduction: bool = True
    fp32_precision: str = "none"


matmul = _MatmulFlags()


def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> contextlib.AbstractContextManager[None]:
    """A context manager with no effect. It is the older name of `nn.attention.sdpa_kernel`."""
    return contextlib.nullcontext()
