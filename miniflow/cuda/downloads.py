"""Reads a result from a GPU without leaving that GPU idle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from miniflow.base import devices
from miniflow.base.errors import TracingError
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor
from miniflow.cuda.events import Event
from miniflow.ops.arguments import require_tensor
from miniflow.ops.creation import empty
from miniflow.runtime.backend import backend_of


def download_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Return a function that gives the tensor's present values on the CPU, without a gradient.

    `tensor.cpu()` waits for all the work that has been launched, so the GPU is idle when it
    returns. The function waits only for the work that was launched before `download_later`, and the
    GPU goes on with the rest. The tensor must not be changed in place meanwhile.

    >>> loss = flow.cuda.download_later(flow.tensor(2.5))
    >>> loss().item()  # in a training loop, after the next step has been launched
    2.5
    """
    require_tensor("download_later", tensor)
    if thread.modes.tracer:
        raise TracingError("a graph cannot call download_later: call it on the graph's result")
    source, version = tensor.detach().contiguous(), tensor._storage.version
    backend: Any = backend_of(source.device)
    is_ready = Event()
    if source.is_cuda:
        is_ready._record_on(backend)

    def download() -> Tensor:
        if tensor._storage.version != version:
            raise RuntimeError("download_later: the tensor was changed in place; pass a clone")
        if not source.is_cuda:
            return source.cpu()
        result = empty(source.shape, dtype=source.dtype, device=devices.CPU)
        is_ready.synchronize()
        backend.download_now(result.data_ptr(), source.data_ptr(), result._meta.nbytes)
        return result

    return download
