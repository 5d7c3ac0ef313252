import numpy as np

from table import FLOATS, case


def factors(draw):
    m, k, n = draw.shape(3)
    batch = tuple(draw.integer(1, 3) for _ in range(draw.integer(0, 2)))
    left = draw.choice((k,), *[(*draw.broadcastable_to(batch), m, k)] * 3)
    right = draw.choice((k,), (k, n), *[(*draw.broadcastable_to(batch), k, n)] * 2)
    return [draw.values(left), draw.values(right)]


def large_factors(draw):
    """Across the edges of blocks and panels, with rows that start off a 16-byte boundary."""
    m, k, n = [(259, 300, 261), (520, 65, 520), (1, 700, 1030), (130, 1100, 128)][draw.number]
    return [draw.values((m, k)), draw.values((k, n))]


def layer(draw):
    *rows, inputs, outputs = draw.shape(draw.integer(2, 4))
    bias = draw.choice(None, draw.values((outputs,)), draw.values((outputs,)))
    return [draw.values((*rows, inputs)), draw.values((outputs, inputs)), bias]


case(
    "matmul",
    lambda fw, a, b: a @ b,
    np.matmul,
    factors,
    dtypes=(*FLOATS, "int64"),
    cuda_dtypes=FLOATS,
    draws=12,
)
case("matmul_large", lambda fw, a, b: a @ b, np.matmul, large_factors, second_gradient=False)
case(
    "linear",
    lambda fw, *operands: fw.nn.functional.linear(*operands),
    lambda x, weight, bias: x @ weight.T + (0 if bias is None else bias),
    layer,
    draws=8,
)
