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


def routed_rows(draw):
    rows, inputs, outputs, groups = draw.size(), draw.size(), draw.size(), draw.integer(1, 5)
    ends = np.sort(draw.indices((groups,), rows + 1, np.int32))
    return [draw.values((rows, inputs)), draw.values((groups, inputs, outputs)), ends]


def routed_products(x, matrices, ends):
    groups = np.searchsorted(ends, np.arange(len(x)), side="right")
    with_zeros = np.concatenate([matrices, np.zeros_like(matrices[:1])])
    return np.einsum("ri,rio->ro", x, with_zeros[groups])


# PyTorch takes only rows that are aligned to 16 bytes, and leaves the last ones unset.
case(
    "grouped_mm",
    lambda fw, x, matrices, ends: fw.nn.functional.grouped_mm(x, matrices, offs=ends),
    routed_products,
    routed_rows,
    in_torch=False,
    draws=6,
)
