"""The composed functions of nn.functional: pooling, norms and the like."""

import itertools
import math

import numpy as np

from table import FLOATS, case
from table.losses import functional


def per_dim(draw, ndim, low, high):
    return tuple(draw.integer(low, high) for _ in range(ndim))


def images(draw, channels, lengths):
    batch = draw.choice((), (1,), (3,), (3,))
    return draw.values((*batch, channels, *(least + draw.integer(0, 6) for least in lengths)))


def pool_inputs(ndim, is_max):
    def inputs(draw):
        kernel = per_dim(draw, ndim, 1, 4)
        options = {
            "stride": draw.choice(kernel, per_dim(draw, ndim, 1, 3)),
            "padding": tuple(draw.integer(0, k // 2) for k in kernel),
            "ceil_mode": draw.flag(),
        }
        if is_max:
            options["dilation"] = per_dim(draw, ndim, 1, 2)
        else:
            options["count_include_pad"] = draw.flag()
        return [images(draw, 2, [2 * k for k in kernel]), kernel, options]

    return inputs


def window_places(length, size, stride, padding, dilation, ceil_mode):
    """Along one dim, the positions that each window covers, those in the padding included."""
    span = dilation * (size - 1) + 1
    count = (math.ceil if ceil_mode else math.floor)((length + 2 * padding - span) / stride) + 1
    starts = [start for i in range(count) if (start := i * stride - padding) < length]
    return [np.arange(start, min(start + span, length + padding), dilation) for start in starts]


def pooled(x, places, reduce):
    """reduce(values, their flat positions, the window's size with padding), for each window."""
    lengths, results = x.shape[-len(places) :], []
    flat = x.reshape(*x.shape[: -len(places)], -1)
    for window in itertools.product(*places):
        inside = [at[(at >= 0) & (at < n)] for at, n in zip(window, lengths)]
        positions = np.ravel_multi_index(np.ix_(*inside), lengths).ravel()
        results.append(reduce(flat[..., positions], positions, math.prod(map(len, window))))
    return np.stack(results, -1).reshape(*flat.shape[:-1], *map(len, places))


def sliding(x, kernel, stride, padding, dilation, ceil_mode):
    dims = zip(x.shape[-len(kernel) :], kernel, stride, padding, dilation)
    return [window_places(*dim, ceil_mode) for dim in dims]


def largest(values, positions, size):
    return values.max(-1)


def average(values, positions, size):
    return values.sum(-1) / size


def max_pool(x, kernel, **options):
    places = sliding(x, kernel, **options)
    return pooled(x, places, largest), pooled(x, places, lambda v, at, _: at[v.argmax(-1)])


def avg_pool(x, kernel, count_include_pad, **options):
    places = sliding(x, kernel, dilation=(1,) * len(kernel), **options)
    return pooled(x, places, average if count_include_pad else lambda v, *_: v.mean(-1))


def adaptive(reduce):
    def reference(x, sizes):
        places = [
            [np.arange(math.floor(i * n / m), math.ceil((i + 1) * n / m)) for i in range(m)]
            for n, m in zip(x.shape[-len(sizes) :], sizes)
        ]
        return pooled(x, places, reduce)

    return reference


for ndim, dtypes in (1, ("float64",)), (2, FLOATS):  # the ranks share their code
    name = f"avg_pool{ndim}d"
    case(
        name,
        functional(name),
        avg_pool,
        pool_inputs(ndim, False),
        dtypes=dtypes,
        roundings=2,
        draws=6,
    )
    case(
        f"max_pool{ndim}d",
        lambda fw, *operands, name=f"max_pool{ndim}d", **options: functional(name)(
            fw, *operands, return_indices=True, **options
        ),
        max_pool,
        pool_inputs(ndim, True),
        dtypes=dtypes,
    )
    for kind, reduce in ("avg", average), ("max", largest):
        name = f"adaptive_{kind}_pool{ndim}d"
        case(
            name,
            functional(name),
            adaptive(reduce),
            lambda draw, ndim=ndim: [images(draw, 2, [2] * ndim), per_dim(draw, ndim, 1, 4)],
            dtypes=dtypes,
        )


def channel_inputs(draw, channels):
    """(batch, channels, ...) with a scale and a shift, either of which may be missing."""
    x = draw.values((draw.integer(4, 6), channels, *per_dim(draw, draw.number % 3, 2, 5)))
    return x, *(draw.choice(None, *[draw.values((channels,))] * 2) for _ in range(2))


def along_channels(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def affine(x, weight, bias):
    x = x if weight is None else x * along_channels(weight, x)
    return x if bias is None else x + along_channels(bias, x)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def group_inputs(draw):
    groups = draw.integer(1, 3)
    x, weight, bias = channel_inputs(draw, groups * draw.integer(4, 5))
    return [x, groups, weight, None if weight is None else bias]


case(
    "group_norm",
    functional("group_norm"),
    lambda x, groups, weight, bias: affine(
        standardised(x.reshape(len(x), groups, -1), -1).reshape(x.shape), weight, bias
    ),
    group_inputs,
)
case(
    "batch_norm",
    lambda fw, x, weight, bias: fw.nn.functional.batch_norm(x, None, None, weight, bias, True),
    lambda x, weight, bias: affine(standardised(x, (0, *range(2, x.ndim))), weight, bias),
    lambda draw: channel_inputs(draw, draw.integer(1, 5)),
    cuda_dtypes=("float32", "float16"),  # each takes long to compile; batch_norm.py has bfloat16
)
case(
    "batch_norm_outside_training",
    lambda fw, x, weight, bias, mean, variance: fw.nn.functional.batch_norm(
        x, mean.to(x.dtype), variance.to(x.dtype), weight, bias
    ),
    lambda x, weight, bias, mean, variance: affine(
        affine(affine(x, None, -mean), (variance.astype(float) + 1e-5) ** -0.5, None), weight, bias
    ),
    lambda draw: [*channel_inputs(draw, 3), *np.float32([[1, -0.5, 0], [0.25, 2, 1]])],
    dtypes=("float64", "float16"),
    draws=3,
)


def along_a_dim(draw, count=1):
    shape = draw.shape(draw.integer(1, 3), least=2)
    return [*(draw.values(shape) for _ in range(count)), {"dim": draw.axis(len(shape))}]


def unit(x, dim, p=2):
    return x / np.linalg.norm(x, p, dim, keepdims=True)


case(
    "unit_length",
    lambda fw, x, p, dim: fw.nn.functional.normalize(x, p, dim),
    lambda x, p, dim: unit(x, dim, p),
    lambda draw: [(drawn := along_a_dim(draw))[0], draw.choice(1, 2, 2, 3), drawn[1]],
)
case(
    "cosine_similarity",
    functional("cosine_similarity"),
    lambda a, b, dim: (unit(a, dim) * unit(b, dim)).sum(dim),
    lambda draw: along_a_dim(draw, 2),
)
