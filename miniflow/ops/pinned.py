"""Tensors in page-locked host memory, which a GPU reads at the link's full speed."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.base.meta import Meta
from miniflow.core.methods import method
from miniflow.core.modes import thread
from miniflow.core.tensor import Tensor, wrap
from miniflow.runtime.backend import backend_of, resolve
from miniflow.runtime.cuda import transfer
from miniflow.runtime.cuda.loader import probe

__all__: list[str] = []


@method
def pin_memory(self: Tensor) -> Tensor:
    """A copy in page-locked memory, which uploads faster. Without a GPU, the tensor itself."""
    require(self.is_cpu, f"pin_memory: expected a CPU tensor, got one on {self.device}")
    if thread.modes.tracer or is_pinned(self) or not probe()[0]:
        return self
    return pinned_empty(self._meta.dense()).copy_(self)


@method
def is_pinned(self: Tensor) -> bool:
    """Whether the tensor lies in page-locked host memory."""
    return not thread.modes.tracer and transfer.is_pinned(self.data_ptr())


def pinned_empty(meta: Meta) -> Tensor:
    from miniflow.runtime.cuda import pinned

    return wrap(pinned.allocate(backend_of(resolve("cuda")), meta.nbytes), meta)
