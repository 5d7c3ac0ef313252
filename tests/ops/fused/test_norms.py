"""The norms, beyond the op table: every kernel path, mixed precision, and OneFlow's traps."""

import itertools

import numpy as np
import pytest
from harness import assert_close, dtype_name, to_numpy
from table.rowwise import norm

import miniflow as flow
from miniflow.core.modes import switched
from miniflow.ops.fused.norm import Norm, normalize
from miniflow.ops.random import Dropout, dropout_operands


def leaf(device, *shape, dtype=flow.float32, requires_grad=True):
    return flow.randn(shape, device=device).to(dtype).requires_grad_(requires_grad)


def exact(tensors):
    return [x.detach().cpu().double().requires_grad_(x.requires_grad) for x in tensors]


def plain_norm(x, gamma=1, beta=0, centered=True):
    x = x - x.mean(-1, keepdim=True) if centered else x
    return x / ((x * x).mean(-1, keepdim=True) + 1e-5).sqrt() * gamma + beta


def assert_same_gradients(results, inputs, references, exact_inputs, dtype="float32"):
    seeds = [flow.randn(y.shape, device=y.device).to(y.dtype) for y in results]
    flow.autograd.backward(results, seeds)
    flow.autograd.backward(references, exact(seeds))
    for i, (x, twin) in enumerate(zip(inputs, exact_inputs)):
        assert (x.grad is None) == (twin.grad is None), f"input {i}"
        if x.grad is not None:
            assert x.grad.dtype is x.dtype
            precision = dtype if x.dtype is flow.float32 else dtype_name(x)
            assert_close(x.grad, to_numpy(twin.grad), precision, 2, f"gradient {i}")


def ops_of(function):
    names = []
    with switched(observers=(lambda call, *_: names.append(call.expr.name),)):
        function()
    return names


# Teams smaller than a warp, of one warp and of several; odd widths; more rows than one wave of
# blocks takes; and rows too wide for registers.
SHAPES = [(70, 24), (2500, 384), (5, 130), (1100, 768), (3, 1031), (9, 8192), (3, 20001)]


def residual_block(x, skip, bias, gamma, beta, dropout, norm):
    total = 0.5 * skip + Dropout()(x + bias, *dropout)
    return norm(total, gamma, beta), total


def with_gradients(results, inputs, dys):
    loss = sum((y * dy).sum() for y, dy in zip(results, dys))
    return *results, *flow.autograd.grad(loss, inputs, allow_unused=True)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("centered", [True, False])
def test_a_residual_block_in_mixed_precision(device, shape, centered):
    """The fused kernels must drop the very elements that the Dropout op drops, both ways."""
    inputs = [leaf(device, *shape, dtype=flow.bfloat16), leaf(device, *shape)]
    inputs += [leaf(device, shape[1]) for _ in range(3)]
    dropout = dropout_operands("dropout", 0.3)
    dys = [flow.randn(shape, device=device).bfloat16() for _ in range(2)]

    def norm(*operands):
        return normalize(*operands, epsilon=1e-5, centered=centered).bfloat16()

    @flow.nn.Graph.trace
    def graph(inputs, dys):
        return with_gradients(residual_block(*inputs, dropout, norm), inputs, dys)

    y, total, *gradients = graph(inputs, dys)
    assert (y.dtype, total.dtype) == (flow.bfloat16, flow.float32)
    twins = exact(inputs)
    results = residual_block(*twins, dropout, lambda *operands: plain_norm(*operands, centered))
    expected = with_gradients(results, twins, [dy.cpu().double() for dy in dys])
    for actual, wanted in zip([y, total, *gradients], expected, strict=True):
        assert_close(actual, to_numpy(wanted), dtype_name(actual), 4 if actual.ndim == 1 else 1)


@pytest.mark.parametrize("used", [0, 1])
def test_either_result_may_go_unused(device, used):
    inputs = [leaf(device, 6, 40), leaf(device, 6, 40), *(leaf(device, 40) for _ in range(3))]
    dropout, dy = dropout_operands("dropout", 0.5), flow.randn(6, 40, device=device)

    def run(inputs, dy, norm=lambda *operands: normalize(*operands, epsilon=1e-5)):
        return with_gradients([residual_block(*inputs, dropout, norm)[used]], inputs, [dy])

    expected = run(exact(inputs), dy.cpu().double(), plain_norm)
    for actual, wanted in zip(flow.nn.Graph.trace(run)(inputs, dy), expected, strict=True):
        assert (actual is None) == (wanted is None)
        if wanted is not None:
            assert_close(actual, to_numpy(wanted))


@pytest.mark.parametrize("centered", [True, False])
def test_the_decomposition_agrees_with_the_kernels(device, centered):
    inputs = [leaf(device, *shape) for shape in [(3, 5, 6), (5, 6), (5, 6)]]
    expr, twins = Norm(2, centered, flow.float32), exact(inputs)
    result = expr(*inputs, 1e-3)[0]
    plain = expr.replace(dtype=flow.float64).decompose(*twins, 1e-3)
    assert_close(result, to_numpy(plain))
    assert_same_gradients([result], inputs, [plain], twins)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_any_subset_of_gradients_comes_from_one_op(device, needs):
    shapes = [(33, 48), (48,), (48,)]
    inputs = [leaf(device, *shape, requires_grad=need) for shape, need in zip(shapes, needs)]
    y, twins = flow._C.layer_norm_affine(*inputs, 1, 1, 1e-5), exact(inputs)
    wanted, dy = [x for x in inputs if x.requires_grad], flow.randn(33, 48, device=device)
    ops = ops_of(lambda: flow.autograd.grad(y, wanted, dy, retain_graph=True))
    assert [name for name in ops if "grad" in name or "sum" in name] == ["fuse_layer_norm_grad"]
    assert_same_gradients([y], inputs, [plain_norm(*twins)], twins)


@pytest.mark.parametrize("given", ["gamma", "beta"])
def test_one_affine_parameter_is_applied_without_the_other(device, given):
    inputs = x, vector = leaf(device, 5, 12), leaf(device, 12)
    y, twins = normalize(x, epsilon=1e-5, **{given: vector}), exact(inputs)
    expected = plain_norm(twins[0], **{given: twins[1]})
    assert_close(y, to_numpy(expected))
    assert_same_gradients([y], inputs, [expected], twins)


def test_a_norm_over_every_axis_and_without_parameters_trains(device):
    x = leaf(device, 3, 4, 5)
    (twin,) = exact([x])
    expected = plain_norm(twin.view(-1)).view(3, 4, 5)
    assert_same_gradients([flow._C.layer_norm(x, 0, 0, 1e-5)], [x], [expected], [twin])


@pytest.mark.parametrize("affine", [True, False])
def test_the_gradient_functor(device, affine):
    x, dy, gamma = (leaf(device, *shape).detach() for shape in [(2, 3, 4, 5)] * 2 + [(4, 5)])
    values, seed = to_numpy(x), to_numpy(dy)
    stats = values.mean((2, 3)), (values.var((2, 3)) + 1e-5) ** -0.5
    mean, inv_variance = (flow.tensor(each, device=device).float() for each in stats)
    results = flow._C.fuse_layer_norm_grad(
        dy, x, mean, inv_variance, gamma if affine else None, 2, -2, 1e-5
    )
    normal, u = norm(values, axes=2), seed * (to_numpy(gamma) if affine else 1)
    level, slope = (each.mean((2, 3), keepdims=True) for each in (u, u * normal))
    dx = stats[1][..., None, None] * (u - level - normal * slope)
    for result, expected in zip(results, (dx, (seed * normal).sum((0, 1)), seed.sum((0, 1)))):
        assert_close(result, expected)


@pytest.mark.parametrize("width", [7, 768, 5000, 70000])
def test_the_variance_survives_an_offset(device, width):
    x = flow.randn(4, width, device=device) + 1e4
    # The mean itself is a float32, and those are 1e-3 apart here.
    y = flow._C.layer_norm(x, 1, 1, 1e-5)
    np.testing.assert_allclose(to_numpy(y), norm(to_numpy(x)), atol=1.5e-3)
    flat = flow._C.layer_norm(flow.full((2, width), 12345.678, device=device), 1, 1, 1e-5)
    np.testing.assert_allclose(to_numpy(flat), 0, atol=1e-4)


def test_float16_squares_do_not_overflow(device):
    x = (flow.randn(3, 64, device=device) * 1e4).half()
    assert_close(flow._C.rms_norm(x, None, 64), norm(to_numpy(x), centered=False), "float16")


def test_a_nan_fills_its_own_row_and_no_other(device):
    x = flow.randn(3, 40, device=device)
    x[1, 17] = float("nan")
    for y in (flow._C.layer_norm(x, 1, 1, 1e-5), flow._C.rms_norm(x, None, [40])):
        assert np.isnan(to_numpy(y)).sum(1).tolist() == [0, 40, 0]


def test_column_sums_are_accurate_and_repeat_on_any_number_of_threads(device):
    x, gamma, beta = leaf(device, 100000, 8), leaf(device, 8), leaf(device, 8)
    y, dy = flow._C.layer_norm_affine(x, gamma, beta, 1, 1, 1e-5), x.detach() + 3
    runs, threads = [], flow.get_num_threads()
    try:
        for count in (1, 3):
            flow.set_num_threads(count)
            runs += [list(map(to_numpy, flow.autograd.grad(y, (gamma, beta), dy, True)))]
    finally:
        flow.set_num_threads(threads)
    np.testing.assert_array_equal(*runs)
    np.testing.assert_allclose(runs[0][1], to_numpy(dy).sum(0), rtol=1e-6)


@pytest.mark.parametrize("parameter_dtype", [flow.float32, flow.bfloat16], ids=str)
def test_autocast_reads_16_bits_and_returns_float32(device, parameter_dtype):
    x, gamma = leaf(device, 4, 16, dtype=flow.bfloat16), leaf(device, 16, dtype=parameter_dtype)
    norms = [
        lambda x: flow._C.layer_norm_affine(x, gamma, gamma, 1, 1, 1e-5),
        lambda x: flow._C.rms_norm(x, gamma, 16),
        lambda x: flow._C.skip_layer_norm(x, gamma=gamma, skip=x),
        lambda x: flow._C.skip_rms_norm(x, weight=gamma, bias=gamma),
    ]
    for function in norms:
        assert function(x).dtype is flow.bfloat16
        with flow.autocast(device, flow.bfloat16):
            assert len(ops_of(lambda function=function: function(x))) == 1
            y = function(function(x))
        assert y.dtype is flow.float32
        assert [g.dtype for g in flow.autograd.grad(y.sum(), (x, gamma))] == [x.dtype, gamma.dtype]


def test_skip_norms_add_the_skip_once_by_default_and_agree_without_gradients(device):
    x, skip = (leaf(device, 3, 8, dtype=flow.bfloat16) for _ in range(2))
    y = flow._C.skip_layer_norm(x, skip=skip)
    assert_close(y, norm(to_numpy(x) + to_numpy(skip)), "bfloat16")
    with flow.no_grad():
        np.testing.assert_array_equal(to_numpy(flow._C.skip_layer_norm(x, skip=skip)), to_numpy(y))


def test_rms_norm_casts_its_weight(device):
    x, weight = leaf(device, 3, 8), leaf(device, 8, dtype=flow.float64)
    y = flow._C.rms_norm(x, weight, 8)
    assert y.dtype is flow.float32
    assert_close(y, norm(to_numpy(x), to_numpy(weight), epsilon=1e-6, centered=False))


BAD_CALLS = {
    "the same axis": lambda x, v: flow._C.layer_norm(x, 0, 1, 1e-5),
    r"dim must be in \[-2, 1\]": lambda x, v: flow._C.layer_norm(x, 2, 2, 1e-5),
    "layer_norm: expected floats": lambda x, v: flow._C.layer_norm(x.long(), 1, 1, 1e-5),
    "expected a tensor, got list": lambda x, v: flow._C.layer_norm([1.0], 0, 0, 1e-5),
    r"weight must have shape \(3, 4\)": lambda x, v: flow._C.layer_norm_affine(x, v, v, 0, 0, 1e-5),
    "beta must be float32": lambda x, v: flow._C.layer_norm_affine(x, v, v.half(), 1, 1, 1e-5),
    "normalized_shape is required": lambda x, v: flow._C.rms_norm(x, v),
    r"must end in \(3,\)": lambda x, v: flow._C.rms_norm(x, None, 3),
    "at least 2 dims": lambda x, v: flow._C.skip_layer_norm(v),
    "skip must have shape": lambda x, v: flow._C.skip_rms_norm(x, skip=v),
    "like x": lambda x, v: flow._C.skip_layer_norm(x, skip=x.double()),
    "mean must have shape": lambda x, v: flow._C.fuse_layer_norm_grad(x, x, v, v, v, 1, 1, 1e-5),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input(device, message):
    with pytest.raises((flow.ArgumentError, IndexError, TypeError), match=message):
        BAD_CALLS[message](flow.ones(3, 4, device=device), flow.ones(4, device=device))
