"""Data parallelism: each rank has the whole model and a part of the batch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from miniflow.autograd.hooks import set_last_accumulation_hook
from miniflow.autograd.start import until_backward_ends
from miniflow.base import devices
from miniflow.base.errors import require
from miniflow.core.modes import is_grad_enabled, thread
from miniflow.core.pytree import tree_map
from miniflow.core.tensor import Tensor
from miniflow.distributed.buckets import Averaging, hand_out
from miniflow.distributed.group import communicator
from miniflow.distributed.ops import has_peers
from miniflow.nn.modules.module import Module
from miniflow.runtime.backend import resolve

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Wraps a module so that each backward averages its gradients over all ranks.

    All ranks start from rank 0's weights. In eager mode, a rank may leave some parameters unused.
    In a graph, ranks may use different parameters only with `find_unused_parameters`, and a
    parameter that no rank uses then gets a gradient of zero.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[devices.DeviceLike] | None = None,
        *,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = 25,
        find_unused_parameters: bool = False,
    ) -> None:
        super().__init__()
        communicator("DistributedDataParallel")
        require(bucket_cap_mb > 0, f"bucket_cap_mb must be positive, got {bucket_cap_mb}")
        places = {parameter.device for parameter in module.parameters()}
        require(
            not device_ids or [resolve(each) for each in device_ids] == list(places),
            f"DistributedDataParallel: device_ids must name the module's one GPU, got {device_ids} "
            f"for a module on {' and '.join(sorted(map(str, places)))}",
        )
        self.module, self.broadcast_buffers = module, broadcast_buffers
        self.find_unused_parameters = find_unused_parameters
        self.require_backward_grad_sync = self._expects_average = True
        self._device = resolve(device_ids[0]) if device_ids else None
        self._bucket_bytes = bucket_cap_mb * 2**20
        self._averaging: Averaging | None = None  # set only during a backward
        self._is_alone = not any(map(has_peers, places | {devices.CPU}))
        if not self._is_alone:
            hand_out([*module.parameters(), *self._shared_buffers()], self._bucket_bytes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._device:
            args, kwargs = tree_map(self._moved, (args, kwargs))
        if is_grad_enabled() and not self._is_alone:
            self._expects_average = self.require_backward_grad_sync
            self._hook_parameters()
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Skip the averaging for forward passes in this block, to accumulate gradients locally.

        The backward of the next forward pass outside the block averages the accumulated sums.
        """
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _moved(self, x: Any) -> Any:
        return x.to(self._device) if isinstance(x, Tensor) else x

    def _shared_buffers(self) -> list[Tensor]:
        return list(self.module.buffers()) if self.broadcast_buffers else []

    def _hook_parameters(self) -> None:
        """Runs at each forward, since the module's parameters may have changed."""
        wrapper = weakref.ref(self)  # a module that outlives its wrapper trains alone again

        def hook(parameter: Tensor) -> None:
            if (alive := wrapper()) is not None:
                alive._gradient_ready(parameter)

        for parameter in self.module.parameters():
            set_last_accumulation_hook(parameter, DistributedDataParallel, hook)

    def _gradient_ready(self, parameter: Tensor) -> None:
        if tracer := thread.modes.tracer:
            tracer.watch(self)
        if not self._expects_average or (tracer and tracer.accumulates):
            return
        if self._averaging is None:
            trained = [x for x in self.module.parameters() if x.requires_grad]
            if not any(x is parameter for x in trained):  # it was replaced in the module
                return
            self._averaging = Averaging(trained, self._bucket_bytes, self.find_unused_parameters)
            until_backward_ends(self._finishing(self._averaging))
        self._averaging.add(parameter)

    @contextlib.contextmanager
    def _finishing(self, averaging: Averaging) -> Iterator[None]:
        try:
            yield
            averaging.finish()
        finally:
            self._averaging = None
            averaging.abandon()
        # The broadcast counts as a write. A pending backward may have saved a constant buffer,
        # whose values stay the same, so the version counters are put back.
        versions = [(x._storage, x._storage.version) for x in self._shared_buffers()]
        hand_out(self._shared_buffers(), self._bucket_bytes)
        for storage, version in versions:
            storage.version = version
