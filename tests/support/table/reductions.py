import numpy as np

from table import ALL, FLOATS, case
from table.arithmetic import method


def over_axes(least=0):
    def inputs(draw):
        x = draw.values(draw.shape(draw.integer(1, 4), least))
        axes = draw.rng.permutation(x.ndim)[: draw.integer(1, x.ndim)].tolist()
        return [x, {"dim": tuple(axes), "keepdim": draw.flag()}]

    return inputs


def along_axis(draw):
    x = draw.values(draw.shape(draw.integer(1, 4), least=1))
    return [x, {"dim": draw.choice(None, draw.axis(x.ndim), -1), "keepdim": draw.flag()}]


def long_axis(draw):
    """Long enough to be cut into pieces."""
    shape, dim = [((70001,), 0), ((3, 66000), 1), ((2100, 40), 0), ((2, 1500, 7), 1)][draw.number]
    return [draw.values(shape), {"dim": dim, "keepdim": False}]


def in_numpy(function):
    return lambda x, dim, keepdim: function(x, axis=dim, keepdims=keepdim)


case("sum", method("sum"), in_numpy(np.sum), over_axes(), dtypes=ALL, draws=8)
case("sum_long", method("sum"), in_numpy(np.sum), long_axis, dtypes=(*FLOATS, "int32"))
case("mean", method("mean"), in_numpy(np.mean), over_axes(least=1))
case("amax", method("amax"), in_numpy(np.max), over_axes(least=1), dtypes=ALL)
case("amin", method("amin"), in_numpy(np.min), over_axes(least=1), dtypes=ALL)
for name in ("argmax", "argmin"):
    reference = in_numpy(getattr(np, name))
    case(name, method(name), reference, along_axis, dtypes=(*FLOATS, "int64"), gradient=False)
