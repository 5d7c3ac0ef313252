"""What code may ask of the tracer, under PyTorch's names."""

from miniflow.core.modes import thread
from miniflow.jit import Marked

__all__ = ["allow_in_graph", "is_compiling"]


def allow_in_graph(fn: Marked) -> Marked:
    """The function itself: the tracer runs any Python, and records the ops that it calls."""
    return fn


def is_compiling() -> bool:
    """Whether this thread is tracing an `nn.Graph` or a `compile`d call."""
    return thread.modes.tracer is not None
