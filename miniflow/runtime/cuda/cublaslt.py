"""Matrix products through cuBLASLt.

cuBLASLt is column-major, so a row-major matrix looks transposed to it. The product c = a b is
therefore requested as c^T = b^T a^T, with the operands swapped.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda import tuning
from miniflow.runtime.cuda.steps import CudaStep, Enqueue

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext
    from miniflow.runtime.plan import Arguments

WORKSPACE_BYTES = 16 << 20  # the size of each workspace
_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
_CHOICES = 8  # algorithms to try, when a graph is tuned
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_REDUCE_IN_COMPUTE_TYPE = 2  # split sums stay in float32, and use no atomics
_launching = (
    threading.Lock()
)  # threads share the workspace, and a descriptor holds a bias's address


def leading_dimension(stack: Meta) -> tuple[bool, int] | None:
    """Whether the matrices are column-major, and their pitch. None if neither axis is dense."""
    (_, rows, columns), (_, row_step, column_step) = stack.shape, stack.strides
    if (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1):
        return False, max(row_step, columns)
    if (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1):
        return True, max(column_step, rows)
    return None


class GemmStep(CudaStep):
    """c = a b + bias + addend, on stacks of matrices. `addend` is laid out as c."""

    def __init__(
        self, c: Buffer, a: Buffer, b: Buffer, bias: Buffer | None, addend: Buffer | None
    ) -> None:
        self.name = "cublaslt_{}x{}x{}x{}".format(*c.shape, a.shape[2])
        self._buffers = c, a, b, bias, addend
        self._key = c.meta, a.meta, b.meta, bias is not None, addend is not None

    def _enqueuer(self, context: CudaContext, choice: int) -> Enqueue:
        problem, buffers = _problem(context, *self._key), self._buffers

        def enqueue(stream: int, arguments: Arguments) -> None:
            problem.enqueue(stream, choice, *[x and arguments[x.slot] + x.offset for x in buffers])

        return enqueue

    def prepare(self, context: CudaContext) -> Enqueue:
        return self._enqueuer(context, 0)

    def tuned(self, context: CudaContext, arguments: Arguments) -> Enqueue | None:
        problem = _problem(context, *self._key)
        if problem.quickest is None:
            version = _library(context)[0].get_version()
            layouts = [(m.shape, m.strides, m.dtype, m.aligned) for m in self._key[:3]]
            key = version, layouts, self._key[3:], WORKSPACE_BYTES
            ways = [
                functools.partial(self._run, context, choice, arguments)
                for choice in range(problem.choices)
            ]
            c, a = self._key[:2]
            repeats = min(max(1, 10**11 // (c.numel * a.shape[2])), 8)
            problem.quickest = tuning.quickest(context, key, ways, repeats)
        return self._enqueuer(context, problem.quickest)

    def _run(self, context: CudaContext, choice: int, arguments: Arguments, stream: int) -> None:
        self._enqueuer(context, choice)(stream, arguments)


@functools.cache
def _library(context: CudaContext) -> tuple[Any, int]:
    """The bindings, and a handle."""
    from nvmath.bindings import cublasLt

    return cublasLt, cublasLt.create()


@functools.cache
def _workspace(context: CudaContext, is_eager: bool, on_the_side: bool) -> Any:
    """The workspace for one kind of stream, shared by the products that run on it in turn.

    Eager products have their own, because a product may be several launches, and another thread's
    graph may run between them.
    """
    return context.allocate(WORKSPACE_BYTES)


class _Problem:
    """The descriptors and the algorithm for one shape of product."""

    def __init__(
        self, context: CudaContext, c: Meta, a: Meta, b: Meta, has_bias: bool, has_addend: bool
    ) -> None:
        self._cleanup: list[tuple[Any, int]] = []
        self._context = context
        self._lt, self._handle = lt, _ = _library(context)
        exact = c.dtype is dtypes.float64
        self._scales = ((ctypes.c_double if exact else ctypes.c_float) * 2)(1, has_addend)
        self._alpha = ctypes.addressof(self._scales)
        self._beta = self._alpha + ctypes.sizeof(self._scales) // 2
        self._bias = ctypes.c_uint64(256)  # the heuristic looks only at its alignment
        self._operation = lt.matmul_desc_create(_COMPUTE_64F if exact else _COMPUTE_32F, int(exact))
        self._cleanup.append((lt.matmul_desc_destroy, self._operation))
        attribute = lt.MatmulDescAttribute
        describe = functools.partial(_set, lt.matmul_desc_set_attribute, self._operation)
        (self._b, b_flipped), (self._a, a_flipped), (self._c, _) = map(self._layout, (b, a, c))
        describe(attribute.TRANSA, ctypes.c_int32(b_flipped))
        describe(attribute.TRANSB, ctypes.c_int32(a_flipped))
        self._set_bias = functools.partial(describe, attribute.BIAS_POINTER, self._bias)
        if has_bias:
            describe(attribute.EPILOGUE, ctypes.c_uint32(lt.Epilogue.BIAS))
            self._set_bias()
        self._candidates = self._heuristic(c, a, b)
        self._algorithms = [self._candidates[i:].ctypes.data for i in range(len(self._candidates))]
        self.choices = len(self._algorithms)
        self.quickest: int | None = None

    def _layout(self, stack: Meta) -> tuple[int, bool]:
        lt, (count, rows, columns) = self._lt, stack.shape
        flipped, pitch = leading_dimension(stack) or (False, 0)
        extent = (rows, columns) if flipped else (columns, rows)
        layout = lt.matrix_layout_create(_DATA_TYPES[stack.dtype], *extent, pitch)
        self._cleanup.append((lt.matrix_layout_destroy, layout))
        if count > 1:
            describe = functools.partial(_set, lt.matrix_layout_set_attribute, layout)
            describe(lt.MatrixLayoutAttribute.BATCH_COUNT, ctypes.c_int32(count))
            describe(
                lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(stack.strides[0])
            )
        return layout, flipped

    def _heuristic(self, c: Meta, a: Meta, b: Meta) -> Any:
        lt, attribute = self._lt, self._lt.MatmulPreferenceAttribute
        preference = lt.matmul_preference_create()
        self._cleanup.append((lt.matmul_preference_destroy, preference))
        prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
        prefer(attribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_BYTES))
        prefer(attribute.REDUCTION_SCHEME_MASK, ctypes.c_uint32(_REDUCE_IN_COMPUTE_TYPE))
        for letter, stack in zip("ABCD", (b, a, c, c)):
            prefer(attribute[f"MIN_ALIGNMENT_{letter}_BYTES"], ctypes.c_uint32(_alignment(stack)))
        results, found = np.zeros(_CHOICES, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        layouts = (self._b, self._a, self._c, self._c)
        outputs = (results.ctypes.data, ctypes.addressof(found))
        lt.matmul_algo_get_heuristic(
            self._handle, self._operation, *layouts, preference, len(results), *outputs
        )
        if not found.value:
            raise RuntimeError(f"cuBLASLt has no algorithm for {a} times {b} into {c}")
        return results[: found.value]

    def enqueue(self, stream: int, choice: int, *addresses: Any) -> None:
        c, a, b, bias, addend = addresses
        context = self._context
        with _launching:
            workspace = _workspace(
                context, stream == context.stream, stream in context.side_streams
            )
            if bias:
                self._bias.value = bias
                self._set_bias()
            self._lt.matmul(
                *(self._handle, self._operation, self._alpha, b, self._b, a, self._a),
                *(self._beta, addend or c, self._c, c, self._c, self._algorithms[choice]),
                *(workspace.address, WORKSPACE_BYTES, stream),
            )

    def __del__(self) -> None:
        for destroy, descriptor in self._cleanup:
            destroy(descriptor)


_problem = functools.lru_cache(maxsize=1024)(_Problem)


def _set(setter: Any, descriptor: int, attribute: int, value: Any) -> None:
    setter(descriptor, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _alignment(stack: Meta) -> int:
    _, pitch = leading_dimension(stack) or (False, 1)
    steps = (pitch, stack.strides[0] if stack.shape[0] > 1 else 0, 0 if stack.aligned else 1)
    return math.gcd(ALIGNMENT, *(step * stack.dtype.itemsize for step in steps))
