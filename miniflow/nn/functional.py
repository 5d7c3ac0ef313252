"""The functions behind the layers, and the fused ops."""

# These two have PyTorch's signatures here, and OneFlow's in `_C`. Python takes the last import of
# a name and mypy the first, so they come both before and after.
from miniflow.nn.composed.norms import layer_norm, rms_norm

# isort: split
from miniflow._C import *  # type: ignore[assignment]
from miniflow.nn.composed.activations import *
from miniflow.nn.composed.attention import *
from miniflow.nn.composed.conv import *
from miniflow.nn.composed.lookup import *
from miniflow.nn.composed.losses import *
from miniflow.nn.composed.norms import *
from miniflow.nn.composed.pooling import *
from miniflow.nn.composed.resampling import *
from miniflow.ops.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    tanh,
    tanhshrink,
    threshold,
)  # fmt: skip
from miniflow.ops.composed.gather import one_hot
from miniflow.ops.composed.padding import pad
from miniflow.ops.grouped_matmul import grouped_mm
from miniflow.ops.matmul import linear
from miniflow.ops.random import dropout
