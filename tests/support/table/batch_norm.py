"""Batch norm with the residual and the ReLU that only a graph's pattern gives it."""

import numpy as np

from miniflow.ops.fused.batch_norm import BatchNorm
from table import case
from table.layers import affine, standardised

# On a GPU: planes in two launches and in one, then columns likewise.
SHAPES = [(3, 2, 75, 76), (3, 5, 7, 7), (2100, 4), (9, 3)]


def inputs(draw):
    shape = SHAPES[draw.number]
    weight, bias = (draw.values(shape[1:2]) for _ in range(2))
    residual = draw.values(shape) if draw.number in (0, 1, 3) else None
    return [draw.values(shape), weight, bias, residual, draw.number != 3]


def reference(x, weight, bias, residual, relu):
    y = affine(standardised(x, (0, *range(2, x.ndim))), weight, bias)
    y = y if residual is None else y + residual
    return np.maximum(y, 0) if relu else y


case(
    "batch_norm_add_relu",
    lambda fw, *operands: BatchNorm(relu=operands[-1])(*operands[:-1], 1e-5)[0],
    reference,
    inputs,
    dtypes=("float64", "float32", "bfloat16"),
    cuda_dtypes=("bfloat16",),  # each takes long to compile, and test_vision_ops.py runs float32
    in_torch=False,
    draws=len(SHAPES),
)
