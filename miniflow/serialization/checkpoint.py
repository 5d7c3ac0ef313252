"""`save` and `load` for nested containers of tensors and plain values.

The tensors go into a safetensors file. A JSON tree in the file's metadata describes the containers
and the plain values, and says where each tensor belongs.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from miniflow import nn
from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError
from miniflow.base.strides import Size
from miniflow.core.tensor import Tensor
from miniflow.ops.host import read
from miniflow.runtime.backend import resolve
from miniflow.serialization.files import (
    DTYPES,
    Array,
    File,
    SafetensorsFile,
    is_zip_archive,
    name_of,
    read_contents,
    write,
)

FORMAT_VERSION = 1
_VERSION_KEY, _TREE_KEY = "miniflow.version", "miniflow.tree"
# A subclass comes before its base, because the encoder takes the first `isinstance` match.
_SEQUENCES: dict[str, Any] = {"size": Size, "tuple": tuple, "set": set, "frozenset": frozenset}

MapLocation: TypeAlias = (
    "devices.DeviceLike | Mapping[str, str] | Callable[[Tensor, str], Tensor | None] | None"
)


def save(obj: Any, f: File) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, to one safetensors file.

    `f` is a path or a binary file. An existing file at the path is replaced atomically. Tied
    tensors are stored once, and are tied again when loaded.

    >>> model = nn.Linear(3, 2)
    >>> flow.save(model.state_dict(), "model.safetensors")
    >>> list(flow.load("model.safetensors"))
    ['weight', 'bias']
    """
    encoder = _Encoder()
    try:
        tree = json.dumps(encoder.encode(obj, ()), separators=(",", ":"), allow_nan=False)
    except RecursionError:
        raise ArgumentError("save: the object contains itself, or is nested too deeply") from None
    write(f, encoder.arrays, {_VERSION_KEY: str(FORMAT_VERSION), _TREE_KEY: tree})


def load(
    f: File,
    map_location: MapLocation = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
) -> Any:
    """Read the object that `save` or `torch.save` wrote, or the tensors of any safetensors file.

    Each tensor returns to the device that it was saved from, unless `map_location` is given: a
    device, a dict from saved device names to new names, or a function of (CPU tensor, saved device
    name). With `mmap`, CPU tensors are read from the file as they are used, and writing to them
    never changes the file. Nothing in a file is ever executed, so `weights_only` has no effect.

    >>> flow.save({"step": 7, "counts": flow.arange(3)}, "state.safetensors")
    >>> flow.load("state.safetensors", map_location="cpu")
    {'step': 7, 'counts': tensor([0, 1, 2])}
    """
    if isinstance(map_location, str | int | devices.device):
        map_location = resolve(map_location)
    elif not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        raise TypeError(
            f"load: map_location must be a device, dict or function, got {map_location}"
        )
    contents, place = (
        read_contents(f, bool(mmap)),
        functools.partial(_placed, map_location, name_of(f)),
    )
    if is_zip_archive(contents):
        from miniflow.serialization.torch_files import TorchFile  # zipfile is slow to import

        archive = TorchFile(name_of(f), contents, shared=bool(mmap))
        return archive.outline if map_location is devices.META else archive.load(place)
    file = SafetensorsFile(f, bool(mmap), contents)
    decoder = _Decoder(file, place)
    version = file.metadata.get(_VERSION_KEY)
    if version is None:
        return {name: place(file[name], name, "cpu") for name in file}
    if version != str(FORMAT_VERSION):
        raise file.error(f"it has format version {version}; this miniflow reads {FORMAT_VERSION}")
    try:
        return decoder.decode(json.loads(file.metadata[_TREE_KEY]))
    except ArgumentError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise file.error(f"the tree in its metadata is damaged ({error!r})") from error


def safe_globals(safe_globals: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """A context manager with no effect, because `load` never calls anything that a file names."""
    return contextlib.nullcontext()


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Do nothing, because `load` never calls anything that a file names."""


class _Encoder:
    """Builds the JSON tree. A value that JSON cannot represent becomes {kind: contents}."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[object, str] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value, path)}
        if isinstance(value, np.ndarray) and value.dtype.name in DTYPES.values():
            return {"array": self._store(value, path)}
        if isinstance(value, Mapping):
            pairs = [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in value.items()]
            return {"ordered_dict" if isinstance(value, OrderedDict) else "dict": pairs}
        if isinstance(value, list):
            return [self.encode(item, (*path, i)) for i, item in enumerate(value)]
        for kind, sequence in _SEQUENCES.items():
            if isinstance(value, sequence):
                return {kind: self.encode(list(value), path)}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, dtypes.dtype):
            return {"dtype": value._name}
        if isinstance(value, devices.device):
            return {"device": str(value)}
        place = "obj" + "".join(f"[{key!r}]" for key in path)
        way_out = "its state_dict()" if hasattr(value, "state_dict") else "a dict of its fields"
        raise TypeError(
            f"save: expected tensors and plain values, but {place} is a {type(value).__name__}; "
            f"nothing is pickled, so save {way_out}"
        )

    def _tensor(self, x: Tensor, path: tuple[Any, ...]) -> dict[str, Any]:
        if x.dtype is dtypes.complex128:
            raise TypeError(f"save: safetensors has no complex128; save view_as_real() of {path}")
        same_view = (x._storage, x._offset, x._meta)
        if same_view not in self._names:
            self._names[same_view] = self._store(read(x, "save"), path)
        return {
            "name": self._names[same_view],
            "device": str(x.device),
            "requires_grad": x.requires_grad,
            "parameter": isinstance(x, nn.Parameter),
        }

    def _store(self, array: Array, path: tuple[Any, ...]) -> str:
        """Name the array by its path, so a saved state_dict is an ordinary safetensors file."""
        name = ".".join(map(str, path)).encode(errors="replace").decode() or "tensor"
        while name in self.arrays or name == "__metadata__":
            name += "_"
        self.arrays[name] = np.asarray(array, order="C")
        return name


class _Decoder:
    def __init__(self, file: SafetensorsFile, place: Callable[[Tensor, str, str], Tensor]) -> None:
        self._file, self._place = file, place
        self._data: dict[str, Tensor] = {}
        self._tensors: dict[tuple[str, bool, bool], Tensor] = {}

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, contents),) = node.items()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](self.decode(contents))
        if kind in ("dict", "ordered_dict"):
            return (dict if kind == "dict" else OrderedDict)(self.decode(contents))
        if kind == "tensor":
            return self._tensor(**contents)
        readers: dict[str, Callable[[Any], Any]] = {
            "array": lambda name: self._file.array(name).copy(),
            "bytes": bytes.fromhex,
            "device": devices.device,
            "dtype": dtypes.BY_NAME.__getitem__,
            "float": float,
        }
        return readers[kind](contents)

    def _tensor(self, name: str, device: str, requires_grad: bool, parameter: bool) -> Tensor:
        if name not in self._data:
            self._data[name] = self._place(self._file[name], name, device)
        key = (name, requires_grad, parameter)
        if key not in self._tensors:
            x = self._data[name].detach()
            x = nn.Parameter(x, requires_grad) if parameter else x.requires_grad_(requires_grad)
            self._tensors[key] = x
        return self._tensors[key]


def _placed(choice: Any, file_name: str, x: Tensor, name: str, saved_on: str) -> Tensor:
    """A stored tensor, on the device that `map_location` chooses for it."""
    if callable(choice):
        if (moved := choice(x, saved_on)) is not None:
            return moved
        choice = None
    if isinstance(choice, Mapping):
        choice = choice.get(saved_on)
    try:
        device = resolve(saved_on if choice is None else choice)
    except RuntimeError as error:
        problem = f"{name!r} needs device {choice or saved_on} ({error}); pass map_location='cpu'"
        raise ArgumentError(f"cannot load {file_name}: {problem}") from None
    return x.to(device)
