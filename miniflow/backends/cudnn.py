"""PyTorch's cuDNN flags, for convolution on a GPU."""

from miniflow.runtime.cuda import cudnn_api as _api

allow_tf32 = True  # float32 operands may be rounded to 10 bits of mantissa, for the tensor cores
deterministic = False  # for convolution alone, what `use_deterministic_algorithms(True)` does
benchmark = False  # no effect: a graph times the algorithms, and eager mode does not
enabled = True  # no effect: there is no other convolution for a GPU


def is_available() -> bool:
    """Whether the library is installed."""
    try:
        _api.library()
    except (ImportError, _api.CudnnError):
        return False
    return True
