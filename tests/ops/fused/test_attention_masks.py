"""Masks whose blocks are skipped, and the window, cap and sinks, against attention written out."""

import numpy as np
import pytest
from graphs import op_names
from harness import assert_close, assert_close_in_norm, rounded, to_numpy

import miniflow as flow
from miniflow.nn import functional as F
from miniflow.ops.fused.attention import BlockMap, attention

SEEN, HIDDEN, ADDED = 1, 2, 4
LOWEST = float(np.finfo(np.float32).min)
# On a GPU: the general kernels, and Hopper's at each of their widths.
KERNELS = [("float32", 24), ("bfloat16", 64), ("float16", 128)]


def draw(dtype, queries, keys, size, batch=2, heads=2, key_heads=1):
    """q, k, v and dout, as [batch, head, row, column]."""
    rng = np.random.default_rng(queries)
    rows = [(heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)]
    return [rounded(rng.standard_normal((batch, *shape, size)), dtype) for shape in rows]


def written_out(q, k, v, attn_mask=None, is_causal=False, window=None, softcap=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * q.shape[3] ** -0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = flow.arange(k.shape[2]) - flow.arange(q.shape[2])[:, None]
    hidden = (ahead > 0) & is_causal | (ahead.abs() >= (window or 10**9))
    if attn_mask is not None and attn_mask.is_floating_point():
        scores = scores + attn_mask
    elif attn_mask is not None:
        hidden = hidden | ~attn_mask
    scores = scores.masked_fill(hidden, -np.inf)
    blind = (scores == -np.inf).all(3, keepdim=True)
    extra = flow.tensor(-np.inf) if sinks is None else sinks.view(-1, 1, 1)
    scores = flow.cat([scores, flow.where(blind, 0, extra).double()], 3)
    return scores.softmax(3)[..., :-1] @ v


def fused(*tensors, **options):
    return F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)


def results(function, arrays, dtype, device, learned=(), **options):
    """The result, then the gradients of q, k, v and the `learned` options."""
    *leaves, dout = (flow.tensor(x).to(device, getattr(flow, dtype)) for x in arrays)
    for name, value in options.items():
        if isinstance(value, np.ndarray):
            x = flow.tensor(value, device=device)
            wide = flow.float64 if dtype == "float64" else flow.float32
            options[name] = x.to(wide) if x.is_floating_point() else x
    leaves = [x.requires_grad_() for x in (*leaves, *(options[name] for name in learned))]
    out = function(*leaves[:3], **options)
    return [to_numpy(x) for x in (out, *flow.autograd.grad(out, leaves, dout))]


def assert_same(found, references, dtype):
    """Backward sums dout * out from the rounded result, as the op table explains. That shows in the
    gradients of the queries that see few keys, but hardly in the norm."""
    for number, (result, reference) in enumerate(zip(found, references, strict=True)):
        assert_close(result, reference, dtype, 8 if number else 3, f"result {number}")
        assert_close_in_norm(flow.tensor(result), reference, dtype, 3, f"result {number}")


def compare(arrays, dtype, device, **options):
    references = results(written_out, arrays, "float64", "cpu", **options)
    assert_same(results(fused, arrays, dtype, device, **options), references, dtype)


def documents(i, j):
    numbers = np.searchsorted([70, 75, 300, 430], np.arange(max(i.size, j.size)), "right")
    return (numbers[i] == numbers[j]) & (j <= i)


MASKS = {
    "padding": lambda i, j: j < np.array([130, 257]).reshape(2, 1, 1, 1),
    "left_padding": lambda i, j: (j >= np.array([200, 3]).reshape(2, 1, 1, 1)) & (j <= i),
    "window": lambda i, j: (j <= i) & (i - j < 100),
    "documents": documents,
    "prefix": lambda i, j: (j <= i) | (j < 150),
    "global_and_local": lambda i, j: (i < 3) | (j < 3) | (abs(i - j) < 20),
    "by_head": lambda i, j: (i // 64 + j // 64 + np.arange(2).reshape(2, 1, 1)) % 3 == 0,
    "queries_only": lambda i, j: i % 200 < 100,
    "scattered": lambda i, j: (7 * i + 3 * j) % 11 < 4,
}


def mask_of(name, queries, keys):
    return MASKS[name](np.arange(queries)[:, None], np.arange(keys))


@pytest.mark.parametrize(("dtype", "size"), KERNELS)
@pytest.mark.parametrize("hidden", [False, -np.inf], ids=["bool", "additive"])
@pytest.mark.parametrize("name", MASKS)
def test_masks(device, name, hidden, dtype, size):
    seen = mask_of(name, 450, 471)
    mask = seen if hidden is False else np.where(seen, 0, hidden)
    compare(draw(dtype, 450, 471, size), dtype, device, attn_mask=mask)


@pytest.mark.parametrize(("batch", "heads", "key_heads"), [(1, 3, 1), (9, 12, 3)])
def test_a_few_long_groups_are_shared_out(device, batch, heads, key_heads):
    arrays = draw("bfloat16", 520, 520, 40, batch, heads, key_heads)
    compare(arrays, "bfloat16", device, is_causal=True)


@pytest.mark.parametrize(("dtype", "size"), KERNELS[:2])
def test_gaps_longer_than_a_kernel_looks_ahead(device, dtype, size):
    for queries, keys in [(130, 4500), (4500, 130)]:
        i, j = np.arange(queries)[:, None], np.arange(keys)
        seen = (np.minimum(i, j) < 2) & (np.maximum(i, j) < 1200) | (np.maximum(i, j) > 4400)
        compare(draw(dtype, queries, keys, size, 1, 1), dtype, device, attn_mask=seen)


@pytest.mark.parametrize(("dtype", "size"), KERNELS[:2])
@pytest.mark.parametrize("hidden", [-1e4, LOWEST])
def test_a_very_negative_bias_is_skipped_as_a_hidden_key_is(device, hidden, dtype, size):
    q, k, v, dout = draw(dtype, 200, 300, size)
    seen = mask_of("padding", 200, 300)
    references = results(written_out, (q, k, v, dout), "float64", "cpu", attn_mask=seen)
    k[:, :, 260:] = v[:, :, 260:] = np.nan
    found = results(fused, (q, k, v, dout), dtype, device, attn_mask=np.where(seen, 0, hidden))
    assert_same(found, references, dtype)


@pytest.mark.parametrize(("dtype", "size"), KERNELS[:2])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window": 30}])
def test_very_negative_biases_count_where_a_query_sees_no_other(device, options, dtype, size):
    seen = np.arange(200) >= 140
    seen = seen if options else seen & (np.arange(200)[:, None] % 70 > 0)
    compare(
        draw(dtype, 200, 200, size), dtype, device, **options, attn_mask=np.where(seen, 0, LOWEST)
    )


def test_the_map_tells_each_kind_of_block(device):
    bias = flow.zeros(1, 1, 130, 200, device=device)
    bias[..., 64:128], bias[..., :64, 130], bias[..., 70, 5] = -np.inf, LOWEST, 0.5
    kinds = [[SEEN, HIDDEN, SEEN | HIDDEN, SEEN], [SEEN | ADDED, HIDDEN, SEEN, SEEN]]
    assert BlockMap(True)(bias)[0][0, 0].tolist() == [*kinds, [SEEN, HIDDEN, SEEN, SEEN]]
    assert BlockMap(False)(bias)[0][0, 0, 0, 2].item() == SEEN | ADDED


def test_layers_share_one_map_which_follows_the_mask(device):
    def layers(x, lengths):
        for _ in range(3):
            padding = flow.arange(150, device=device) >= lengths
            x = fused(x, x, x, ~padding.view(2, 1, 1, 150))
        return x

    compiled, x = flow.nn.Graph.trace(layers), flow.randn(2, 2, 150, 8, device=device)
    for lengths in ([150, 7], [64, 129], [1, 150]):
        lengths = flow.tensor(lengths, device=device)[:, None]
        assert_close(compiled(x, lengths), to_numpy(layers(x, lengths)), "float32")
    assert op_names(compiled).count("block_map") == 1


OPTIONS = {
    "window": {"window": 70},
    "causal_window": {"window": 150, "is_causal": True},
    "window_of_one": {"window": 1},
    "cap": {"softcap": 2.0, "is_causal": True},
    "sinks": {"sinks": np.array([1.5, -1.0]), "learned": ["sinks"]},
    "all": {
        "window": 200,
        "softcap": 3.0,
        "sinks": np.array([0.5, -np.inf]),
        "learned": ["sinks", "attn_mask"],
    },
}


@pytest.mark.parametrize(("dtype", "size"), [*KERNELS, ("float64", 8), ("float32", 300)])
@pytest.mark.parametrize(("queries", "keys"), [(330, 300), (1, 600)])
@pytest.mark.parametrize("name", OPTIONS)
def test_options(device, name, queries, keys, dtype, size):
    options = dict(OPTIONS[name])
    if name == "all":
        bias = rounded(np.random.default_rng(0).standard_normal((2, queries, keys)), "float32")
        options["attn_mask"] = np.where(mask_of("prefix", queries, keys), bias, -np.inf)
    compare(draw(dtype, queries, keys, size), dtype, device, **options)


@pytest.mark.parametrize(("dtype", "size"), KERNELS)
def test_dropout_under_a_mask_with_every_option_is_that_of_the_definition(device, dtype, size):
    def run(dtype, device, create_graph):
        *leaves, dout = (flow.tensor(x).to(device, dtype) for x in arrays)
        leaves = [x.requires_grad_() for x in (*leaves, flow.tensor([0.0, 2.0], device=device))]
        options = {"window": 90, "softcap": 4.0, "sinks": leaves[3], "dropout_p": 0.25}
        flow.manual_seed(0)
        out = fused(*leaves[:3], flow.tensor(mask_of("documents", 320, 320)).to(device), **options)
        gradients = flow.autograd.grad(out, leaves, dout, create_graph=create_graph)
        return [to_numpy(x) for x in (out, *gradients)]

    arrays = draw(dtype, 320, 320, size)
    references = run(flow.float64, "cpu", create_graph=True)
    assert_same(run(getattr(flow, dtype), device, False), references, dtype)


@pytest.mark.parametrize(("dtype", "size"), KERNELS[:2])
@pytest.mark.parametrize("queries", [1, 5, 100])
def test_a_window_follows_a_mask_from_the_bottom_right(device, queries, dtype, size):
    def decode(q, k, v, attn_mask, sinks):
        rows = (x.transpose(1, 2) for x in (q, k, v))
        out = attention(*rows, mask_type="causal_from_bottom_right", window=400, sinks=sinks)
        return out.transpose(1, 2)

    q, k, v, dout = draw(dtype, queries, 700, size)
    behind = np.arange(700 - queries, 700)[:, None] - np.arange(700)
    options = {"attn_mask": (behind >= 0) & (behind < 400), "sinks": np.array([4.0, 0.0])}
    references = results(written_out, (q, k, v, dout), "float64", "cpu", **options)
    k[:, :, : 301 - queries] = v[:, :, : 301 - queries] = np.nan
    found = results(decode, (q, k, v, dout), dtype, device, **options)
    assert_same(found, references, dtype)


def test_a_bias_for_a_whole_row_matters_beside_a_sink(device):
    options = {"attn_mask": np.linspace(-2, 2, 70)[:, None], "sinks": np.array([3.0, 1.0])}
    compare(draw("float32", 70, 90, 8), "float32", device, learned=["attn_mask"], **options)


def test_wide_heads_follow_autocast_and_the_layout_of_the_query(device):
    q = flow.randn(2, 9, 3, 320, device=device).transpose(1, 2)
    with flow.autocast(flow.device(device).type, dtype=flow.bfloat16):
        out = fused(q, q, q)
    assert out.dtype is flow.bfloat16 and out.stride() == q.stride()
    assert fused(q.contiguous(), q, q).is_contiguous()


def test_wide_heads_are_checked_as_others_are(device):
    x = flow.zeros(1, 8, 1, 300, device=device)
    with pytest.raises(flow.ArgumentError, match="one head size"):
        attention(x, x[..., 1:], x)
    with pytest.raises(flow.ArgumentError, match=r"key length .* got 9"):
        attention(x, x, x, key_lengths=flow.tensor([9], dtype=flow.int32, device=device)).cpu()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be an int >= 1"),
        ({"window": 2.0}, "window must be an int >= 1"),
        ({"softcap": 0}, "softcap must be above 0"),
        ({"softcap": float("nan")}, "softcap must be above 0"),
        ({"sinks": flow.zeros(3)}, "a sink for each of 2 heads, got 3"),
        ({"sinks": flow.zeros(1, 2)}, "a floating vector"),
        ({"sinks": flow.zeros(2, dtype=flow.int64)}, "a floating vector"),
    ],
)
def test_bad_options_raise(options, message):
    x = flow.zeros(1, 2, 5, 8)
    with pytest.raises(flow.ArgumentError, match=message):
        fused(x, x, x, **options)
