"""Every case of the op table, over device, dtype and mode."""

from functools import partial

import numpy as np
import pytest
from harness import (
    TOLERANCE,
    Sample,
    assert_close,
    assert_close_in_norm,
    dtype_name,
    needs_gpu,
    to_numpy,
)
from table import CASES

import miniflow as flow

MODES = ["eager", "lazy"]
COMBINATIONS = [
    pytest.param(case, device, dtype, mode, id=f"{case.name}-{device}-{dtype}-{mode}", marks=marks)
    for case in CASES.values()
    for device, marks in (("cpu", ()), ("cuda", needs_gpu))
    for dtype in (device == "cuda" and case.cuda_dtypes) or case.dtypes
    for mode in MODES
    if mode == "eager" or case.lazy
]
DIFFERENTIABLE = [
    pytest.param(case, id=case.name)
    for case in CASES.values()
    if case.gradient and "float64" in case.dtypes
]


def evaluate(sample, tensors, differentiate):
    results = sample.run(tensors)
    return results, list(sample.gradients(tensors, results)) if differentiate else []


@pytest.mark.filterwarnings("ignore:.*cannot watch")  # the sample's arrays, which never change
@pytest.mark.parametrize(("case", "device", "dtype", "mode"), COMBINATIONS)
def test_values_and_gradients(case, device, dtype, mode):
    """Values against NumPy; gradients against float64's, which finite differences vouch for."""
    differentiate = case.gradient and dtype in TOLERANCE
    for number in range(case.draws if mode == "eager" else 2):
        sample = Sample(case, dtype, number)
        print(sample)
        tensors = sample.tensors(device, requires_grad=differentiate)
        run = partial(evaluate, sample, differentiate=differentiate)
        results, gradients = (run if mode == "eager" else flow.nn.Graph.trace(run))(tensors)
        for result, expected in zip(results, sample.expected(), strict=True):
            assert result.device.type == device
            assert_agrees(result, expected, coarser(dtype, dtype_name(result)), case.roundings)
        for tensor, array in zip(tensors, sample.arrays):
            if isinstance(array, np.ndarray):
                np.testing.assert_array_equal(to_numpy(tensor), array, "an input changed")
        if differentiate:
            exact = evaluate(sample, sample.tensors("cpu", "float64", True), True)[1]
            precision = coarser(dtype, *map(dtype_name, results))
            for i, gradient, expected in zip(sample.varying, gradients, exact, strict=True):
                assert gradient.dtype is tensors[i].dtype
                what = f"gradient {i}"
                assert_agrees(gradient, to_numpy(expected), precision, 2 * case.roundings, what)


def assert_agrees(*arguments):
    assert_close(*arguments)
    assert_close_in_norm(*arguments)


@pytest.mark.parametrize("scale", [1.1, 1.05])
def test_the_table_notices_gradients_of_the_wrong_scale(scale):
    case = CASES["attention_tiled"]
    sample = Sample(case, "bfloat16", 0)
    gradients = evaluate(sample, sample.tensors("cpu", requires_grad=True), True)[1]
    exact = evaluate(sample, sample.tensors("cpu", "float64", True), True)[1]
    with pytest.raises(AssertionError):
        assert_agrees(gradients[2], scale * to_numpy(exact[2]), "bfloat16", 2 * case.roundings)


def coarser(*dtypes):
    return max(dtypes, key=lambda name: TOLERANCE.get(name, 0))


def assert_slopes_agree(sample, gradients, function):
    """Each gradient, along a random direction, against the central difference of `function`."""
    rng, step = np.random.default_rng(0), 1e-7
    for i, gradient in zip(sample.varying, gradients, strict=True):
        direction = rng.standard_normal(sample.arrays[i].shape)
        ahead, behind = (
            function(
                [*sample.arrays[:i], sample.arrays[i] + h * direction, *sample.arrays[i + 1 :]]
            )
            for h in (step, -step)
        )
        with np.errstate(invalid="ignore"):
            changes = [np.where(np.isfinite(a), a - b, 0) for a, b in zip(ahead, behind)]
        terms = to_numpy(gradient) * direction
        measured = sum(change.sum() for change in changes) / (2 * step)
        noise = sum(np.abs(a[np.isfinite(a)]).sum() for a in map(np.asarray, ahead)) * 1e-8
        assert abs(terms.sum() - measured) <= 1e-6 * np.abs(terms).sum() + noise + 1e-8, (
            f"input {i}"
        )


@pytest.mark.parametrize("case", DIFFERENTIABLE)
def test_gradients_against_finite_differences(case):
    for number in range(case.draws):
        sample = Sample(case, "float64", number)
        print(sample)
        weights = sample.output_gradients()

        def weighted(arrays, sample=sample, weights=weights):
            pairs = zip(sample.expected(arrays), weights)
            with np.errstate(invalid="ignore"):
                return [y * dy for y, dy in pairs if y.dtype.kind == "f"]

        gradients = evaluate(sample, sample.tensors("cpu", requires_grad=True), True)[1]
        assert_slopes_agree(sample, gradients, weighted)


@pytest.mark.parametrize("case", [p for p in DIFFERENTIABLE if p.values[0].second_gradient])
def test_second_gradients_against_finite_differences(case):
    for number in range(1, 3):
        sample = Sample(case, "float64", number)
        print(sample)

        def squared_gradients(arrays, sample=sample):
            tensors = sample.tensors("cpu", requires_grad=True, arrays=arrays)
            return [to_numpy(g) ** 2 for g in evaluate(sample, tensors, True)[1]]

        tensors = sample.tensors("cpu", requires_grad=True)
        operands = [tensors[i] for i in sample.varying]
        first = sample.gradients(tensors, sample.run(tensors), create_graph=True)
        total = sum((g * g).sum() for g in first) + sum((x[...] * 0).sum() for x in operands)
        assert_slopes_agree(sample, flow.autograd.grad(total, operands), squared_gradients)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 4403, 520), (3, 1100, 528), (140, 131, 24)])
def test_reductions_down_tall_matrices(device, shape, dtype):
    """Large enough for a GPU to take them in narrow strips. Small integers keep them exact."""
    array = np.random.default_rng(0).integers(0, 100, shape)
    x = flow.tensor(array, device=device).to(getattr(flow, dtype))
    np.testing.assert_array_equal(to_numpy(x.amax(1)), array.max(1))
    np.testing.assert_array_equal(to_numpy(x.amin(1)), array.min(1))
    total = x.sum(1)
    assert total.tolist() == flow.tensor(array.sum(1)).to(total.dtype).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_large_product_of_odd_sizes(device, dtype):
    """A GPU cuts the end off each of its three sizes. The sums are small integers, and so exact."""
    rng = np.random.default_rng(0)
    a, b, bias = (rng.integers(-1, 2, shape) for shape in [(1027, 1029), (1031, 1029), (1031,)])
    tensors = (flow.tensor(x, device=device).to(getattr(flow, dtype)) for x in (a, b, bias))
    result = flow.nn.functional.linear(*tensors)
    np.testing.assert_array_equal(to_numpy(result), a.astype(float) @ b.T + bias)


@pytest.mark.parametrize("shape", [(65, 8200, 24), (33, 8195, 5), (7, 9000, 1031)])
def test_a_deep_product_with_few_results(device, shape):
    """Few of the terms are not zero, so the sums are small integers, and exact."""
    (m, k, n), rng = shape, np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, each) * (rng.random(each) < 0.1) for each in [(k, m), (k, n)])
    left, right = (flow.tensor(x, device=device).bfloat16() for x in (a, b))
    np.testing.assert_array_equal(to_numpy(left.t() @ right), a.T.astype(float) @ b)


@pytest.mark.parametrize("divisor", [3, -15, 0.1, 255, 2 - 2**-23, 1e-30, 3e38, 1e-42, 0, np.inf])
def test_dividing_by_a_number_rounds_correctly(device, divisor):
    rng = np.random.default_rng(0)
    usual = rng.standard_normal(100_000) * 10 ** rng.uniform(-20, 20, 100_000)
    array = np.append(usual, [0.0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = array / np.float32(divisor)
    result = (flow.tensor(array, device=device) / float(divisor)).cpu().numpy()
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(
        np.signbit(result[result == 0]), np.signbit(expected[expected == 0])
    )


@pytest.mark.parametrize(
    "shape", [(1, 128_256, 1), (3, 8001, 1), (2, 20_011, 3), (1, 3_000_001, 1)]
)
def test_argmax_of_long_rows_finds_the_first_extreme(device, shape):
    """A GPU searches such a row in pieces."""
    rng = np.random.default_rng(0)
    ties = rng.integers(0, 2000, shape).astype(np.float32)
    rising = np.broadcast_to(np.arange(shape[1], dtype=np.float32)[:, None], shape)
    with_nans = np.where(rng.random(shape) < 3 / shape[1], np.nan, ties)
    for array in (ties, rising, with_nans, np.full(shape, -np.inf), ties.astype(np.int64)):
        x = flow.tensor(array.copy(), device=device)
        np.testing.assert_array_equal(to_numpy(x.argmax(1)), array.argmax(1))
        np.testing.assert_array_equal(to_numpy(x.argmin(1)), array.argmin(1))


@pytest.mark.parametrize("shape", [(1, 1025), (3, 16_384), (2, 16_385), (1, 300_007)])
def test_long_rows_sort_stably(device, shape):
    """A GPU merges runs of such a row, in up to three rounds."""
    array = np.random.default_rng(0).integers(0, 500, shape)
    x = flow.tensor(array, device=device)
    np.testing.assert_array_equal(to_numpy(x.sort(stable=True)[1]), array.argsort(kind="stable"))
    for count in (1, 40, 1025):
        np.testing.assert_array_equal(to_numpy(x.topk(count)[0]), -np.sort(-array)[:, :count])


@pytest.mark.parametrize("name", ["tanh", "erf", "erfinv", "expm1", "log1p", "sin", "sinh", "sqrt"])
def test_functions_keep_the_sign_of_zero(name):
    result = getattr(flow, name)(flow.tensor([0.0, -0.0] * 20))
    assert result.reciprocal().tolist() == [np.inf, -np.inf] * 20
