"""Names that exist under `torch` but not under `miniflow`, because only libraries need them."""

from __future__ import annotations

import multiprocessing
from types import ModuleType
from typing import Any

from miniflow import nn, profiler
from miniflow.autograd.hooks import RemovableHandle
from miniflow.mock_torch.additions import (
    algebra,
    compilers,
    library,
    machine,
    pytree,
    spectra,
    top_level,
)
from miniflow.nn.modules import state
from miniflow.ops.convert import contiguous_format, parse_to_arguments

# miniflow's own packages. PyTorch either lacks these names or uses them for something else.
NOT_MIRRORED = {
    f"torch.{name}"
    for name in [
        "_C",
        "base",
        "cli",
        "core",
        "extension",
        "lazy",
        "mock_torch",
        "models",
        "ops",
        "primitives",
        "runtime",
    ]
}

# PyTorch modules whose contents miniflow keeps in a module with a different name.
MOVED = {
    "torch.amp.autocast_mode": "miniflow.amp",
    "torch.amp.grad_scaler": "miniflow.amp",
    "torch.autograd.grad_mode": "miniflow.autograd",
    "torch.cuda.amp.autocast_mode": "miniflow.cuda.amp",
    "torch.cuda.amp.grad_scaler": "miniflow.cuda.amp",
    "torch.cuda.memory": "miniflow.cuda",
    "torch.cuda.random": "miniflow.cuda",
    "torch.distributions.distribution": "miniflow.distributions",
    "torch.jit.annotations": "typing",
    "torch.multiprocessing": multiprocessing.__name__,
    "torch.nn.parallel.distributed": "miniflow.nn.parallel",
    "torch.optim.adamw": "miniflow.optim",
    "torch.utils.data._utils": "miniflow.utils.data",
    "torch.utils.data._utils.collate": "miniflow.utils.data",
}


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _parse_to(*args: Any, device: Any = None, dtype: Any = None, **flags: Any) -> tuple[Any, ...]:
    place = parse_to_arguments(args, device, dtype)
    return *place, flags.get("non_blocking", False), flags.get("memory_format")


# For each `torch.*` module, the added names. They take precedence over miniflow's own names.
ADDITIONS: dict[str, dict[str, Any]] = {
    "torch": _public(top_level)
    | _public(spectra)
    | {"legacy_contiguous_format": contiguous_format, "ops": library.OPS},
    "torch._C._nn": {"_parse_to": _parse_to},
    "torch.autograd.profiler": {"record_function": profiler.record_function},
    "torch.library": _public(library),
    "torch.nn.common_types": {
        f"_{kind}_{count}_t": number | tuple[number, ...]  # type: ignore[valid-type]
        for kind, number in (("size", int), ("ratio", float))
        for count in (1, 2, 3, 4, "any")
    },
    "torch.nn.modules.module": {
        "_EXTRA_STATE_KEY_SUFFIX": state._EXTRA_STATE,
        "_IncompatibleKeys": state.IncompatibleKeys,
    },
    "torch.nn.modules.linear": {"NonDynamicallyQuantizableLinear": nn.Linear},
    # `load` never calls anything that a file names, so the list of safe globals is always empty.
    "torch.serialization": {"clear_safe_globals": lambda: None, "get_safe_globals": list},
    "torch.torch_version": {"TorchVersion": top_level.TorchVersion},
    "torch.types": {"Device": Any, "Number": int | float | bool},
    "torch.utils._pytree": _public(pytree),
    "torch.utils.hooks": {"RemovableHandle": RemovableHandle},
    **algebra.ADDITIONS,
    **compilers.ADDITIONS,
    **machine.ADDITIONS,
}
