"""The edges of the CPU's matrix product: tiles, bands, slabs, patches and the paths for few rows.

The operands are small integers, so every sum is exact and a single wrong term shows.
"""

import itertools

import numpy as np
import pytest
from harness import rounded, to_numpy

import miniflow as flow
from miniflow.ops.matmul import Matmul
from miniflow.primitives.gemm import gemm
from miniflow.primitives.gemm.product import Product

LAYOUTS = ("rows", "columns", "gaps")


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float64)


def laid_out(array, layout, dtype):
    """A view into a larger tensor, whose other elements are NaN."""
    if layout == "columns":
        return laid_out(array.swapaxes(-1, -2), "rows", dtype).mT
    step = 2 if layout == "gaps" else 1
    whole = np.full((*array.shape[:-1], step * array.shape[-1] + 1), np.nan)
    whole[..., 1::step] = array
    return flow.tensor(whole).to(getattr(flow, dtype))[..., 1::step]


def check(m, n, k, layouts, dtype="float32", batch=()):
    a, b, bias, addend = (
        integers(*batch, m, k),
        integers(*batch, k, n),
        integers(n),
        integers(*batch, m, n),
    )
    arrays, layouts = (a, b, bias, addend), (*layouts, "rows", "rows")
    result = Matmul()(*(laid_out(x, layout, dtype) for x, layout in zip(arrays, layouts)))
    expected = rounded(a @ b + bias + addend, dtype)
    np.testing.assert_array_equal(to_numpy(result), expected, f"{m, n, k} {layouts}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_shape_of_tile(dtype):
    for m, n in itertools.product(range(7, 13), (8, 16, 24, 32, 48, 64, 81)):
        check(m, n, 19, ("rows", "rows"), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16"])
@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, LAYOUTS)), ids="-".join)
def test_layouts_across_bands_and_slabs(layouts, dtype):
    for m, n, k in [(97, 80, 257), (193, 65, 33), (3, 70, 290), (70, 2, 45)]:
        check(m, n, k, layouts, dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1031, 48, 20), (20, 1040, 260), (2, 2100, 17)])
def test_several_patches(m, n, k):
    for layouts in itertools.product(LAYOUTS[:2], LAYOUTS[:2]):
        check(m, n, k, layouts)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("m", [1, 2, 3, 4, 5])
def test_a_few_rows_times_a_weight(m, dtype):
    for n, k in [(3, 7), (5, 16), (67, 100)]:
        check(m, n, k, ("rows", "columns"), dtype)


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 5, 4), (9, 1, 20), (17, 32, 9)])
def test_batches_of_small_matrices(m, n, k):
    for layouts in itertools.product(LAYOUTS[:2], LAYOUTS[:2]):
        check(m, n, k, layouts, batch=(150,))


def test_16_bit_operands_can_give_an_unrounded_result():
    a, b = np.abs(integers(20, 700)), np.abs(integers(700, 32))
    operands = (laid_out(x, "rows", "bfloat16") for x in (a, b))
    np.testing.assert_array_equal(to_numpy(Matmul(flow.float32)(*operands, None, None)), a @ b)


class TwiceOver(Matmul):
    """The product, then the product again added to it in place."""

    def plan(self, plan, a, b, bias, addend, c):
        gemm(plan, Product(c, a, b))
        gemm(plan, Product(c, a, b, addend=c))


@pytest.mark.parametrize(("m", "n"), [(20, 64), (20, 33), (2, 40), (40, 2)])
def test_the_addend_may_be_the_result(m, n):
    a, b = integers(m, 600), integers(600, n)
    operands = laid_out(a, "rows", "float32"), laid_out(b, "columns", "float32")
    np.testing.assert_array_equal(to_numpy(TwiceOver()(*operands, None, None)), 2 * a @ b)


def test_large_integers_stay_exact():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**28), 2**28, (70, 30)), rng.integers(-(2**28), 2**28, (30, 270))
    np.testing.assert_array_equal(to_numpy(flow.tensor(a) @ flow.tensor(b)), a @ b)
