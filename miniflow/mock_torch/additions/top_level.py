"""Top-level names of `torch` that libraries use, and that miniflow itself does not need."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import importlib
import operator
import re
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import miniflow as flow
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.core.op import OpExpr
from miniflow.core.pytree import is_record
from miniflow.mock_torch.additions.pytree import tree_map
from miniflow.mock_torch.placeholders import placeholder
from miniflow.primitives.elementwise import elementwise
from miniflow.primitives.formula.expr import load, required
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.plan import Plan

__all__ = [
    "__version__", "_assert_async", "_check", "_check_tensor_all", "_check_tensor_all_with",
    "_check_with", "_grouped_mm", "_softmax_backward_data", "finfo", "get_autocast_cpu_dtype",
    "get_autocast_gpu_dtype", "get_device_module", "is_autocast_cpu_enabled",
    "is_inference_mode_enabled", "save", "scalar_tensor", "sym_float", "sym_int", "sym_max",
    "sym_min", "typename", "vmap",
]  # fmt: skip


def _release(version: Any) -> tuple[int, ...]:
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    numbers = re.match(r"[\d.]*", text)[0].split(".")  # type: ignore[index]
    return (*map(int, filter(None, numbers)), 0, 0, 0)[:3]


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    return lambda self, other: compare(_release(self), _release(other))


class TorchVersion(str):
    """A version string that compares by release number: 2.13 is after "2.6" and after (2, 6)."""

    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


# The release of PyTorch whose behaviour miniflow follows. The metadata in path/ repeats it.
__version__ = TorchVersion("2.13.0+miniflow")

sym_float, sym_int, sym_max, sym_min = float, int, max, min
_grouped_mm = flow.nn.functional.grouped_mm

_FLOAT8_RANGES = {
    "float8_e4m3fn": 448.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2": 57344.0,
    "float8_e5m2fnuz": 57344.0,
}
_FAILED = "a checked condition is false"


class _Require(OpExpr):
    """Raises unless every element is true."""

    is_collective = True  # this flag makes a graph keep the op, although nothing reads its result

    def infer(self, x: Meta) -> Meta:
        return x.new()

    def plan(self, plan: Plan, x: Buffer, y: Buffer) -> None:
        value = load(0, x.dtype).cast(flow.int64)
        elementwise(plan, [required(value, value, _FAILED, ArgumentError)], [x], [y])


def _check_with(error: type[Exception], condition: object, message: Any = None) -> None:
    if not condition:
        raise error(message() if callable(message) else message or _FAILED)


def _check(condition: object, message: Any = None) -> None:
    _check_with(RuntimeError, condition, message)


def _check_tensor_all_with(error: type[Exception], values: Any, message: Any = None) -> None:
    """Raise unless all values are true. In a graph, a kernel checks them at each replay."""
    if flow.compiler.is_compiling():
        _Require()(values.bool())
    else:
        _check_with(error, values.all(), message)


def _check_tensor_all(values: flow.Tensor, message: Any = None) -> None:
    _check_tensor_all_with(RuntimeError, values, message)


_assert_async = _check_tensor_all


def _softmax_backward_data(dy: flow.Tensor, y: flow.Tensor, dim: int, dtype: Any) -> flow.Tensor:
    return (y * (dy - (dy * y).sum(dim, keepdim=True))).to(dtype)


def finfo(type: Any = None) -> Any:
    """`miniflow.finfo`, plus the ranges of the 8-bit floats, which libraries read at import.

    miniflow cannot create tensors of those dtypes.
    """
    for name, largest in _FLOAT8_RANGES.items():
        if type is placeholder(f"torch.{name}"):
            return SimpleNamespace(bits=8, max=largest, min=-largest, dtype=name)
    return flow.finfo(type)


def scalar_tensor(value: float, *, dtype: Any = None, device: Any = None) -> flow.Tensor:
    """A 0-d tensor that holds `value`, by default in the default floating dtype."""
    return flow.full((), value, dtype=dtype or flow.get_default_dtype(), device=device)


def get_device_module(device: Any = None) -> ModuleType:
    """The module `torch.cuda` or `torch.cpu` for a device, by default the GPU if there is one."""
    chosen = device or flow.accelerator.current_accelerator() or "cpu"
    return importlib.import_module(f"torch.{flow.device(chosen).type}")


def get_autocast_cpu_dtype() -> flow.dtype:
    """The older name of `get_autocast_dtype("cpu")`."""
    return flow.get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> flow.dtype:
    """The older name of `get_autocast_dtype("cuda")`."""
    return flow.get_autocast_dtype("cuda")


def is_autocast_cpu_enabled() -> bool:
    """The older name of `is_autocast_enabled("cpu")`."""
    return flow.is_autocast_enabled("cpu")


def is_inference_mode_enabled() -> bool:
    """Always False: miniflow's `inference_mode` is `no_grad`, and gives ordinary tensors."""
    return False


def typename(value: object) -> str:
    """`value.type()` for a tensor, and the qualified name of the class for any other value."""
    kind = type(value)
    return value.type() if isinstance(value, flow.Tensor) else f"{kind.__module__}.{kind.__name__}"


def vmap(func: Callable[..., Any], in_dims: Any = 0, out_dims: int = 0) -> Callable[..., Any]:
    """Map `func` over a dim with a plain loop. transformers builds some unusual masks this way."""

    def mapped(*args: Any, **kwargs: Any) -> Any:
        dims = in_dims if isinstance(in_dims, tuple) else [in_dims] * len(args)
        pairs = list(zip(args, dims, strict=True))
        sizes = {x.shape[dim] for x, dim in pairs if dim is not None}
        require(len(sizes) == 1, f"vmap: expected mapped dims of one size, got {sorted(sizes)}")
        results = [
            func(*(x if dim is None else x.select(dim, i) for x, dim in pairs), **kwargs)
            for i in range(sizes.pop())
        ]
        return tree_map(lambda *parts: flow.stack(parts, out_dims), *results)

    return mapped


def save(obj: Any, f: Any, *, _use_new_zipfile_serialization: bool = True) -> None:
    """`miniflow.save`, except that dataclasses and argparse namespaces are saved as dicts.

    Trainers pickle their settings beside their weights, and miniflow pickles nothing.
    """
    flow.save(_settings_as_dicts(obj, is_setting=False), f)


def _settings_as_dicts(value: Any, is_setting: bool) -> Any:
    if isinstance(value, argparse.Namespace) or is_record(value):
        if not is_setting:
            kind = type(value).__name__
            warnings.warn(f"save: nothing is pickled, so a {kind} is saved as a dict", stacklevel=3)
        names = [f.name for f in dataclasses.fields(value)] if is_record(value) else vars(value)
        return {name: _settings_as_dicts(getattr(value, name, None), True) for name in names}
    if type(value) is dict:
        return {key: _settings_as_dicts(item, is_setting) for key, item in value.items()}
    if not is_setting:
        return value
    if type(value) in (list, tuple):
        return type(value)(_settings_as_dicts(item, True) for item in value)
    if isinstance(value, enum.Enum):
        return _settings_as_dicts(value.value, True)
    is_plain = isinstance(value, int | float | str | flow.Tensor | flow.dtype | flow.device | None)
    return value if is_plain else str(value)
