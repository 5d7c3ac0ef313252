"""Convolution and its two gradients through cuDNN.

cuDNN offers several engines (algorithms) for a problem. A step uses the first engine that cuDNN
suggests and that meets the limits on precision, determinism and workspace. Tuning times several.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from miniflow.base import dtypes
from miniflow.base.meta import ALIGNMENT, Meta
from miniflow.base.strides import Shape
from miniflow.runtime.buffer import Buffer
from miniflow.runtime.cuda import cudnn_api as api
from miniflow.runtime.cuda import disk_cache
from miniflow.runtime.cuda.cudnn_api import Attribute, CudnnError, Descriptor, Kind, Note, check
from miniflow.runtime.cuda.steps import CudaStep, Enqueue

if TYPE_CHECKING:
    from miniflow.runtime.cuda.context import CudaContext
    from miniflow.runtime.plan import Arguments

_DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 9}
_OPERATIONS = {  # by the tensor that they write
    "y": (Kind.OPERATION_CONVOLUTION_FORWARD, Attribute.OPERATION_CONVOLUTION_FORWARD_ALPHA),
    "x": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, Attribute.OPERATION_CONVOLUTION_BWD_DATA_ALPHA),
    "w": (
        Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER,
        Attribute.OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
    ),
}
_TENSOR_IDS = (1, 2, 3)  # of w, x and y
_CROSS_CORRELATION = 1
_HEURISTICS = (0, 2)  # cuDNN's instant heuristic, then its list of fallback engines
_LESS_EXACT = {Note.REDUCED_PRECISION_REDUCTION, Note.FFT, Note.WINOGRAD}
_CHOICES = 10  # engines to try, when a graph is tuned


class Problem(NamedTuple):
    """One convolution. Its tensors are aligned and dense, and all channels-first or all -last."""

    result: str  # "y", or "x" or "w" for that tensor's gradient
    w: Meta
    x: Meta
    y: Meta
    stride: Shape
    padding: Shape
    dilation: Shape
    tf32: bool
    deterministic: bool
    workspace_bytes: int


class ConvolutionStep(CudaStep):
    def __init__(
        self, problem: Problem, w: Buffer, x: Buffer, y: Buffer, workspace: Buffer
    ) -> None:
        self.name = f"cudnn_{_OPERATIONS[problem.result][0].name.lower()}".replace("operation_", "")
        self.problem = problem
        self._places = [(buffer.slot, buffer.offset) for buffer in (w, x, y, workspace)]

    def _enqueuer(self, context: CudaContext, plan: Descriptor) -> Enqueue:
        execute, places = _handle(context).execute, self._places

        def enqueue(stream: int, arguments: Arguments) -> None:
            execute(plan, stream, [arguments[slot] + offset for slot, offset in places])

        return enqueue

    def prepare(self, context: CudaContext) -> Enqueue:
        return self._enqueuer(context, _engines(context, self.problem).suggested)

    def tuned(self, context: CudaContext, arguments: Arguments) -> Enqueue | None:
        if self.problem.deterministic:
            return None
        engines = _engines(context, self.problem)
        if engines.quickest is None:
            path = disk_cache.cached_path(
                context.name, api.library().cudnnGetVersion(), self.problem
            )
            if (known := disk_cache.read_cached(path)) is None:
                known = str(self._race(context, arguments, engines)).encode()
                disk_cache.write_cached(path, known)
            engines.quickest = next(engines.plans(int(known)), (0, engines.suggested))[1]
        return self._enqueuer(context, engines.quickest)

    def _race(self, context: CudaContext, arguments: Arguments, engines: _Engines) -> int:
        from miniflow.runtime.cuda.capture import time_each

        runners = {}
        for position, plan in itertools.islice(engines.plans(), _CHOICES):
            run = functools.partial(_repeat, self._enqueuer(context, plan), arguments)
            with contextlib.suppress(CudnnError):  # some engines refuse only when they are launched
                run(context.stream)  # this run also loads the kernels
                runners[position] = run
        if not runners:
            raise CudnnError(f"cuDNN could not launch any engine for {self.problem}")
        count, times = len(runners), time_each(context, list(runners.values()) * 3)
        best = [min(times[i::count]) for i in range(count)]
        best[0] *= 0.97  # noise in the timing must not displace cuDNN's own choice
        return list(runners)[best.index(min(best))]


def _repeat(enqueue: Enqueue, arguments: Arguments, stream: int) -> None:
    for _ in range(3):  # a single launch may take no longer than the events that time it
        enqueue(stream, arguments)


class _Handle:
    """cuDNN's state for one GPU. Between calls it points at that GPU's own stream."""

    def __init__(self, context: CudaContext) -> None:
        self._cudnn, self._stream = api.library(), context.stream
        self.address, self.lock = c_void_p(), threading.RLock()
        self._captured: set[Descriptor] = set()  # graphs may run kernels that these plans own
        check(self._cudnn.cudnnCreate(byref(self.address)))
        check(self._cudnn.cudnnSetStream(self.address, self._stream))

    def execute(self, plan: Descriptor, stream: int, addresses: list[Any]) -> None:
        """The addresses are those of w, x, y and the workspace."""
        cudnn = self._cudnn
        with self.lock:
            if stream == self._stream:
                return check(cudnn.cudnnBackendExecute(self.address, plan, _pack(*addresses)))
            self._captured.add(plan)
            check(cudnn.cudnnSetStream(self.address, stream))
            try:
                check(cudnn.cudnnBackendExecute(self.address, plan, _pack(*addresses)))
            finally:
                check(cudnn.cudnnSetStream(self.address, self._stream))


@functools.lru_cache(8192)  # the allocator hands out the same addresses step after step
def _pack(w: int, x: int, y: int, workspace: int) -> Descriptor:
    return Descriptor(
        Kind.VARIANT_PACK,
        (Attribute.VARIANT_PACK_UNIQUE_IDS, api.INT64, *_TENSOR_IDS),
        (Attribute.VARIANT_PACK_DATA_POINTERS, api.POINTER, w, x, y),
        (Attribute.VARIANT_PACK_WORKSPACE, api.POINTER, workspace),
    )


_handle = functools.cache(_Handle)


class _Engines:
    """The ways in which cuDNN can solve one problem."""

    def __init__(self, context: CudaContext, problem: Problem) -> None:
        self._handle, self._problem = _handle(context), problem
        self._refusal = "none has the precision and the determinism that are asked for"
        with self._handle.lock:
            self._graph = Descriptor(
                Kind.OPERATIONGRAPH,
                (Attribute.OPERATIONGRAPH_OPS, api.DESCRIPTOR, describe(problem)),
                (Attribute.OPERATIONGRAPH_HANDLE, api.HANDLE, self._handle.address),
            )
        forbidden = {Note.DOWN_CONVERT_INPUTS}
        if problem.deterministic:
            forbidden.add(Note.NONDETERMINISTIC)
        if problem.x.dtype is dtypes.float32 and not problem.tf32:
            forbidden.add(Note.TENSOR_CORE)
        for avoided in (forbidden | _LESS_EXACT, forbidden):
            self._avoided = avoided
            if first := next(self.plans(), None):
                break
        else:
            raise CudnnError(f"cuDNN has no engine for {problem}: {self._refusal}")
        self.suggested = first[1]
        self.quickest: Descriptor | None = None

    def _configurations(self) -> Iterator[Descriptor]:
        for mode in _HEURISTICS:
            try:
                with self._handle.lock:
                    heuristic = Descriptor(
                        Kind.ENGINEHEUR,
                        (Attribute.ENGINEHEUR_OPERATION_GRAPH, api.DESCRIPTOR, self._graph),
                        (Attribute.ENGINEHEUR_MODE, api.HEUR_MODE, mode),
                    )
                    found = heuristic.descriptors(Attribute.ENGINEHEUR_RESULTS, Kind.ENGINECFG)
                yield from found
            except CudnnError as error:
                self._refusal = str(error)

    def plans(self, start: int = 0) -> Iterator[tuple[int, Descriptor]]:
        """Yield the usable execution plans, best guess first, each with its position among all."""
        for position, each in itertools.islice(enumerate(self._configurations()), start, None):
            try:
                with self._handle.lock:
                    plan = self._plan(each)
            except CudnnError as error:  # the heuristics also suggest engines that then refuse
                self._refusal, plan = str(error), None
            if plan:
                yield position, plan

    def _plan(self, configuration: Descriptor) -> Descriptor | None:
        (engine,) = configuration.descriptors(Attribute.ENGINECFG_ENGINE, Kind.ENGINE, 1)
        if self._avoided.intersection(engine.notes()):
            return None
        setting = (Attribute.EXECUTION_PLAN_ENGINE_CONFIG, api.DESCRIPTOR, configuration)
        plan = Descriptor(Kind.EXECUTION_PLAN, setting)
        needed = plan.number(Attribute.EXECUTION_PLAN_WORKSPACE_SIZE)
        return plan if needed <= self._problem.workspace_bytes else None


_engines = functools.lru_cache(maxsize=1024)(_Engines)


def describe(problem: Problem) -> Descriptor:
    """The operation's descriptor. cuDNN infers the groups from the channels of w and x."""
    exact = problem.x.dtype is dtypes.float64
    compute_type = _DATA_TYPES[dtypes.compute_type(problem.x.dtype)]
    convolution = Descriptor(
        Kind.CONVOLUTION,
        (Attribute.CONVOLUTION_COMP_TYPE, api.DATA_TYPE, compute_type),
        (Attribute.CONVOLUTION_CONV_MODE, api.CONVOLUTION_MODE, _CROSS_CORRELATION),
        (Attribute.CONVOLUTION_SPATIAL_DIMS, api.INT64, 2),
        (Attribute.CONVOLUTION_PRE_PADDINGS, api.INT64, *problem.padding),
        (Attribute.CONVOLUTION_POST_PADDINGS, api.INT64, *problem.padding),
        (Attribute.CONVOLUTION_DILATIONS, api.INT64, *problem.dilation),
        (Attribute.CONVOLUTION_FILTER_STRIDES, api.INT64, *problem.stride),
    )
    tensors = map(_describe_tensor, (problem.w, problem.x, problem.y), _TENSOR_IDS)
    scales = [(api.DOUBLE if exact else api.FLOAT, scale) for scale in (1, 0)]
    values = [*scales, *((api.DESCRIPTOR, each) for each in (convolution, *tensors))]
    kind, first = _OPERATIONS[problem.result]
    return Descriptor(kind, *((number, *value) for number, value in enumerate(values, first)))


def _describe_tensor(meta: Meta, identity: int) -> Descriptor:
    return Descriptor(
        Kind.TENSOR,
        (Attribute.TENSOR_DATA_TYPE, api.DATA_TYPE, _DATA_TYPES[meta.dtype]),
        (Attribute.TENSOR_DIMENSIONS, api.INT64, *meta.shape),
        (Attribute.TENSOR_STRIDES, api.INT64, *meta.strides),
        (Attribute.TENSOR_UNIQUE_ID, api.INT64, identity),
        (Attribute.TENSOR_BYTE_ALIGNMENT, api.INT64, ALIGNMENT),
    )
