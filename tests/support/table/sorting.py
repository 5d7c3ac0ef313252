"""Sorting, searching and scans."""

import numpy as np

from table import ALL, FLOATS, case
from table.arithmetic import function, method
from table.views import with_axis


def order(x, axis, descending):
    return np.argsort(-x.astype(np.float64) if descending else x, axis, kind="stable")


def at(x, axis, indices):
    return np.take_along_axis(x, indices, axis), indices


def to_sort(draw):
    x, axis = with_axis(draw)
    return [x, {"dim": axis, "descending": draw.flag(), "stable": True}]


def long_rows(draw):
    """One merge on a GPU, and two."""
    shape = [(2, 17001), (3, 2500)][draw.number]
    return [draw.values(shape), {"dim": 1, "descending": draw.flag(), "stable": True}]


def in_order(x, dim, descending, stable):
    return at(x, dim, order(x, dim, descending))


case("sort", method("sort"), in_order, to_sort, dtypes=ALL)
case("sort_long", method("sort"), in_order, long_rows, dtypes=("float32", "int64"), draws=2)
case(
    "argsort",
    function("argsort"),
    lambda *a, **k: in_order(*a, **k)[1],
    to_sort,
    dtypes=("float32",),
    gradient=False,
)

# PyTorch leaves the positions of ties open, so these have none: their values are all different.
UNTIED = ("float64", "int32")


def untied(draw, shape=None):
    shape = shape or draw.shape(draw.integer(1, 3), least=1)
    x = draw.rng.permutation(np.prod(shape)).reshape(shape) - 9.0
    return x / 1024 if draw.dtype in FLOATS else x, draw.axis(x.ndim)


def to_rank(draw, least=0):
    x, axis = untied(draw)
    return [x, draw.integer(least, x.shape[axis]), axis]


def top(x, k, axis, largest=True):
    return at(x, axis, order(x, axis, largest).take(range(k), axis))


def kth(x, k, axis):
    return tuple(y.take(k - 1, axis) for y in top(x, k, axis, largest=False))


case(
    "topk", method("topk"), top, lambda draw: [*to_rank(draw), draw.flag()], dtypes=UNTIED, draws=6
)
case(
    "topk_of_a_vocabulary",
    method("topk"),
    top,
    lambda draw: [untied(draw, (2, 20011))[0], [1, 50, 1500][draw.number], 1],
    dtypes=("float32",),
    draws=3,
)
case("kthvalue", method("kthvalue"), kth, lambda draw: to_rank(draw, least=1), dtypes=UNTIED)
case(
    "median",
    lambda fw, x, axis: (*x.median(axis), x.median()),
    lambda x, axis: (
        *kth(x, (x.shape[axis] + 1) // 2, axis),
        kth(x.ravel(), (x.size + 1) // 2, 0)[0],
    ),
    untied,
    dtypes=UNTIED,
)
case(
    "quantile",
    lambda fw, x, axis, way: x.quantile(0.3, axis, interpolation=way),
    lambda x, axis, way: np.quantile(x, 0.3, axis, method=way),
    lambda draw: [*untied(draw), ["linear", "lower", "higher", "midpoint"][draw.number]],
    dtypes=("float64",),
)
for name in ("max", "min"):
    case(
        name,
        lambda fw, x, axis, name=name: (*getattr(x, name)(axis, True), getattr(fw, name)(x)),
        lambda x, axis, name=name: (
            *at(x, axis, getattr(x, f"arg{name}")(axis, keepdims=True)),
            getattr(x, name)(),
        ),
        lambda draw: with_axis(draw, least=1),
        dtypes=("float64", "bfloat16", "int32"),
    )

case(
    "unique",
    lambda fw, x: fw.unique(x, return_inverse=True, return_counts=True),
    lambda x: np.unique(x, return_inverse=True, return_counts=True),
    lambda draw: [draw.values()],
    dtypes=("int32", "float32"),
    gradient=False,
    lazy=False,
)
case(
    "unique_rows",
    lambda fw, x: x.unique(dim=0, return_inverse=True),
    lambda x: np.unique(x, axis=0, return_inverse=True),
    lambda draw: [draw.indices((20, 3), 2)],
    dtypes=("int64",),
    lazy=False,
)
case(
    "bincount",
    lambda fw, x, weights: (x.bincount(minlength=3), fw.bincount(x, weights)),
    lambda x, weights: (np.bincount(x, minlength=3), np.bincount(x, weights)),
    lambda draw: [x := draw.indices(draw.shape(1, least=1), 6), draw.values(x.shape)],
    dtypes=("float64", "float32"),
    gradient=False,
    lazy=False,
)
case(
    "searchsorted",
    lambda fw, row, x: (fw.searchsorted(row, x), fw.bucketize(x, row, right=True), fw.isin(x, row)),
    lambda row, x: (row.searchsorted(x), row.searchsorted(x, "right"), np.isin(x, row)),
    lambda draw: [np.sort(draw.values(draw.shape(1))), draw.values()],
    dtypes=("float32", "int64"),
    gradient=False,
)


def long_lines(draw):
    shape, axis = [((3, 5000), 1), ((300, 3, 2), 0), ((2, 20, 600), 1), ((70, 5), 1)][draw.number]
    return [draw.values(shape), axis]


def factors(draw):
    x = draw.values((draw.size(), draw.integer(1, 6)))
    return [x * (draw.rng.random(x.shape) < draw.choice(0.7, 1)), draw.axis(2)]


def running(ufunc):
    def reference(x, axis):
        values = ufunc.accumulate(x, axis)
        positions = np.indices(x.shape)[axis] * (values == x)
        return values, np.maximum.accumulate(positions, axis)

    return reference


case("cumsum", method("cumsum"), np.cumsum, with_axis, dtypes=ALL)
case("cumsum_long", method("cumsum"), np.cumsum, long_lines, dtypes=("float32", "int32"))
# The gradient is exact where there are zeros; the second gradient is not, as in PyTorch.
case(
    "cumprod",
    method("cumprod"),
    np.cumprod,
    factors,
    dtypes=(*FLOATS, "int32"),
    second_gradient=False,
)
case("cummax", method("cummax"), running(np.maximum), with_axis, dtypes=("float64", "int32"))
case("cummin", method("cummin"), running(np.minimum), with_axis, dtypes=("float64", "int32"))
case(
    "diff",
    lambda fw, x, axis: x.diff(2, axis, prepend=x),
    lambda x, axis: np.diff(x, 2, axis, prepend=x),
    lambda draw: with_axis(draw, least=1),
    dtypes=("float64", "bool"),
)
case("logcumsumexp", method("logcumsumexp"), np.logaddexp.accumulate, factors, dtypes=("float64",))
