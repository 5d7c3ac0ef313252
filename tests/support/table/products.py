"""The named products and einsum. table/matmul.py runs the kernels under them in every dtype."""

import numpy as np

from table import case
from table.arithmetic import function

FEW = ("float64", "float32")


def shaped(*subscripts, after=()):
    """Operands with one random size for each letter."""

    def inputs(draw):
        sizes = {letter: min(draw.size(1), 7) for letter in "".join(subscripts)}
        return [*(draw.values([sizes[c] for c in each]) for each in subscripts), *after]

    return inputs


for name, reference, inputs in [
    ("dot", np.dot, shaped("k", "k")),
    ("mv", np.matmul, shaped("ik", "k")),
    ("mm", np.matmul, shaped("ik", "kj")),
    ("bmm", np.matmul, shaped("bik", "bkj")),
    ("outer", np.outer, shaped("i", "j")),
    ("inner", np.inner, shaped("abk", "ck")),
    ("tensordot", np.tensordot, shaped("akl", "lbk", after=[([1, 2], [2, 0])])),
    ("addmm", lambda x, a, b: x + a @ b, shaped("j", "ik", "kj")),
    (
        "baddbmm",
        lambda x, a, b, beta, alpha: beta * x + alpha * a @ b,
        shaped("ij", "bik", "bkj", after=[{"beta": 0.5, "alpha": -2}]),
    ),
]:
    case(name, function(name), reference, inputs, dtypes=FEW, draws=2)

EQUATIONS = [
    "bhid,bhjd->bhij", "bihd,hdj->bij", "i,j->ij", "ii->i", "ii", "ba", "ij->", "ij,ij->i",
    "ab,bc,cd->da", "...ij,...jk", "b...d,d->...b", "abc,cb", "iij,kl->ki", ",i", "i j, j -> i",
]  # fmt: skip


def to_sum(draw):
    equation = EQUATIONS[draw.number]
    operands = equation.replace(" ", "").partition("->")[0].replace("...", "xy").split(",")
    return [equation, *shaped(*operands)(draw)]


case("einsum", function("einsum"), np.einsum, to_sum, dtypes=FEW, draws=len(EQUATIONS))
