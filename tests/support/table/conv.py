"""Convolution."""

import numpy as np

from table import FLOATS, case
from table.losses import functional


def per_dim(draw, ndim, low, high):
    return tuple(draw.integer(low, high) for _ in range(ndim))


def convolution_inputs(ndim):
    def inputs(draw):
        kernel, stride, dilation = (per_dim(draw, ndim, 1, most) for most in (4, 3, 2))
        padding, groups = per_dim(draw, ndim, 0, 2), draw.integer(1, 3)
        if draw.number == 1:  # a patch embedding
            stride, dilation, padding = kernel, (1,) * ndim, "valid"
        elif draw.number == 2:
            stride, padding = (1,) * ndim, "same"
        depth, filters = draw.integer(1, 3), groups * draw.integer(1, 3)
        lengths = [d * (k - 1) + 1 + draw.integer(0, 6) for k, d in zip(kernel, dilation)]
        x = draw.values((*draw.choice((), (1,), (3,), (3,)), groups * depth, *lengths))
        bias = draw.choice(None, draw.values((filters,)))
        return [x, draw.values((filters, depth, *kernel)), bias, stride, padding, dilation, groups]

    return inputs


def convolution(x, weight, bias, stride, padding, dilation, groups):
    filters, _, *kernel = weight.shape
    ndim, spans = len(kernel), [d * (k - 1) + 1 for k, d in zip(kernel, dilation)]
    widths = {"same": [((s - 1) // 2, s // 2) for s in spans], "valid": [(0, 0)] * ndim}
    x = np.pad(x, [(0, 0)] * (x.ndim - ndim) + widths.get(padding, [(p, p) for p in padding]))
    counts = [(n - span) // step + 1 for n, span, step in zip(x.shape[-ndim:], spans, stride)]
    batch = x.shape[: -ndim - 1]
    y = np.empty((*batch, filters, *counts))
    for place in np.ndindex(*counts):
        cuts = [slice(i * s, i * s + n, d) for i, s, n, d in zip(place, stride, spans, dilation)]
        seen = x[..., *cuts].reshape(*batch, groups, 1, -1)
        sums = (seen * weight.reshape(groups, filters // groups, -1)).sum(-1)
        y[..., *place] = sums.reshape(*batch, filters) + (0 if bias is None else bias)
    return y


def network_layer(draw):
    """Enough channels for a GPU's tensor cores: 3 x 3, a strided 1 x 1, a stem and a depthwise."""
    layers = [(32, 16, 3, 1, 1), (16, 32, 1, 2, 1), (3, 16, 7, 2, 1), (16, 16, 3, 2, 16)]
    channels, filters, size, stride, groups = layers[draw.number]
    weight = draw.values((filters, channels // groups, size, size))
    settings = (stride,) * 2, (size // 2,) * 2, (1, 1), groups
    return [draw.values((2, channels, 10, 9)), weight, None, *settings]


for ndim, dtypes in (1, ("float64",)), (2, FLOATS):  # the ranks share their code
    name = f"conv{ndim}d"
    inputs = convolution_inputs(ndim)
    case(name, functional(name), convolution, inputs, dtypes=dtypes, roundings=2, draws=5)
case("conv2d_layers", functional("conv2d"), convolution, network_layer, second_gradient=False)
