"""What the op table cannot say about attention: dropout, faults, and what must never be read."""

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow.ops.fused.attention import attention
from miniflow.ops.fused.attention_definition import DropoutFactors


def operands(device, dtype, *shapes):
    """Exact in every floating dtype, and the same on every device."""
    rng = np.random.default_rng(0)
    arrays = (rng.integers(-64, 65, shape) / 32 for shape in shapes)
    return [flow.tensor(x, device=device).to(getattr(flow, dtype)).requires_grad_() for x in arrays]


def run(q, k, v, dout, *bias, create_graph=False, **options):
    flow.manual_seed(1)
    out = attention(q, k, v, bias=bias[0] if bias else None, **options)
    return [out, *flow.autograd.grad(out, (q, k, v, *bias), dout, create_graph=create_graph)]


def int32(device, *values):
    return flow.tensor(values, dtype=flow.int32, device=device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("size", "with_bias"), [(64, False), (128, False), (24, True)])
def test_dropout_draws_the_same_mask_in_every_kernel(device, dtype, size, with_bias):
    queries, keys = (2, 150, 2, size), (2, 141, 1, size)
    shapes = [queries, keys, keys, queries, *[(1, 2, 150, 141)] * with_bias]
    options = {"dropout_p": 0.3, "mask_type": "causal_from_top_left", "diagonal_offset": 20}
    # With create_graph, the gradients are those of the op's plain definition.
    expected = run(*operands("cpu", "float64", *shapes), create_graph=True, **options)
    for result, exact in zip(run(*operands(device, dtype, *shapes), **options), expected):
        assert_close(result, to_numpy(exact), dtype, roundings=6)


@pytest.mark.parametrize("p", [0.001, 0.2, 1.0])
def test_dropout_drops_a_share_p_with_no_pattern(device, p):
    meta = flow.empty(4, 4, 256, 256, device=device)._meta
    dropped = to_numpy(DropoutFactors(meta)(7, p)) == 0
    assert abs(dropped.mean() - p) <= 4 * np.sqrt(p * (1 - p) / dropped.size)
    for axis, distance in [(0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 8), (3, 16)]:
        both = dropped & np.roll(dropped, distance, axis)
        assert abs(both.mean() - p * p) <= 4 * p / np.sqrt(dropped.size)


def test_dropping_everything_gives_zeros(device):
    for result in run(*operands(device, "bfloat16", *[(1, 40, 2, 64)] * 4), dropout_p=1.0):
        assert not to_numpy(result).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_unused_part_of_a_cache_is_never_read(device, dtype):
    q, k, v, dout = operands(device, dtype, (1, 3, 2, 64), *[(1, 70, 2, 64)] * 2, (1, 3, 2, 64))
    options = {"mask_type": "causal_from_bottom_right"}
    unused = flow.full((1, 600, 2, 64), float("nan"), dtype=q.dtype, device=device)
    caches = [flow.cat([x, unused], 1) for x in (k, v)]
    out, dq, dk, dv = run(q, *caches, dout, key_lengths=int32(device, 70), **options)
    for result, expected in zip((out, dq, dk[:, :70], dv[:, :70]), run(q, k, v, dout, **options)):
        assert_close(result, to_numpy(expected), dtype, roundings=3)
    assert not to_numpy(dk[:, 70:]).any() and not to_numpy(dv[:, 70:]).any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_nan_is_not_hidden(device, dtype):
    q, k, v = (x.detach() for x in operands(device, dtype, *[(1, 40, 1, 64)] * 3))
    q[0, 5, 0, 0] = float("nan")
    rows = np.isnan(to_numpy(attention(q, k, v))).any((0, 2, 3))
    assert np.flatnonzero(rows).tolist() == [5]


def test_the_most_negative_bias_hides_a_key(device):
    q, k, v = operands(device, "bfloat16", *[(1, 80, 1, 32)] * 3)
    seen = flow.arange(80, device=device).view(1, 1, 1, 80) >= 70
    bias = flow.where(seen, 0.0, float(np.finfo(np.float32).min))
    assert_close(attention(q, k, v, bias=bias), to_numpy(attention(q, k, v, bias=seen)), "bfloat16")


@pytest.mark.parametrize("with_bias", [False, True])
def test_deterministic_gradients_repeat_exactly(device, with_bias):
    shapes = [*[(4, 200, 3, 64)] * 4, *[(1, 1, 1, 200)] * with_bias]
    tensors = operands(device, "bfloat16", *shapes)
    unordered = run(*tensors)
    flow.use_deterministic_algorithms(True)
    try:
        first, second = run(*tensors), run(*tensors)
    finally:
        flow.use_deterministic_algorithms(False)
    for a, b, c in zip(first, second, unordered):
        np.testing.assert_array_equal(to_numpy(a), to_numpy(b))
        assert_close(a, to_numpy(c), "bfloat16")


@pytest.mark.parametrize(
    ("starts", "lengths", "message"),
    [
        ((0, 5, 3), None, "sequence 1"),
        ((-1, 2, 4), None, "sequence 0"),
        ((0, 5, 9), None, "sequence 1"),
        ((0, 7, 8), None, "sequence 0"),
        ((0, 4, 8), (5, 4), "key length .* got 5"),
        ((0, 4, 8), (4, -1), "key length .* got -1"),
    ],
)
def test_bad_starts_and_lengths_raise(device, starts, lengths, message):
    (x,) = operands(device, "float32", (1, 8, 1, 4))
    starts, lengths = int32(device, *starts), lengths and int32(device, *lengths)
    sequences = {"query_starts": starts, "key_starts": starts, "key_lengths": lengths}
    with pytest.raises(flow.ArgumentError, match=message):
        attention(x, x, x, **sequences, max_query_length=6, max_key_length=6).cpu()
    assert np.isfinite(to_numpy(attention(x, x, x))).all()


@pytest.mark.parametrize(
    ("key_shape", "options", "message"),
    [
        ((2, 3, 4, 7), {}, "one head size"),
        ((1, 3, 4, 8), {}, "batch sizes"),
        ((2, 3, 3, 8), {}, "must divide"),
        ((2, 3, 4, 8), {"bias": flow.zeros(1, 1, 5, 2)}, "must broadcast"),
        ((2, 3, 4, 8), {"mask_type": "upper"}, "one of"),
        ((2, 3, 4, 8), {"diagonal_offset": -1}, "offset"),
        ((2, 3, 4, 8), {"dropout_p": 1.5}, "dropout_p"),
        ((2, 3, 4, 8), {"key_lengths": flow.tensor([1, 2])}, "int32"),
        ((2, 3, 4, 8), {"key_starts": int32("cpu", 0, 1)}, "both starts"),
    ],
)
def test_bad_arguments_raise(key_shape, options, message):
    key = flow.zeros(key_shape)
    with pytest.raises(flow.ArgumentError, match=f"attention: .*{message}"):
        attention(flow.zeros(2, 5, 4, 8), key, key, **options)
