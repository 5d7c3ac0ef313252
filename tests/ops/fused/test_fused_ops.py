"""GELU-mul, bias add and their siblings: the mistakes that are easy to make, and bad input."""

import numpy as np
import pytest
import references
from harness import assert_close, to_numpy
from launches import launched

import miniflow as flow
from miniflow import _C

DTYPES = ["float32", "bfloat16", "float16"]


def leaves(device, *shapes, dtype="float32"):
    return [
        flow.randn(shape, device=device).to(getattr(flow, dtype)).requires_grad_()
        for shape in shapes
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 4096, 4097, 70001])
def test_gelu_mul_gives_both_gradients_from_one_kernel(device, dtype, size):
    """With dy unlike the multiplier, so that a mix-up of the two shows."""
    x, multiplier, dy = leaves(device, size, size, size, dtype=dtype)
    y = _C.fused_fast_gelu_mul(x, multiplier)
    with launched() as steps:
        gradients = flow.autograd.grad(y, [x, multiplier], dy.detach())
    assert {op for op, _ in steps} == {"fused_fast_gelu_mul_grad"}
    assert len(steps) == 1 or size == 70001  # a GPU takes a long tensor's odd end separately
    expected = references.fused_fast_gelu_mul_grad(*map(to_numpy, (dy, x, multiplier)))
    for gradient, wanted in zip(gradients, expected):
        assert_close(gradient, wanted, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", [_C.fused_fast_gelu_mul, _C.fused_silu_mul])
@pytest.mark.parametrize("create_graph", [False, True])
def test_gates_saturate_without_nan(device, dtype, gate, create_graph):
    values = [100.0, -100.0, 41.0, -41.0, 32768.0, -32768.0]
    x = flow.tensor(values, device=device).to(getattr(flow, dtype)).requires_grad_()
    multiplier = flow.ones(6, dtype=x.dtype, device=device, requires_grad=True)
    y = gate(x, multiplier)
    dx, d_multiplier = flow.autograd.grad(y.sum(), [x, multiplier], create_graph=create_graph)
    for result, expected in ((y, values), (d_multiplier, values), (dx, np.sign(values))):
        np.testing.assert_allclose(to_numpy(result), np.maximum(expected, 0), atol=1e-12)


def test_gelu_mul_has_pytorchs_cubic_coefficient():
    x = flow.tensor([1.5, -2.0], dtype=flow.float64)
    y = _C.fused_fast_gelu_mul(x, x * 0 + 1)
    np.testing.assert_allclose(y.numpy(), references.fast_gelu(x.numpy()), rtol=1e-13)


def test_silu_mul_and_bias_gelu_write_each_gradient_once(device):
    x, multiplier, dy, bias = leaves(device, (5, 8), (5, 8), (5, 8), 8)
    gated, biased = _C.fused_silu_mul(x, multiplier), _C.fused_bias_add_gelu(x, bias, axis=-1)
    with launched() as steps:
        flow.autograd.grad(gated, [x, multiplier], dy.detach())
        flow.autograd.grad(biased, [x, bias], dy.detach())
    assert [op for op, _ in steps] == ["fused_silu_mul_grad", "fused_bias_add_gelu_grad", "sum"]


def test_bias_add_is_one_elementwise_launch_that_saves_nothing(device):
    x, bias = leaves(device, (2, 3, 4, 5), 3)
    with launched() as steps:
        y = _C.bias_add(x, bias)
        _C.bias_add(x[:0], bias)
    assert len(steps) == 1 and steps[0][1].startswith("elementwise")
    assert not y.grad_fn.saved


@pytest.mark.parametrize("op", [_C.bias_add, _C.fused_bias_add_gelu])
def test_the_bias_of_a_vector_gets_a_whole_gradient_of_its_own(device, op):
    x, bias, dy = leaves(device, 5, 5, 5)
    op(x, bias, axis=0).backward(dy.detach())
    assert bias.grad.tolist() == x.grad.tolist()
    assert bias.grad.data_ptr() != x.grad.data_ptr()


def test_under_autocast_the_others_follow_x(device):
    (x,), (bias, other) = (
        leaves(device, (4, 8), dtype="bfloat16"),
        leaves(device, 8, (4, 8)),
    )
    with flow.autocast(device, flow.bfloat16):
        narrow = [
            _C.bias_add(x, bias),
            _C.fused_bias_add_gelu(x, bias, axis=1),
            _C.fused_fast_gelu_mul(x, other),
            _C.fused_silu_mul(x, other),
            _C.fused_glu(other, other, activation="silu"),
            _C.fused_matmul_bias(other, other, bias[:4], other[:, :4]),
            _C.fused_matmul_bias(other, other, bias[:4], other[:, :4], alpha=2.0),
        ]
        assert _C.bias_add(other, bias).dtype is flow.float32
    assert {y.dtype for y in narrow} == {flow.bfloat16}
    sum(y.sum() for y in narrow).backward()
    assert bias.grad.dtype is other.grad.dtype is flow.float32


def test_bias_add_dropout_keeps_its_mask_for_backward(device):
    a, b = leaves(device, (200, 50), 50)
    seeded = [flow.Generator().manual_seed(3) for _ in range(2)]
    y, again = (_C.fused_bias_add_dropout(a, b, p=0.25, axis=1, generator=g) for g in seeded)
    keep = to_numpy(y) != 0
    assert abs(keep.mean() - 0.75) < 0.02 and y.tolist() == again.tolist()
    arrays = to_numpy(a), to_numpy(b)
    assert_close(y, references.fused_bias_add_dropout(*arrays, p=0.25, axis=1, keep=keep))
    y.sum().backward()
    assert_close(b.grad, keep.sum(0) / 0.75)


def test_the_triangular_softmax_returns_its_weights_with_and_without_dropout(device):
    (a,) = leaves(device, (4, 40, 40))
    options = {"p": 0.5, "diagonal": 0, "tril_scale_value": 0.5, "tril_fill_value": -1e9}
    results = _C.fused_scale_tril_softmax_mask_scale(a, **options)
    keep = to_numpy(results[0]) != 0
    assert abs(keep.sum() / (4 * 820) - 0.5) < 0.04
    expected = references.fused_scale_tril_softmax_mask_scale(to_numpy(a), **options, keep=keep)
    for result, wanted in zip(results, expected):
        assert_close(result, wanted)


def test_glu_takes_an_odd_input_width(device):
    x, w = leaves(device, (2, 3), (4, 3))
    assert_close(_C.fused_glu(x, w), references.fused_glu(to_numpy(x), to_numpy(w)))


X, ROW, W = flow.ones(2, 3), flow.ones(3), flow.ones(4, 3)
TRIL = {"diagonal": 0, "tril_scale_value": 1.0}


@pytest.mark.parametrize(
    ("name", "operands", "options", "error", "message"),
    [
        ("fused_fast_gelu_mul", (X, ROW), {}, ValueError, "one shape and dtype"),
        ("fused_fast_gelu_mul", (X, X.half()), {}, ValueError, "one shape and dtype"),
        ("fused_fast_gelu_mul", (X, 2.0), {}, ValueError, "one shape and dtype"),
        ("fused_fast_gelu_mul", (X.int(), X.int()), {}, ValueError, "expected floats"),
        ("fused_fast_gelu_mul_grad", (ROW, X, X), {}, ValueError, "one shape and dtype"),
        ("fused_silu_mul", (X, None), {}, TypeError, "got None"),
        ("bias_add", (X, ROW.double()), {}, ValueError, "must be miniflow.float32"),
        ("bias_add", (X.half(), ROW), {}, ValueError, "must be miniflow.float16"),
        ("bias_add", (X, ROW[:1]), {}, ValueError, r"must be \[3\], got \[1\]"),
        ("bias_add", (X, ROW[None]), {}, ValueError, r"must be \[3\]"),
        ("bias_add", (X, ROW), {"axis": 2}, IndexError, "axis 2"),
        ("bias_add", (X, ROW), {"axis": -3}, IndexError, "axis -3"),
        ("bias_add", (X[0, 0], ROW), {"axis": 0}, IndexError, "axis 0"),
        ("bias_add", (X, 1.0), {}, TypeError, "expected tensors"),
        ("fused_bias_add_gelu", (X.int(), ROW.int()), {"axis": 1}, ValueError, "expected floats"),
        ("fused_bias_add_dropout", (X, ROW), {"axis": 1, "p": 1.5}, ValueError, "probability"),
        ("fused_glu", (X, W), {"activation": "tanh"}, ValueError, "activation must be"),
        ("fused_glu", (X, W[:3]), {}, ValueError, "even row count"),
        ("fused_glu", (ROW, W), {}, ValueError, "at least 2 dims"),
        ("fused_glu", (X, W, ROW), {}, ValueError, r"a bias \[n\]"),
        ("fused_glu", (X, W, W[:, 0], W), {}, ValueError, "expected c exactly"),
        ("fused_glu", (X, W, None, W[:2]), {}, ValueError, "shaped like w"),
        ("fused_matmul_bias", (X, W.t(), ROW), {}, ValueError, r"a weight \[n, k\]"),
        ("fused_matmul_bias", (X, X, X[:, 0].half()), {}, ValueError, "one floating dtype"),
        ("fused_matmul_bias", (X, X, X[:, 0], X), {}, ValueError, "_add_to_output must be"),
        ("fused_matmul_bias", (X, X, None), {}, TypeError, "bias must be a tensor"),
        ("fused_scale_mask_softmax", (X, X), {}, ValueError, "must be bool"),
        ("fused_scale_mask_softmax", (X, X[:, :1] > 0), {}, ValueError, "in whole rows"),
        ("fused_scale_mask_softmax", (ROW, X > 0), {}, ValueError, "must broadcast"),
        ("fused_scale_tril_softmax_mask_scale", (ROW,), TRIL, ValueError, "2 or more dims"),
        ("fused_scale_tril_softmax_mask_scale", (X,), TRIL | {"p": -1}, ValueError, "probability"),
    ],
)
def test_bad_input(name, operands, options, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(_C, name)(*operands, **options)
