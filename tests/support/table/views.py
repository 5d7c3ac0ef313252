import numpy as np

from table import ALL, case
from table.arithmetic import method

SOME = ("float64", "float32", "bfloat16", "int64", "bool")


def with_axis(draw, least=0):
    x = draw.values(draw.shape(draw.integer(1, 4), least))
    return x, draw.axis(x.ndim)


def permuted(draw):
    x = draw.values()
    return [x, draw.rng.permutation(x.ndim).tolist()]


def reshaped(draw):
    x = draw.values()
    return [x, draw.choice(x.shape[::-1], (x.size,), (1, *x.shape))]


def expanded(draw):
    shape = draw.shape()
    return [draw.values(draw.broadcastable_to(shape)), shape]


def narrowed(draw):
    x, axis = with_axis(draw)
    start = draw.integer(0, x.shape[axis])
    return [x, axis, start, draw.integer(0, x.shape[axis] - start)]


def joined(draw):
    x, axis = with_axis(draw, least=1)
    shape = list(x.shape)
    shape[axis] = draw.size(1)
    return [x, draw.values(shape), axis]


def write_through_view(fw, x, y):
    result = x * 1
    result[..., ::2] = y[..., ::2] * 2
    return result


def written(x, y):
    result = x.copy()
    result[..., ::2] = 2 * y[..., ::2]
    return result


case("permute", method("permute"), np.transpose, permuted, dtypes=SOME)
case("reshape", method("reshape"), np.reshape, reshaped, dtypes=SOME)
case("expand", method("expand"), np.broadcast_to, expanded, dtypes=SOME)
case("contiguous", method("contiguous"), np.copy, lambda draw: [draw.values()], dtypes=ALL)
case("unsqueeze", method("unsqueeze"), np.expand_dims, with_axis, dtypes=SOME)
case("squeeze", method("squeeze"), np.squeeze, lambda draw: [draw.values()], dtypes=SOME)
case("flatten", method("flatten"), np.ravel, lambda draw: [draw.values()], dtypes=SOME)
case(
    "transpose",
    lambda fw, x, axis: x.transpose(0, axis),
    lambda x, axis: x.swapaxes(0, axis),
    with_axis,
    dtypes=SOME,
)
case(
    "narrow",
    method("narrow"),
    lambda x, axis, start, length: x.take(np.arange(start, start + length), axis),
    narrowed,
    dtypes=SOME,
)
case(
    "select",
    lambda fw, x, axis: x.select(axis, -1),
    lambda x, axis: x.take(-1, axis),
    lambda draw: with_axis(draw, least=1),
    dtypes=SOME,
)
case(
    "chunk",
    lambda fw, x, axis: x.chunk(2, axis),
    lambda x, axis: np.array_split(x, 2, axis),
    lambda draw: with_axis(draw, least=2),
    dtypes=SOME,
)
case(
    "cat",
    lambda fw, a, b, axis: fw.cat([a, b, a], axis),
    lambda a, b, axis: np.concatenate([a, b, a], axis),
    joined,
    dtypes=SOME,
)
case(
    "stack",
    lambda fw, x, axis: fw.stack([x, x * x], axis),
    lambda x, axis: np.stack([x, x * x], axis),
    with_axis,
    dtypes=SOME,
)
case(
    "write_through_view",
    write_through_view,
    written,
    lambda draw: [x := with_axis(draw)[0], draw.values(x.shape)],
)
