"""The edges of the attention kernels: tiles, parts, decoding, and keys that must not leak."""

import numpy as np
import pytest
from harness import assert_close, rounded, to_numpy

import miniflow as flow
from miniflow.base.meta import Meta
from miniflow.ops.fused.attention import attention
from miniflow.ops.fused.attention_definition import DropoutFactors
from miniflow.ops.generator import draw_key

TOP_LEFT, BOTTOM_RIGHT = "causal_from_top_left", "causal_from_bottom_right"


def operands(queries, keys, heads=2, key_heads=2, size=16, value_size=16, batch=2, dtype="float32"):
    """q, k, v and dout."""
    rng = np.random.default_rng(0)
    shapes = [
        (batch, queries, heads, size),
        (batch, keys, key_heads, size),
        (batch, keys, key_heads, value_size),
        (batch, queries, heads, value_size),
    ]
    return [rounded(rng.standard_normal(shape), dtype) for shape in shapes]


def expected(q, k, v, dout, bias=None, mask_type="none", diagonal_offset=0, factors=1.0):
    """out, dq, dk, dv and the scores' gradient."""
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    q, dout = q.transpose(0, 2, 1, 3), dout.transpose(0, 2, 1, 3)
    group = heads // k.shape[2]
    k, v = (x.transpose(0, 2, 1, 3).repeat(group, 1) for x in (k, v))
    scores = q @ k.swapaxes(2, 3) * size**-0.5
    if bias is not None:
        scores = scores + (np.where(bias, 0, -np.inf) if bias.dtype == bool else bias)
    if mask_type != "none":
        diagonal = diagonal_offset + (keys - queries if mask_type == BOTTOM_RIGHT else 0)
        scores = np.where(np.tri(queries, keys, diagonal, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-1e30))
    weights /= np.maximum(weights.sum(3, keepdims=True), 1)
    dweights = dout @ v.swapaxes(2, 3) * factors
    dscores = weights * (dweights - (weights * dweights).sum(3, keepdims=True))
    weights = weights * factors
    out, dq = weights @ v, dscores @ k * size**-0.5
    dk, dv = dscores.swapaxes(2, 3) @ q * size**-0.5, weights.swapaxes(2, 3) @ dout
    dk, dv = (x.reshape(batch, -1, group, *x.shape[2:]).sum(2) for x in (dk, dv))
    return [*(x.transpose(0, 2, 1, 3) for x in (out, dq, dk, dv)), dscores]


def actual(q, k, v, dout, bias=None, dtype="float32", device="cpu", **options):
    """out, dq, dk, dv and, for an additive bias, its gradient."""
    q, k, v, dout = (flow.tensor(x).to(device, getattr(flow, dtype)) for x in (q, k, v, dout))
    leaves = [q, k, v]
    if bias is not None:
        bias = flow.tensor(bias, device=device)
        if bias.is_floating_point():
            bias = bias.to(q.dtype)
            leaves.append(bias)
    for leaf in leaves:
        leaf.requires_grad_()
    out = attention(q, k, v, bias=bias, **options)
    return [to_numpy(x) for x in (out, *flow.autograd.grad(out, leaves, dout))]


def assert_all_close(results, references, dtype="float32"):
    for name, result, reference in zip(("out", "dq", "dk", "dv", "dbias"), results, references):
        summed = tuple(i for i in range(4) if result.shape[i] < reference.shape[i])
        assert_close(result, reference.sum(summed, keepdims=True), dtype, 3, name)


@pytest.mark.parametrize("mask_type", ["none", TOP_LEFT, BOTTOM_RIGHT])
@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, 1), (1, 131), (2, 128), (31, 129), (32, 32), (33, 127), (64, 257), (65, 17), (130, 129)],
)
def test_lengths_around_a_tile(device, queries, keys, mask_type):
    arrays = operands(queries, keys, heads=4, size=20, value_size=33)
    for offset in (0, 37):
        options = {"mask_type": mask_type, "diagonal_offset": offset}
        assert_all_close(actual(*arrays, device=device, **options), expected(*arrays, **options))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("size", "value_size"), [(1, 256), (256, 1), (15, 17), (64, 80)])
@pytest.mark.parametrize("queries", [1, 70])
def test_head_sizes(queries, size, value_size, dtype):
    arrays = operands(queries, 140, 7, 1, size, value_size, batch=1, dtype=dtype)
    results = actual(*arrays, dtype=dtype, mask_type=BOTTOM_RIGHT)
    assert_all_close(results, expected(*arrays, mask_type=BOTTOM_RIGHT), dtype)


@pytest.mark.parametrize("mask_type", ["none", TOP_LEFT])
def test_a_long_sequence_is_shared_between_tasks(mask_type):
    arrays = operands(790, 600, key_heads=1, batch=1)
    assert_all_close(actual(*arrays, mask_type=mask_type), expected(*arrays, mask_type=mask_type))


@pytest.mark.parametrize("broadcast", [(), (0,), (1,), (2,), (3,), (0, 1), (0, 1, 2)])
def test_bias_gradients_sum_over_broadcast_axes(device, broadcast):
    arrays = operands(520, 131, size=4, value_size=4)
    shape = [1 if axis in broadcast else size for axis, size in enumerate((2, 2, 520, 131))]
    bias = np.random.default_rng(1).standard_normal(shape)
    assert_all_close(actual(*arrays, bias, "float64", device), expected(*arrays, bias), "float64")


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (75, 210)])
def test_dropout_follows_the_shared_rule(queries, keys):
    arrays = operands(queries, keys, heads=4)
    meta = Meta((2, 4, queries, keys), flow.float64, flow.device("cpu"))
    factors = to_numpy(DropoutFactors(meta)(draw_key(), 0.3))
    flow.manual_seed(0)
    assert_all_close(actual(*arrays, dropout_p=0.3), expected(*arrays, factors=factors))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "size", "dtype"),
    [
        (1, 150, 16, "float32"),
        (40, 150, 16, "float32"),
        (40, 150, 200, "float64"),
        (3, 700, 64, "float16"),
        (70, 150, 64, "float16"),
    ],
)
def test_keys_that_a_bias_hides_never_leak(device, queries, keys, size, dtype, additive, poison):
    q, k, v, dout = operands(queries, keys, 4, 2, size, size, dtype=dtype)
    visible = np.random.default_rng(1).random((2, 4, queries, keys)) < 0.7
    visible[..., ::7] = visible[0, 1, 0] = False
    bias = np.where(visible, 0, -np.inf) if additive else visible
    references = expected(q, k, v, dout, bias)
    k[:, ::7] = v[:, ::7] = poison
    assert_all_close(actual(q, k, v, dout, bias, dtype, device), references, dtype)


@pytest.mark.parametrize("hidden_by", ["bool", "additive", "causal"])
def test_keys_that_no_query_sees_stay_out_of_differentiable_gradients(hidden_by):
    q, k, v, dout = operands(4, 6)
    seen = (np.arange(6) < 4).reshape(1, 1, 1, 6)
    bias = {"bool": seen, "additive": np.where(seen, 0, -np.inf), "causal": None}[hidden_by]
    mask_type = TOP_LEFT if bias is None else "none"
    references = expected(q, k, v, dout, bias, mask_type)
    k[:, 4:] = v[:, 4:] = np.nan
    leaves = [flow.tensor(x).requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, bias=None if bias is None else flow.tensor(bias), mask_type=mask_type)
    gradients = flow.autograd.grad(out, leaves, flow.tensor(dout), create_graph=True)
    assert_all_close([to_numpy(x) for x in (out, *gradients)], references, "float64")


SIZES_AND_DTYPES = [(16, "float32"), (64, "float16"), (128, "float16"), (160, "float16")]


@pytest.mark.parametrize("dropout_p", [0, 0.3])
@pytest.mark.parametrize(("size", "dtype"), SIZES_AND_DTYPES)
def test_keys_that_a_causal_mask_hides_never_leak(device, size, dtype, dropout_p):
    """As when a prompt attends to a cache whose later rows have never been written."""
    q, k, v, dout = operands(85, 300, 4, 2, size, size, dtype=dtype)
    meta = Meta((2, 4, 85, 300), flow.float64, flow.device("cpu"))
    factors = to_numpy(DropoutFactors(meta)(draw_key(), float(dropout_p)))
    options = {"mask_type": TOP_LEFT, "diagonal_offset": 5}
    references = expected(q, k[:, :90], v[:, :90], dout, factors=factors[..., :90], **options)
    k[:, 90:] = v[:, 90:] = np.nan
    flow.manual_seed(0)
    out, dq, dk, dv = actual(q, k, v, dout, None, dtype, device, dropout_p=dropout_p, **options)
    assert_all_close([out, dq, dk[:, :90], dv[:, :90]], references, dtype)
    assert not dk[:, 90:].any() and not dv[:, 90:].any()


@pytest.mark.parametrize(("size", "dtype"), SIZES_AND_DTYPES)
def test_a_nan_reaches_just_the_queries_that_see_it(device, size, dtype):
    q, k, v, dout = operands(120, 120, size=size, value_size=size, dtype=dtype)
    references = expected(q, k, v, dout, mask_type=TOP_LEFT)
    k[0, 101] = v[1, 101] = np.nan
    results = actual(q, k, v, dout, None, dtype, device, mask_type=TOP_LEFT)
    for result, reference in zip(results[:2], references):
        assert_close(result[:, :101], reference[:, :101], dtype, 1 if dtype == "float32" else 3)
        assert np.isnan(result[:, 101:]).all()


@pytest.mark.parametrize("keys", [30, 700])
def test_a_bias_does_not_hide_a_query_that_is_nan(device, keys):
    q, k, v, dout = operands(3, keys)
    q[0, 1] = np.nan
    out, dq, dk, *_ = actual(q, k, v, dout, np.zeros((1, 1, 3, keys)), device=device)
    for result in (out, dq):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(q))
    assert np.isnan(dk[0]).all() and np.isfinite(dk[1]).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_scores_far_apart(device, queries):
    q, k, v, dout = operands(queries, 200)
    bias = np.linspace(-3e4, 3e4, 200).round().reshape(1, 1, 1, 200)
    for signed in (bias, -bias):
        results = actual(q, k, v, dout, signed, device=device)
        assert_all_close(results[:1], expected(q, k, v, dout, signed))


@pytest.mark.parametrize("mask_type", ["none", TOP_LEFT])
@pytest.mark.parametrize("huge", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize(("queries", "keys"), [(70, 150), (2, 530)])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_row_that_is_all_padding_has_the_gradients_of_plain_code(
    device, lazy, queries, keys, huge, mask_type
):
    arrays = [x.round() for x in operands(queries, keys)]  # so that the scores round alike
    q, k, v, dout = (flow.tensor(x, device=device).float().requires_grad_() for x in arrays)
    bias = flow.zeros(2, 1, queries, keys, device=device)
    bias[0, :, :40], bias[1, :, :, 100:] = float(huge), float(huge)
    bias.requires_grad_()

    def plain(q, k, v, bias):
        scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) / 4 + bias
        if mask_type == TOP_LEFT:
            later = flow.ones(queries, keys, device=device).triu(1).bool()
            scores = scores.masked_fill(later, -np.inf)
        return (scores.softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    def eager(q, k, v, bias):
        return attention(q, k, v, bias=bias, mask_type=mask_type)

    leaves = q, k, v, bias
    results, references = (
        [to_numpy(x) for x in (out, *flow.autograd.grad(out, leaves, dout))]
        for out in ((flow.compile(plain) if lazy else eager)(*leaves), plain(*leaves))
    )
    assert_all_close(results, references)
