"""Reads the zip archives that `torch.save` writes: a pickle, and a member for each storage."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from miniflow.base import devices, dtypes
from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.base.strides import Size
from miniflow.core.tensor import Tensor, wrap
from miniflow.nn.parameter import Parameter
from miniflow.ops.convert import contiguous_format
from miniflow.ops.creation import empty
from miniflow.ops.host import from_numpy
from miniflow.serialization.files import (
    Contents,
    File,
    diagnosis,
    is_zip_archive,
    name_of,
    read_contents,
)
from miniflow.serialization.unpickler import Function, Internal, unpickle

# Limits on decompressed size, as (a multiple of the file's size, a further number of bytes).
STORAGES_LIMIT, PICKLE_LIMIT = (20, 64 << 20), (1, 1 << 20)
_MOST_DIMS, _LARGEST_COUNT = 64, 2**58
_PIECE = 1 << 22  # bytes that are read at once
_STORAGE_DTYPES = {
    "Bool": dtypes.bool_, "Byte": dtypes.uint8, "Char": dtypes.int8, "Short": dtypes.int16,
    "Int": dtypes.int32, "Long": dtypes.int64, "Half": dtypes.float16, "BFloat16": dtypes.bfloat16,
    "Float": dtypes.float32, "Double": dtypes.float64, "ComplexFloat": dtypes.complex64,
    "ComplexDouble": dtypes.complex128,
}  # fmt: skip
# The errors that zipfile, pickletools and our unpickler raise on a damaged file.
_DAMAGE = (
    zipfile.BadZipFile, zlib.error, struct.error, ArithmeticError, AttributeError, EOFError,
    LookupError, NotImplementedError, TypeError, ValueError, Warning,
)  # fmt: skip

# Moves a storage to its device. The arguments are the storage's elements on the CPU, its name, and
# the device that it was saved from.
Place = Callable[[Tensor, str, str], Tensor]


@dataclasses.dataclass(eq=False, repr=False)
class _StorageType(Internal):
    dtype: dtypes.dtype


@dataclasses.dataclass(eq=False, repr=False)
class _Storage(Internal):
    member: zipfile.ZipInfo
    dtype: dtypes.dtype
    saved_on: str


class TorchFile:
    """An archive from `torch.save`.

    Opening checks the whole pickle against the archive, without allocating any tensor.
    """

    def __init__(self, name: str, contents: Contents, shared: bool = False) -> None:
        self.name, self._contents, self._shared = name, contents, shared
        self._storages: dict[str, _Storage] = {}
        with self._reporting():
            stream: Any = io.BytesIO(contents) if isinstance(contents, bytes) else contents
            self._archive = zipfile.ZipFile(stream)
            self._folder = self._archive.namelist()[0].partition("/")[0]
            if f"{self._folder}/byteorder" in self._archive.namelist():
                with self._archive.open(self._member("byteorder")) as order:
                    require(order.read(8) == b"little", "its numbers are not little-endian")
            self._check_size([member := self._member("data.pkl")], *PICKLE_LIMIT)
            with self._archive.open(member) as source:
                self._pickle = source.read(member.file_size)
            # The saved object, with its tensors on the meta device.
            self.outline = self._evaluate(_without_memory)
            self._check_size([x.member for x in self._storages.values()], *STORAGES_LIMIT)

    def load(self, place: Place) -> Any:
        """The object that was saved. Tensors that shared a storage share one again."""
        with self._reporting():
            on_cpu = {key: self._read(storage) for key, storage in self._storages.items()}
        placed = {
            storage: place(on_cpu.pop(key), f"storage {key}", storage.saved_on)
            for key, storage in self._storages.items()
        }
        for storage, x in placed.items():
            is_whole = isinstance(x, Tensor) and x.is_contiguous() and x.dtype is storage.dtype
            fits = is_whole and x.nbytes == storage.member.file_size
            require(
                fits,
                "load: a map_location function must return a contiguous tensor with the same "
                "dtype and size as its argument",
            )
        return self._evaluate(placed.__getitem__)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            raise ArgumentError(f"cannot load {self.name}: {error}") from None
        except _DAMAGE as error:
            problem = f"it is damaged or cut short ({type(error).__name__}: {str(error)[:200]})"
            raise ArgumentError(f"cannot load {self.name}: {problem}") from None

    def _member(self, name: str) -> zipfile.ZipInfo:
        try:
            member = self._archive.getinfo(f"{self._folder}/{name}")
        except KeyError:
            missing = f"it is a zip archive without {name[:200]!r}, which torch.save would write"
            raise ArgumentError(missing) from None
        # With other compression methods, zipfile puts no bound on how much one read expands.
        is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        require(is_plain, f"{name!r} uses a compression method other than deflate")
        require(not member.flag_bits & 1, f"{name!r} is encrypted")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        is_inside = 0 <= member.header_offset <= len(self._contents) - member.compress_size
        fits = is_inside and (member.file_size == member.compress_size or not is_stored)
        require(fits, f"{name!r} claims more bytes than the file has for it")
        return member

    def _check_size(self, members: list[zipfile.ZipInfo], factor: int, spare: int) -> None:
        total, limit = sum(x.file_size for x in members), factor * len(self._contents) + spare
        problem = f"it would expand to {total} bytes, and the limit for this file is {limit}"
        require(total <= limit, problem)

    def _storage(self, identifier: Any) -> _Storage:
        tag, kind, key, saved_on, count = identifier
        is_named = tag == "storage" and type(key) is type(saved_on) is str and len(key) < 256
        require(is_named and isinstance(kind, _StorageType), "it has an invalid storage reference")
        if key not in self._storages:
            self._storages[key] = _Storage(self._member(f"data/{key}"), kind.dtype, saved_on)
        storage, (count,) = self._storages[key], _counts([count])
        size = storage.member.file_size
        fits = storage.dtype is kind.dtype and count * kind.dtype.itemsize == size
        require(fits, f"storage {key} has {size} bytes, and not {count} elements of {kind.dtype}")
        return storage

    def _read(self, storage: _Storage) -> Tensor:
        member, dtype = storage.member, storage.dtype
        with self._archive.open(member) as source:  # opening checks the member's own header
            if self._shared and (mapped := self._mapped(member)) is not None:
                return mapped.view(dtype)
            elements = empty(member.file_size // dtype.itemsize, dtype=dtype, device=devices.CPU)
            target = memoryview(elements.view(dtypes.uint8).numpy().data)
            for start in range(0, len(target), _PIECE):
                piece = target[start : start + _PIECE]
                piece[:] = source.read(len(piece))  # raises if the member is too short
        return elements

    def _mapped(self, member: zipfile.ZipInfo) -> Tensor | None:
        """A view of the member's bytes in the mapped file, or None if they must be copied."""
        # A member's header has 30 bytes. The last four give the lengths of two fields that follow.
        start = member.header_offset + 30
        start += sum(struct.unpack("<HH", self._contents[start - 4 : start]))
        is_stored = member.compress_type == zipfile.ZIP_STORED and member.file_size
        if not is_stored or start % ALIGNMENT or isinstance(self._contents, bytes):
            return None
        return from_numpy(np.frombuffer(self._contents, np.uint8, member.file_size, start))

    def _evaluate(self, elements_of: Callable[[_Storage], Tensor]) -> Any:
        def rebuild(storage: _Storage, *layout: Any) -> Tensor:
            require(isinstance(storage, _Storage), "a tensor must be made of a storage")
            return _tensor(elements_of(storage), *layout)

        rebuilders = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
        allowed = _GLOBALS | dict.fromkeys(rebuilders, Function(rebuild))
        return unpickle(self._pickle, allowed, self._storage)


def _without_memory(storage: _Storage) -> Tensor:
    count = storage.member.file_size // storage.dtype.itemsize
    return empty(count, dtype=storage.dtype, device=devices.META)


def _counts(values: Any) -> Size:
    is_short = isinstance(values, tuple | list) and len(values) <= _MOST_DIMS
    is_valid = is_short and all(type(x) is int and 0 <= x < _LARGEST_COUNT for x in values)
    require(is_valid, f"sizes, strides and offsets must be counts, in at most {_MOST_DIMS} dims")
    return Size(values)


def _tensor(
    elements: Tensor,
    offset: int,
    shape: Any,
    strides: Any,
    requires_grad: bool = False,
    hooks: Any = None,
    flags: Any = None,
) -> Tensor:
    shape, strides, (offset,) = _counts(shape), _counts(strides), _counts([offset])
    require(len(shape) == len(strides), "a tensor must have a stride for each size")
    require(
        not flags,
        "a tensor was saved as a lazy conjugate or negative: in PyTorch, call resolve_conj() "
        "and resolve_neg() before saving",
    )
    meta: Meta = elements._meta.view(shape, strides, offset := offset * all(shape))
    layout = f"shape {tuple(shape)}, strides {tuple(strides)} and offset {offset}"
    fits = offset * elements.itemsize + meta.nbytes <= elements.nbytes
    require(fits, f"a tensor of {layout} does not fit in its {elements.numel()} elements")
    x = wrap(elements._storage, meta, elements._offset + offset * elements.itemsize)
    return x.requires_grad_(requires_grad is True)


def _parameter(data: Tensor, requires_grad: bool, hooks: Any, attributes: Any = None) -> Tensor:
    require(isinstance(data, Tensor), "a parameter must be made of a tensor")
    return _with_attributes(Parameter(data, requires_grad is True), attributes)


def _subclassed(rebuild: Function, kind: Any, arguments: Any, attributes: Any) -> Tensor:
    is_plain = kind is _GLOBALS["torch.Tensor"] and isinstance(arguments[0], _Storage)
    require(is_plain and isinstance(rebuild, Function), "it holds a subclass of Tensor")
    return _with_attributes(rebuild.call(*arguments), attributes)


def _with_attributes(x: Tensor, attributes: Any) -> Tensor:
    """Restore the attributes that libraries put on weights. None may hide a Tensor attribute."""
    for name, value in dict.items({} if attributes is None else attributes):
        is_free = type(name) is str and not hasattr(x, name) and not name.startswith("__")
        require(is_free, "it replaces an attribute of a tensor")
        vars(x)[name] = value
    return x


def _device(name: str, index: int | None = None) -> devices.device:
    require(type(name) is str and type(index) in (int, type(None)), "a device must have a name")
    return devices.device(name, index)


_GLOBALS: dict[str, Any] = {
    **{f"torch.{name}": dtype for name, dtype in dtypes.BY_NAME.items()},
    **{f"torch.{name}Storage": _StorageType(dtype) for name, dtype in _STORAGE_DTYPES.items()},
    "torch.Size": Function(_counts),
    "torch.Tensor": Internal(),
    "torch.device": Function(_device),
    "torch._tensor._rebuild_from_type_v2": Function(_subclassed),
    "torch._utils._rebuild_parameter": Function(_parameter),
    "torch._utils._rebuild_parameter_with_state": Function(_parameter),
}


class TorchWeights(dict[str, Tensor]):
    """A state dict from `torch.save`, memory-mapped, with the methods of `SafetensorsFile`."""

    def __init__(self, file: File) -> None:
        self.name, contents = name_of(file), read_contents(file, writable=True)
        if not is_zip_archive(contents):
            raise ArgumentError(f"cannot load {self.name}: {diagnosis(contents, 'torch.save')}")
        saved = TorchFile(self.name, contents, shared=True).load(lambda x, name, device: x)
        is_flat = isinstance(saved, dict) and all(
            isinstance(key, str) and isinstance(x, Tensor) for key, x in saved.items()
        )
        require(is_flat, f"cannot load {self.name}: it must hold tensors by name, and nothing else")
        is_solid = not any(x.nbytes > x._storage.nbytes for x in saved.values())
        require(is_solid, f"cannot load {self.name}: a weight is larger than its storage")
        super().__init__({key: x.detach() for key, x in saved.items()})

    def __getitem__(self, name: str) -> Tensor:
        return super().__getitem__(name).clone(memory_format=contiguous_format)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(super().__getitem__(name).shape)

    def dtype(self, name: str) -> dtypes.dtype:
        return super().__getitem__(name).dtype
