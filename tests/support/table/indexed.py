"""Embedding, indexing by tensors, and the gather and scatter families."""

import numpy as np

from table import ALL, FLOATS, case
from table.arithmetic import function, method
from table.views import with_axis

FEW = ("float64", "bfloat16")
WIDTHS = ("float64", "float32", "bfloat16", "bool")  # picking only moves bits


def tokens(draw):
    """The first draws have long runs of one id, which a GPU cuts into chunks."""
    rows, width, shape = [(5, 16, (3, 700)), (900, 7, (1100,)), (9, 8, ()), (3, 1, (0, 2))][
        draw.number % 4
    ]
    ids = draw.indices(shape, rows, draw.choice(np.int64, np.int32))
    return [ids, draw.values((rows, width))]


case(
    "embedding",
    lambda fw, ids, w: fw.nn.functional.embedding(ids, w),
    lambda ids, w: w[ids],
    tokens,
    draws=6,
)


def index_along(draw, distinct=False):
    """x, a dim, and an index that may be smaller than x in the other dims."""
    x, axis = with_axis(draw, least=1)
    shape = [draw.choice(size, size, draw.integer(0, size)) for size in x.shape]
    if distinct:
        ranks = draw.rng.random(x.shape).argsort(axis)
        return [x, axis, ranks[tuple(map(slice, shape))]]
    shape[axis] = draw.size() if draw.number else 9
    return [x, axis, draw.indices(shape, x.shape[axis])]


def places(axis, index):
    coordinates = list(np.indices(index.shape))
    coordinates[axis] = index
    return tuple(coordinates)


def with_source(draw, distinct=False):
    x, axis, index = index_along(draw, distinct)
    return [x, axis, index, draw.values(index.shape)]


def written(x, where, values, ufunc=None):
    result = x.copy()
    if ufunc is None:
        result[where] = values
    else:
        ufunc.at(result, where, values)
    return result


def scattered(ufunc=None):
    def reference(x, axis, index, src):
        return written(x, places(axis, index), src, ufunc)

    return reference


def reduced(x, axis, index, src, reduce, include_self):
    ufunc = {"prod": np.multiply, "amax": np.maximum, "amin": np.minimum}.get(reduce, np.add)
    where, start = places(axis, index), {"prod": 1, "amax": -99, "amin": 99}.get(reduce, 0)
    result = scattered(ufunc)(x if include_self else written(x, where, start), axis, index, src)
    if reduce != "mean":
        return result
    counts = np.maximum(written(np.full(x.shape, int(include_self)), where, 1, np.add), 1)
    return result / counts if x.dtype.kind == "f" else result // counts


def to_reduce(draw):
    x = draw.values((draw.size(1), 5))
    index, reduce = (
        draw.indices((len(x), 7), 5),
        ["sum", "mean", "prod", "amax", "amin"][draw.number % 5],
    )
    return [
        x,
        1,
        index,
        draw.values(index.shape),
        {"reduce": reduce, "include_self": draw.number < 5},
    ]


case("gather", method("gather"), lambda x, axis, i: x[places(axis, i)], index_along, dtypes=WIDTHS)
case("scatter", method("scatter"), scattered(), lambda draw: with_source(draw, True), dtypes=WIDTHS)
case("scatter_add", function("scatter_add"), scattered(np.add), with_source, dtypes=ALL)
case(
    "scatter_reduce",
    method("scatter_reduce"),
    reduced,
    to_reduce,
    dtypes=("float64", "float32", "int64"),
    draws=10,
)
case(
    "scatter_number_in_place",
    lambda fw, x, axis, index: x.clone().scatter_(axis, index, 1),
    lambda x, axis, index: written(x, places(axis, index), 1),
    index_along,
    dtypes=FEW,
)
case(
    "take_along_dim",
    function("take_along_dim"),
    np.take_along_axis,
    lambda draw: [draw.values((3, 5, 1)), draw.indices((1, draw.size(), 4), 5), 1],
    dtypes=FEW,
)
case(
    "take",
    function("take"),
    np.take,
    lambda draw: [draw.values((3, 4)), np.asarray(draw.indices(draw.shape(), 24) - 12)],
    dtypes=FEW,
)


def slices(draw, distinct=False):
    x, axis = with_axis(draw, least=1)
    size = x.shape[axis]
    index = (
        draw.rng.permutation(size)[: draw.size()] if distinct else draw.indices(draw.size(), size)
    )
    return [x, axis, index, draw.values(x.take(index, axis).shape)]


def of_slices(x, axis, index):
    return (slice(None),) * (axis % x.ndim) + (index,)


case(
    "index_select",
    method("index_select"),
    lambda x, axis, i: x.take(i, axis),
    lambda draw: slices(draw)[:3],
    dtypes=FEW,
    draws=6,
)
case(
    "index_add",
    lambda fw, x, axis, index, source: x.index_add(axis, index, source, alpha=2),
    lambda x, axis, index, source: written(x, of_slices(x, axis, index), 2 * source, np.add),
    slices,
    dtypes=(*FLOATS, "int32"),
)
case(
    "index_copy_in_place",
    lambda fw, x, axis, index, source: x.clone().index_copy_(axis, index, source),
    lambda x, axis, index, source: written(x, of_slices(x, axis, index), source),
    lambda draw: slices(draw, distinct=True),
    dtypes=FEW,
)
case(
    "index_fill",
    lambda fw, x, axis, index: x.index_fill(axis, index, 1),
    lambda x, axis, index: written(x, of_slices(x, axis, index), 1),
    lambda draw: slices(draw)[:3],
    dtypes=FEW,
)

# Spellings on which NumPy and PyTorch agree; tests/parity has the rest. The rows are distinct.
SPELLINGS = [
    lambda rows, columns: rows,
    lambda rows, columns: (rows[:, None], columns),
    lambda rows, columns: (..., columns),
    lambda rows, columns: (rows[:, None], slice(1, None), columns),
    lambda rows, columns: (slice(None), [-1], slice(None)),
    lambda rows, columns: (None, slice(None, None, 2), columns[:, None], [0, 2]),
]


def subscripted(draw):
    rows, columns = draw.rng.permutation(6)[: draw.integer(1, 6)] - 6, draw.rng.permutation(4)[:3]
    return [draw.values((6, 5, 8)), rows, columns, {"spelling": draw.number}]


def assigned(draw):
    x, rows, columns, options = subscripted(draw)
    shape = x[SPELLINGS[draw.number](rows, columns)].shape
    return [x, rows, columns, draw.values(draw.broadcastable_to(shape)), options]


def get_item(x, rows, columns, spelling):
    return x[SPELLINGS[spelling](rows, columns)]


def set_item(x, rows, columns, values, spelling):
    result = x * 1
    result[SPELLINGS[spelling](rows, columns)] = values
    return result


def both(function):
    """The call and the reference of a function that runs on tensors and on arrays alike."""
    return lambda fw, *args, **options: function(*args, **options), function


case("get_item", *both(get_item), subscripted, dtypes=FEW, draws=len(SPELLINGS))
case("set_item", *both(set_item), assigned, dtypes=FEW, draws=len(SPELLINGS))
case(
    "index_put_accumulate",
    lambda fw, x, i, j, values: x.index_put((i, j), values, accumulate=True),
    lambda x, i, j, values: written(x, (i, j), values, np.add),
    lambda draw: [
        draw.values((3, 2, 8)),
        draw.indices((9, 1), 3),
        draw.indices(7, 2),
        draw.values((7, 8)),
    ],
    dtypes=(*FLOATS, "int64"),
)


def masked(draw):
    x = draw.values(draw.shape(draw.integer(1, 3)))
    return [x, draw.mask(x.shape[: draw.integer(1, x.ndim)])]


def set_masked(x, mask):
    result = x * 1
    result[mask] = -3
    return result


def wholly_masked(draw):
    return [x := draw.values(), draw.mask(x.shape)]


case("get_masked", *both(lambda x, mask: x[mask]), masked, dtypes=FEW, lazy=False)
case("set_masked", *both(set_masked), masked, dtypes=FEW)
case(
    "masked_select",
    method("masked_select"),
    lambda x, mask: x[mask],
    wholly_masked,
    dtypes=FEW,
    lazy=False,
)
case(
    "masked_scatter",
    lambda fw, x, mask, source: x.masked_scatter(mask, source),
    lambda x, mask, source: written(x, mask, source[: mask.sum()]),
    lambda draw: [x := draw.values(draw.shape(2)), draw.mask(x.shape), draw.values((x.size,))],
    dtypes=FEW,
)
case(
    "nonzero",
    method("nonzero"),
    np.argwhere,
    lambda draw: [draw.values()],
    dtypes=("int32", "bool"),
    lazy=False,
)
case(
    "one_hot",
    lambda fw, classes: fw.nn.functional.one_hot(classes, 7),
    lambda classes: np.eye(7)[classes],
    lambda draw: [draw.indices(draw.shape(), 7)],
    dtypes=("int64",),
)
