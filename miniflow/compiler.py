"""Whether code is being traced, under PyTorch's name."""

from miniflow.core.modes import thread

__all__ = ["is_compiling"]


def is_compiling() -> bool:
    """Whether this thread is tracing an `nn.Graph` or a `compile`d call."""
    return thread.modes.tracer is not None
