"""Products, variances, norms and the other composed reductions."""

import numpy as np

from table import FLOATS, case
from table.arithmetic import function, method
from table.maths import special
from table.reductions import in_numpy, over_axes
from table.sorting import factors


def spread(draw):
    x, options = over_axes(least=2)(draw)
    return [x, options | {"correction": draw.choice(0, 1)}]


def with_correction(function):
    return lambda x, dim, keepdim, correction: function(x, dim, keepdims=keepdim, ddof=correction)


def with_mean(function):
    def reference(x, dim, keepdim, correction):
        spread = with_correction(function)(x, dim, keepdim, correction)
        return spread, x.mean(dim, keepdims=keepdim)

    return reference


case("var", method("var"), with_correction(np.var), spread)
case("std", method("std"), with_correction(np.std), spread)
case("var_mean", function("var_mean"), with_mean(np.var), spread, dtypes=("float64",))
case("std_mean", function("std_mean"), with_mean(np.std), spread, dtypes=("float64",))
case("prod", method("prod"), np.prod, factors, dtypes=(*FLOATS, "int32"), second_gradient=False)


def to_norm(draw):
    x, options = over_axes(least=1)(draw)
    return [x, [2, 1, np.inf, 3, -np.inf, 0][draw.number], options]


def vector_norm(x, p, dim, keepdim):
    return np.linalg.vector_norm(x, ord=p, axis=dim, keepdims=keepdim)


case("norm", method("norm"), vector_norm, to_norm, draws=6)
case(
    "linalg_norm",
    lambda fw, x, p: (fw.linalg.norm(x, p), fw.linalg.norm(x), fw.linalg.vector_norm(x, 1, -1)),
    lambda x, p: (np.linalg.norm(x, p), np.linalg.norm(x), abs(x).sum(-1)),
    lambda draw: [draw.values(draw.shape(2, least=1)), ["fro", 1, np.inf, -1][draw.number]],
    dtypes=("float64",),
)
case(
    "logsumexp",
    method("logsumexp"),
    in_numpy(lambda x, **axes: np.log(np.exp(x).sum(**axes))),
    over_axes(),
)


def mostly(value):
    def inputs(draw):
        x, options = over_axes()(draw)
        return [np.where(draw.rng.random(x.shape) < 0.9, value, x), options]

    return inputs


for name, inputs in [("any", mostly(0.0)), ("all", mostly(1.0))]:
    dtypes = ("float32", "int64", "uint8", "bool")
    case(name, method(name), in_numpy(getattr(np, name)), inputs, dtypes=dtypes, gradient=False)

case(
    "count_nonzero",
    lambda fw, x, dim, keepdim: fw.count_nonzero(x, dim),
    lambda x, dim, keepdim: np.count_nonzero(x, dim),
    mostly(0.0),
    dtypes=("float32", "int32"),
    gradient=False,
)
case(
    "nansum_and_nanmean",
    lambda fw, x: (x.nansum(0), x.nanmean(1)),
    lambda x: (np.nansum(x, 0), np.nansum(x, 1) / (x == x).sum(1)),
    lambda draw: [np.nan_to_num(special(draw, (5, 9))[0], nan=np.nan, posinf=1, neginf=2)],
    dtypes=("float64", "float32"),
)
case(
    "aminmax",
    lambda fw, x: x.aminmax(dim=0),
    lambda x: (x.min(0), x.max(0)),
    lambda draw: [draw.values(draw.shape(2, least=1))],
    dtypes=("float32",),
    gradient=False,
)
case(
    "cdist",
    function("cdist"),
    lambda a, b: np.linalg.norm(a[:, :, None] - b, axis=-1),
    lambda draw: [draw.values((2, draw.size(1), 3)), draw.values((draw.size(1), 3))],
    dtypes=("float64",),
)
