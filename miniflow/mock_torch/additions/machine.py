"""Answers the queries with which libraries choose a device, or a folder for downloads."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from miniflow import Tensor, cuda, random
from miniflow.mock_torch.additions.top_level import __version__
from miniflow.runtime.cpu import INSTRUCTION_SET


def answer_no(*args: Any) -> bool:
    return False


class _CudaVersion(dict[str, Any]):
    """The names of `torch.version`. `cuda` is found lazily: probing for a GPU starts its driver."""

    def __getitem__(self, name: str) -> Any:
        return "13.0" if name == "cuda" and cuda.is_available() else super().__getitem__(name)


def _home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")))


def _get_rng_state(device: Any = None) -> Tensor:
    """One generator serves every device."""
    return random.get_rng_state()


def _set_rng_state(new_state: Tensor, device: Any = None) -> None:
    random.set_rng_state(new_state)


_RANDOM = {
    "get_rng_state": _get_rng_state,
    "get_rng_state_all": lambda: [_get_rng_state()],
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": lambda new_states: _set_rng_state(new_states[0]),
}


@contextlib.contextmanager
def _on_gpu(device: Any) -> Iterator[None]:
    before = cuda.current_device()
    cuda.set_device(device)
    try:
        yield
    finally:
        cuda.set_device(before)


# transformers creates these tensor placements at import, to describe its tensor-parallel plans.
# Applying a plan raises.
_PLACEMENTS = {
    name: dataclasses.make_dataclass(name, fields, frozen=True)
    for name, fields in {"Partial": [], "Replicate": [], "Shard": ["dim"]}.items()
}

_NOT_THERE = {"is_available": answer_no, "device_count": int}

ADDITIONS: dict[str, dict[str, Any]] = {
    "torch.version": _CudaVersion(__version__=__version__, cuda=None, hip=None, xpu=None),
    "torch.cpu": {"is_available": lambda: True, "device_count": lambda: 1},
    "torch.hub": {"_get_torch_home": _home, "get_dir": lambda: os.path.join(_home(), "hub")},
    "torch.utils.model_zoo": {"tqdm": tqdm},
    "torch.mps": _NOT_THERE,
    "torch.mtia": _NOT_THERE,
    "torch.xpu": _NOT_THERE,
    "torch.accelerator": {
        "current_device_index": cuda.current_device,
        "empty_cache": cuda.empty_cache,
        "get_memory_info": cuda.mem_get_info,
        "memory_allocated": cuda.memory_allocated,
        "set_device_index": cuda.set_device,
    },
    "torch.amp": {"is_autocast_available": ("cpu", "cuda").__contains__},
    "torch.backends.cpu": {"get_cpu_capability": INSTRUCTION_SET.upper},
    "torch.backends.mkl": {"is_available": answer_no},
    "torch.backends.mkldnn": {"is_available": answer_no},
    "torch.backends.mps": {"is_macos_or_newer": answer_no},
    "torch.backends.opt_einsum": {"is_available": answer_no},
    "torch.cuda": _RANDOM | {"device": _on_gpu, "is_current_stream_capturing": answer_no},
    "torch.cuda.random": _RANDOM,
    "torch.distributed.tensor": _PLACEMENTS,
    "torch.distributed.tensor.placement_types": _PLACEMENTS,
    "torch.distributed": {
        "is_gloo_available": answer_no,
        "is_mpi_available": answer_no,
        "is_nccl_available": answer_no,
        "is_torchelastic_launched": answer_no,
    },
}
