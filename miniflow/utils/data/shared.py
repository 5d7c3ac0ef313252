"""Carries a batch between processes: its tensors in shared memory, and the rest as a pickle.

The shared memory is an anonymous file, so the system frees it no matter how the processes end. The
file is reused for many batches, which is quicker than allocating fresh pages. The receiver copies
the tensors out, so that it may keep any number of batches.
"""

from __future__ import annotations

import io
import os
import pickle
import sys
import tempfile
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np

from miniflow.base import devices, dtypes
from miniflow.base.meta import Meta
from miniflow.core.tensor import Tensor, own_attributes
from miniflow.ops.concatenation import stack
from miniflow.ops.creation import Empty
from miniflow.ops.host import from_numpy, numpy_dtype
from miniflow.ops.pinned import pinned_empty

if sys.platform == "win32":
    import _winapi
    import msvcrt


class Parcel(NamedTuple):
    """The part of a batch that goes through the pipe: a pickle without the tensors' values."""

    structure: bytes
    sizes: list[int]  # of the arrays, which lie end to end in the shared memory


class Rows:
    """Tensors that the receiver gets as one stacked tensor.

    Writing them end to end into the shared memory stacks them without a further copy.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors


def stack_on_arrival(tensors: list[Tensor]) -> Rows | Tensor:
    is_simple = all(_is_plain(x) and tensors[0]._accepts(x) for x in tensors)
    return Rows(tensors) if is_simple else stack(tensors)


class Memory(int):
    """The file descriptor of a shared memory. Passed to a new process, it opens the same file."""

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            access = _winapi.FILE_GENERIC_READ | _winapi.FILE_GENERIC_WRITE
            return _adopted, (reduction.DupHandle(msvcrt.get_osfhandle(self), access),)
        return _adopted, (reduction.DupFd(int(self)),)


def _adopted(duplicate: Any) -> int:
    if sys.platform == "win32":
        return msvcrt.open_osfhandle(duplicate.detach(), os.O_RDWR)
    return duplicate.detach()


def new_memory() -> Memory:
    """Create an empty anonymous file, which grows as it is written."""
    if hasattr(os, "memfd_create"):
        return Memory(os.memfd_create("miniflow-batch"))
    with tempfile.TemporaryFile() as file:
        return Memory(os.dup(file.fileno()))


def pack(batch: Any, memory: int) -> Parcel:
    """Write the values of the batch's tensors and arrays to `memory`, and pickle the rest."""
    structure = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    pickler = _Pickler(structure, protocol=5, buffer_callback=arrays.append)
    pickler.rows = {}
    pickler.dump(batch)
    with open(memory, "wb", closefd=False) as file:
        file.seek(0)
        sizes = [sum(map(file.write, pickler.rows.get(id(x)) or [x.raw()])) for x in arrays]
    return Parcel(structure.getvalue(), sizes)


def unpack(parcel: Parcel, memory: int, pins: bool) -> Any:
    """Rebuild a batch, copying its values out of `memory`. With `pins`, use pinned memory."""
    metas = [Meta([size], dtypes.uint8, devices.CPU) for size in parcel.sizes]
    arrays = [(pinned_empty(meta) if pins else Empty(meta)()).numpy().data for meta in metas]
    with open(memory, "rb", closefd=False) as file:
        file.seek(0)
        for array in arrays:
            file.readinto(array)
    return pickle.loads(parcel.structure, buffers=arrays)


class _Pickler(pickle.Pickler):
    """Leaves the values of plain tensors out of the pickle, as NumPy does for its arrays."""

    # The bytes of each `Rows`, by the id of the empty buffer that represents it in the pickle.
    rows: dict[int, list[memoryview]]

    def reducer_override(self, x: Any) -> Any:
        if type(x) is Rows:
            values, first = pickle.PickleBuffer(bytearray()), x.tensors[0]
            self.rows[id(values)] = list(map(_bytes, x.tensors))
            return _tensor_over, (values, first.dtype._name, (len(x.tensors), *first.shape))
        if not _is_plain(x):
            return NotImplemented
        values = pickle.PickleBuffer(_bytes(x))
        return _tensor_over, (values, x.dtype._name, tuple(x.shape)), own_attributes(x) or None


def _is_plain(x: Any) -> bool:
    return type(x) is Tensor and not x.is_cuda and not x.requires_grad


def _bytes(x: Tensor) -> memoryview:
    return x.contiguous().numpy().reshape(-1).view(np.uint8).data


def _tensor_over(values: memoryview, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return from_numpy(np.frombuffer(values, numpy_dtype(dtypes.BY_NAME[dtype])).reshape(shape))
