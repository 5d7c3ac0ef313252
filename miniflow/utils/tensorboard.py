"""Writes logs for TensorBoard through tensorboardX, which the `tensorboard` extra installs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from miniflow.core.pytree import tree_map
from miniflow.core.tensor import Tensor

try:
    import tensorboardX
except ImportError:
    install = 'pip install ".[tensorboard]" in a checkout of miniflow'
    raise ImportError(f"utils.tensorboard needs tensorboardX: {install}") from None

__all__ = ["SummaryWriter"]


class SummaryWriter(tensorboardX.SummaryWriter):
    """Writes TensorBoard logs. It has PyTorch's arguments, and takes tensors on any device."""

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        folder = None if log_dir is None else str(log_dir)
        super().__init__(folder, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self.log_dir = self.logdir

    def get_logdir(self) -> str:
        """The folder that the event files are written to."""
        return self.logdir

    def add_graph(self, *args: Any, **kwargs: Any) -> None:
        """Raise NotImplementedError, because logging a graph needs TorchScript."""
        raise NotImplementedError("add_graph needs TorchScript; nn.Graph.report draws a graph")


def _as_array(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy(force=True)


def _taking_tensors(add: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(add)
    def method(self: SummaryWriter, *args: Any, **kwargs: Any) -> Any:
        return add(self, *tree_map(_as_array, args), **tree_map(_as_array, kwargs))

    return method


for _name in dir(SummaryWriter):
    if _name.startswith("add_"):
        setattr(SummaryWriter, _name, _taking_tensors(getattr(SummaryWriter, _name)))
