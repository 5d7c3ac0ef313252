"""miniflow: a mini deep-learning framework with fused ops, in eager and lazy modes.

The public API is this namespace and its lower-case companions in PyTorch's spelling (`nn`, `optim`,
`autograd`, `cuda`, ...). The packages base, runtime, core, primitives, ops and lazy are the engine:
there to be read, and free to change.
"""

import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

# First, while the call stack is shallow. From deep inside our own imports NumPy's takes up to 30 ms
# longer, because CPython then maps and unmaps a chunk of its frame stack at each call.
import numpy as _numpy

from miniflow import (
    _C,
    accelerator,
    amp,
    autograd,
    backends,
    compiler,
    cuda,
    distributed,
    extension,
    jit,
    linalg,
    nn,
    optim,
    random,
    serialization,
    special,
    testing,
    utils,
    version,
)
from miniflow.autograd import is_anomaly_enabled
from miniflow.backends import *
from miniflow.base import tracebacks as _tracebacks
from miniflow.base.devices import device
from miniflow.base.dtypes import (
    bfloat16,
    complex64,
    complex128,
    dtype,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
)
from miniflow.base.dtypes import bool_ as bool
from miniflow.base.errors import ArgumentError, OutOfMemoryError, TracingError
from miniflow.base.strides import Size, broadcast_shapes
from miniflow.core.modes import (
    are_deterministic_algorithms_enabled,
    autocast,
    enable_grad,
    get_autocast_dtype,
    inference_mode,
    is_autocast_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
    use_deterministic_algorithms,
)
from miniflow.core.tensor import Tensor, is_tensor
from miniflow.interop import *
from miniflow.nn.compiled import compile
from miniflow.nn.functional import conv1d, conv2d, cosine_similarity, layer_norm, rms_norm
from miniflow.ops.activations import *
from miniflow.ops.arithmetic import *
from miniflow.ops.complex_views import *
from miniflow.ops.composed.complex_numbers import *
from miniflow.ops.composed.complex_rules import *
from miniflow.ops.composed.gather import *
from miniflow.ops.composed.products import *
from miniflow.ops.composed.ranks import *
from miniflow.ops.composed.rearrange import *
from miniflow.ops.composed.sampling import *
from miniflow.ops.composed.searching import *
from miniflow.ops.composed.statistics import *
from miniflow.ops.composed.triangles import *
from miniflow.ops.concatenation import *
from miniflow.ops.convert import *
from miniflow.ops.creation import *
from miniflow.ops.generator import *
from miniflow.ops.host import *
from miniflow.ops.limits import *
from miniflow.ops.logic import *
from miniflow.ops.maths import *
from miniflow.ops.matmul import *
from miniflow.ops.pinned import *
from miniflow.ops.random import *
from miniflow.ops.reductions import *
from miniflow.ops.scans import *
from miniflow.ops.softmax import *
from miniflow.ops.sorting import *
from miniflow.ops.spelling import foreach as _foreach
from miniflow.ops.spelling import out_argument as _out_argument
from miniflow.ops.spelling.aliases import *
from miniflow.ops.spelling.printing import *
from miniflow.ops.spelling.protocols import *
from miniflow.ops.spelling.queries import *
from miniflow.ops.spelling.storages import *
from miniflow.ops.spelling.subscripts import *
from miniflow.ops.spelling.tensor_types import *
from miniflow.ops.views import *
from miniflow.runtime.cpu import get_num_threads, set_num_threads
from miniflow.serialization import *
from miniflow.tools.explain import explain
from miniflow.version import __version__

half, float, double = float16, float32, float64
short, int, long = int16, int32, int64
cfloat, cdouble = complex64, complex128
_out_argument.add_out_arguments(globals())
_tracebacks.install_hooks()


def _assert(condition: object, message: str) -> None:
    """The function that vision models call in place of the statement."""
    if not condition:
        raise AssertionError(message)


_ON_FIRST_USE = ("distributions", "mock_torch", "models", "profiler")  # so the import is quick
_LEFT_OUT = {
    "Fourier transforms": ("fft", "stft", "istft"),
    "sparse tensors": ("sparse", "sparse_coo", "sparse_coo_tensor", "sparse_csr_tensor"),
}

if _typing.TYPE_CHECKING:  # a type checker that saw __getattr__ would accept every name
    from miniflow import distributions, mock_torch, models, profiler
else:

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return [each for each in {*globals(), *_ON_FIRST_USE} if not each.startswith("_")]
        if name in _ON_FIRST_USE:
            return _importlib.import_module(f"miniflow.{name}")
        if name.startswith("_foreach_") and hasattr(Tensor, name.removeprefix("_foreach_")):
            return _foreach.foreach(name.removeprefix("_foreach_"))
        if name.endswith("_") and not name.startswith("_") and hasattr(Tensor, name):
            return getattr(Tensor, name)  # `flow.exp_(x)` is `x.exp_()`
        reasons = [f": it has no {what}" for what, names in _LEFT_OUT.items() if name in names]
        raise AttributeError(f"module 'miniflow' has no attribute {name!r}{''.join(reasons)}")
