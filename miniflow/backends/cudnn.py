"""PyTorch's cuDNN flags, for convolution on a GPU."""

from miniflow.runtime.cuda import cudnn_api as _api

allow_tf32 = True  # float32 operands may be rounded to 10 bits of mantissa, for the tensor cores
deterministic = False  # True acts like `use_deterministic_algorithms(True)`, for convolution only
benchmark = False  # no effect: a graph always times the algorithms, and eager mode never does
enabled = True  # no effect: cuDNN is miniflow's only convolution on a GPU


def is_available() -> bool:
    """Whether the cuDNN library is installed."""
    try:
        _api.library()
    except (ImportError, _api.CudnnError):
        return False
    return True
