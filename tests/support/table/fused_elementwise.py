"""Bias add, the gates, and the siblings that are compositions."""

import numpy as np
import references

from table import FLOATS, case


def fused(name, inputs, reference=None, **settings):
    def call(fw, *operands, **options):
        return getattr(fw._C, name)(*operands, **options)

    case(name, call, reference or getattr(references, name), inputs, in_torch=False, **settings)


def alike(count):
    def inputs(draw):
        shape = draw.shape()
        return [draw.values(shape, -4, 4) for _ in range(count)]

    return inputs


def biased(draw):
    shape = draw.shape(draw.integer(1, 4))
    axis = draw.axis(len(shape))
    return [draw.values(shape), draw.values((shape[axis],)), {"axis": axis}]


def biased_and_dropped(draw):
    *operands, options = biased(draw)
    return [*operands, options | {"p": draw.choice(0, 0, 1)}]  # test_fused_ops.py has the others


def glu(draw):
    *rows, inputs, outputs = (max(size, 1) for size in draw.shape(draw.integer(3, 4)))
    if draw.number % 5 == 4:  # large enough for the gate to run inside the product
        rows, inputs, outputs = (3, 23), 40, 144
    separate, with_bias = draw.flag(), draw.flag()
    outputs *= 1 if separate else 2
    w, v = (draw.values((outputs, inputs)) / np.sqrt(inputs) for _ in range(2))
    b, c = (draw.values((outputs,)) if with_bias else None for _ in range(2))
    activation = ["none", "sigmoid", "relu", "gelu", "fast_gelu", "silu"][draw.number % 6]
    gate = [v, c] if separate else [None, None]
    return [draw.values((*rows, inputs)), w, b, *gate, {"activation": activation}]


def matmul_bias(draw):
    *rows, inputs, outputs = draw.shape(draw.integer(2, 4))
    if draw.number % 4 == 3:
        rows, inputs, outputs = (3, 23), 8, 144
    operands = [draw.values(shape) for shape in ((*rows, inputs), (outputs, inputs), (outputs,))]
    addend = draw.choice(None, *[draw.values((*rows, outputs))] * 2)
    return [*operands, addend, {"alpha": draw.choice(1.0, 0.7), "beta": draw.choice(1.0, -1.5)}]


def int8_linear(draw):
    *rows, inputs, outputs = draw.shape(draw.integer(2, 4))
    if draw.number % 2:  # the kernels for a few rows read 16 weights at once
        rows, inputs = (draw.integer(1, 10),), 16 * draw.integer(1, 9)
    weight = (draw.indices((outputs, inputs), 256) - 128).astype(np.int8)
    scale = draw.values((outputs,), 0.5, 2) / (128 * np.sqrt(max(inputs, 1)))
    return [draw.values((*rows, inputs)), weight, scale, draw.choice(None, draw.values((outputs,)))]


def masked(draw):
    shape = draw.shape(draw.integer(1, 4))
    mask = draw.mask((*draw.broadcastable_to(shape[:-1]), shape[-1]))
    options = {"fill_value": draw.choice(0.0, -1e9, -np.inf), "scale": draw.choice(1.0, 0.3)}
    return [draw.values(shape), mask, options]


def triangular(draw):
    options = {
        "p": draw.choice(0, 0, 1),
        "diagonal": draw.integer(-2, 2),
        "tril_scale_value": draw.choice(1.0, 0.3),
        "tril_fill_value": draw.choice(0.0, -1e9, -np.inf),
    }
    return [draw.values(draw.shape(draw.integer(2, 4))), options]


fused("fused_fast_gelu_mul_grad", alike(3))
fused("fused_silu_mul", alike(2), lambda x, multiplier: x / (1 + np.exp(-x)) * multiplier)
fused("bias_add", biased, dtypes=(*FLOATS, "int32"), draws=8)
fused("fused_bias_add_gelu", biased, draws=6, roundings=2)
fused("fused_bias_add_dropout", biased_and_dropped)
fused("fused_glu", glu, draws=12, roundings=4)
fused("fused_matmul_bias", matmul_bias, draws=8)
fused("fused_int8_linear", int8_linear, draws=10, roundings=2)
fused("fused_scale_mask_softmax", masked, draws=8)
fused("fused_scale_tril_softmax_mask_scale", triangular, draws=8)
