"""The part of cuDNN 9's backend API that convolution needs, through ctypes.

Everything there is a descriptor with numbered attributes. The numbers are those of cudnn_graph.h.
"""

from __future__ import annotations

import ctypes
import enum
import functools
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_SIGNATURES: dict[str, list[Any]] = {
    "cudnnCreate": [c_void_p],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnGetLastErrorString": [c_void_p, c_size_t],
    "cudnnBackendCreateDescriptor": [c_int, c_void_p],
    "cudnnBackendDestroyDescriptor": [c_void_p],
    "cudnnBackendSetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p],
    "cudnnBackendGetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p],
    "cudnnBackendFinalize": [c_void_p],
    "cudnnBackendExecute": [c_void_p, c_void_p, c_void_p],
}
_MOST_NOTES = 10


class Kind(enum.IntEnum):
    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17


# An attribute's type: cuDNN's number for it, and its C type.
HANDLE, DATA_TYPE, INT64, FLOAT = (0, c_void_p), (1, c_int), (3, c_int64), (4, c_float)
DOUBLE, POINTER, CONVOLUTION_MODE = (5, c_double), (6, c_void_p), (7, c_int)
HEUR_MODE, NUMERICAL_NOTE, DESCRIPTOR = (8, c_int), (11, c_int), (15, c_void_p)


class Attribute(enum.IntEnum):
    CONVOLUTION_COMP_TYPE = 100
    CONVOLUTION_CONV_MODE = 101
    CONVOLUTION_DILATIONS = 102
    CONVOLUTION_FILTER_STRIDES = 103
    CONVOLUTION_POST_PADDINGS = 104
    CONVOLUTION_PRE_PADDINGS = 105
    CONVOLUTION_SPATIAL_DIMS = 106
    ENGINEHEUR_MODE = 200
    ENGINEHEUR_OPERATION_GRAPH = 201
    ENGINEHEUR_RESULTS = 202
    ENGINECFG_ENGINE = 300
    EXECUTION_PLAN_ENGINE_CONFIG = 401
    EXECUTION_PLAN_WORKSPACE_SIZE = 402
    # Each of these is followed by beta, the convolution, w, x and y, or their gradients.
    OPERATION_CONVOLUTION_FORWARD_ALPHA = 700
    OPERATION_CONVOLUTION_BWD_DATA_ALPHA = 706
    OPERATION_CONVOLUTION_BWD_FILTER_ALPHA = 712
    OPERATIONGRAPH_HANDLE = 800
    OPERATIONGRAPH_OPS = 801
    TENSOR_BYTE_ALIGNMENT = 900
    TENSOR_DATA_TYPE = 901
    TENSOR_DIMENSIONS = 902
    TENSOR_STRIDES = 903
    TENSOR_UNIQUE_ID = 906
    VARIANT_PACK_UNIQUE_IDS = 1000
    VARIANT_PACK_DATA_POINTERS = 1001
    VARIANT_PACK_WORKSPACE = 1003
    ENGINE_NUMERICAL_NOTE = 1303


class Note(enum.IntEnum):
    """cuDNN's numerical notes, which describe an engine's arithmetic."""

    TENSOR_CORE = 0
    DOWN_CONVERT_INPUTS = 1
    REDUCED_PRECISION_REDUCTION = 2
    FFT = 3
    NONDETERMINISTIC = 4
    WINOGRAD = 5


class CudnnError(RuntimeError):
    pass


@functools.cache
def library() -> Any:
    from cuda import pathfinder

    try:
        path = pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path
    except pathfinder.DynamicLibNotFoundError:
        raise CudnnError(
            "convolution on a GPU needs cuDNN: install the cudnn extra, with "
            'pip install ".[cuda,cudnn]" in a checkout of miniflow'
        ) from None
    cudnn = ctypes.CDLL(path)
    for name, argument_types in _SIGNATURES.items():
        getattr(cudnn, name).argtypes = argument_types
    cudnn.cudnnGetErrorString.restype, cudnn.cudnnGetVersion.restype = c_char_p, c_size_t
    return cudnn


def check(status: int) -> None:
    if status:
        library().cudnnGetLastErrorString(detail := ctypes.create_string_buffer(1024), len(detail))
        words = library().cudnnGetErrorString(status) + b" " + detail.value
        raise CudnnError(f"cuDNN failed with {words.decode(errors='replace').strip()}")


class Descriptor:
    """A cuDNN descriptor, made from settings of the form (attribute, type, *values).

    Without settings it is left empty, for cuDNN to fill.
    """

    def __init__(self, kind: Kind, *settings: tuple[Any, ...]) -> None:
        self._cudnn, self._as_parameter_ = library(), c_void_p()
        self._referents: list[Any] = [settings]  # cuDNN may point into other descriptors
        check(self._cudnn.cudnnBackendCreateDescriptor(kind, byref(self._as_parameter_)))
        for attribute, (code, c_type), *values in settings:
            array = (c_type * len(values))(*[getattr(x, "_as_parameter_", x) for x in values])
            check(self._cudnn.cudnnBackendSetAttribute(self, attribute, code, len(array), array))
        if settings:
            check(self._cudnn.cudnnBackendFinalize(self))

    def _read(self, attribute: Attribute, code: int, array: Any) -> int:
        room, count = len(array or ()), c_int64()
        check(
            self._cudnn.cudnnBackendGetAttribute(self, attribute, code, room, byref(count), array)
        )
        return count.value

    def number(self, attribute: Attribute) -> int:
        self._read(attribute, INT64[0], array := (c_int64 * 1)())
        return array[0]

    def notes(self) -> list[int]:
        """The numerical notes of an engine's descriptor."""
        array = (c_int * _MOST_NOTES)()
        return array[: self._read(Attribute.ENGINE_NUMERICAL_NOTE, NUMERICAL_NOTE[0], array)]

    def descriptors(self, attribute: Attribute, kind: Kind, most: int = 0) -> list[Descriptor]:
        most = most or self._read(attribute, DESCRIPTOR[0], None)
        found = [Descriptor(kind) for _ in range(most)]
        for each in found:
            each._referents.append(self)
        array = (c_void_p * most)(*[each._as_parameter_ for each in found])
        return found and found[: self._read(attribute, DESCRIPTOR[0], array)]

    def __del__(self) -> None:
        if getattr(self, "_as_parameter_", None):
            self._cudnn.cudnnBackendDestroyDescriptor(self)
