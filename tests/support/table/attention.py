"""The attention op itself, at the sizes that reach each kernel and the edges of its tiles."""

import numpy as np

from miniflow.ops.fused.attention import attention
from table import case

MASKS = ("none", "causal_from_top_left", "causal_from_bottom_right")
HALVES = ("bfloat16", "float16")


def call(fw, q, k, v, bias, query_starts, key_starts, key_lengths, **options):
    tensors = {"query_starts": query_starts, "key_starts": key_starts, "key_lengths": key_lengths}
    return attention(q, k, v, bias=bias, **tensors, **options)


def one_sequence(q, k, v, bias, scale=None, mask_type="none", diagonal_offset=0, **ignored):
    """On [row, head, column] arrays, with a [head, query, key] bias."""
    q, k, v = (x.transpose(1, 0, 2).repeat(q.shape[1] // x.shape[1], 0) for x in (q, k, v))
    queries, keys = q.shape[1], k.shape[1]
    scores = q @ k.transpose(0, 2, 1) * (max(q.shape[2], 1) ** -0.5 if scale is None else scale)
    if bias is not None:
        bias = bias[:, :queries, :keys]
        scores = np.where(bias, scores, -np.inf) if bias.dtype == bool else scores + bias
    if mask_type != "none":
        corner = keys - queries if mask_type == "causal_from_bottom_right" else 0
        scores = np.where(np.tri(queries, keys, diagonal_offset + corner), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    return (weights @ v).transpose(1, 0, 2)


def reference(q, k, v, bias, query_starts, key_starts, key_lengths, **options):
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for b in range(len(q) if query_starts is None else len(query_starts) - 1):
        queries = keys = (b, slice(None))
        if query_starts is not None:
            queries, keys = ((0, slice(*x[b : b + 2])) for x in (query_starts, key_starts))
        used = None if key_lengths is None else key_lengths[b]
        own_bias = None if bias is None else bias[b % len(bias)]
        out[queries] = one_sequence(q[queries], k[keys][:used], v[keys][:used], own_bias, **options)
    return out


def operands(draw, batch, queries, keys, head_size, value_size):
    key_heads, group = draw.choice((1, 1), (2, 1), (1, 3), (2, 2))
    q = draw.values((batch, queries, key_heads * group, head_size))
    return [q, *(draw.values((batch, keys, key_heads, size)) for size in (head_size, value_size))]


def any_bias(draw, *shape):
    shape = tuple(draw.choice(size, size, size, 1) for size in shape)
    mask, values = draw.mask(shape), draw.values(shape)
    hiding = np.where(mask, values, -np.inf).astype(np.float32)
    return draw.choice(None, mask, values, values, hiding)


def settings(draw):
    return {
        "mask_type": MASKS[draw.number % 3],
        "diagonal_offset": draw.choice(0, 0, 0, 1, 70, 2**40),
        "scale": draw.choice(None, None, None, 0.05, -0.1, 0.0),
        "output_order": draw.choice((0, 1, 2, 3), (1, 0, 2, 3), (0, 2, 1, 3)),
    }


def small(draw):
    batch, queries, keys = draw.choice(1, 2, 2, 3, draw.size()), draw.size(), draw.size()
    q, k, v = operands(draw, batch, queries, keys, draw.size(), draw.size())
    bias = any_bias(draw, batch, q.shape[2], queries, keys)
    lengths = draw.choice(None, None, draw.indices(batch, keys + 1, np.int32))
    return [q, k, v, bias, None, None, lengths, settings(draw)]


def end_to_end(draw):
    """Some sequences are empty, and some rows belong to none."""
    batch, longest = draw.integer(1, 3), draw.choice(6, 6, 90)
    query_starts, key_starts = (
        np.cumsum([draw.integer(0, 2), *draw.indices(batch, longest + 1)], dtype=np.int32)
        for _ in range(2)
    )
    q, k, v = operands(draw, 1, query_starts[-1] + 1, key_starts[-1] + draw.integer(0, 1), 8, 5)
    bias = any_bias(draw, batch, q.shape[2], longest, longest)
    lengths = draw.choice(None, np.diff(key_starts) // 2)
    options = settings(draw) | {"max_query_length": longest, "max_key_length": longest}
    return [q, k, v, bias, query_starts, key_starts, lengths, options]


def tiled(draw):
    """Key lengths keep these on the general kernels, at each head size that those are built for."""
    sizes = [(130, 129, 32, 32), (65, 140, 33, 64), (97, 63, 128, 72), (70, 66, 136, 256)]
    queries, keys, *head_sizes = sizes[draw.number]
    q, k, v = operands(draw, 1, queries, keys, *head_sizes)
    bias = draw.values((1, draw.choice(1, q.shape[2]), queries, keys))
    return [q, k, v, bias, None, None, np.array([keys], np.int32), settings(draw)]


def packed_projection(draw):
    """What Hopper's kernels take. The first has more tiles than a GPU has multiprocessors."""
    batch, queries, keys, heads, key_heads, size = [
        (3, 20, 20, 48, 48, 8),
        (1, 385, 385, 2, 1, 64),
        (2, 200, 70, 2, 2, 64),
        (1, 129, 257, 2, 2, 128),
        (1, 260, 260, 1, 1, 128),
        (1, 64, 300, 4, 2, 96),
    ][draw.number]
    qkv = draw.values((batch, max(queries, keys), heads + 2 * key_heads, size))
    return [qkv, queries, keys, heads, {**settings(draw), "mask_type": MASKS[draw.number % 3]}]


def unpacked(qkv, queries, keys, heads):
    middle = (heads + qkv.shape[2]) // 2
    q, k, v = qkv[:, :queries, :heads], qkv[:, :keys, heads:middle], qkv[:, :keys, middle:]
    return q, k, v, None, None, None, None


def decoding(draw):
    """Long enough for the keys to be split, in a cache that is only partly in use."""
    queries, keys, size = [(1, 1100, 64), (3, 520, 20), (1, 800, 128), (1, 600, 8)][draw.number]
    q, k, v = operands(draw, 2, queries, keys, size, size)
    bias = any_bias(draw, 2, q.shape[2], queries, keys)
    lengths = np.array([draw.choice(0, 1, 65), keys - draw.integer(0, 70)], np.int32)
    starts, options = [None, None], settings(draw)
    if draw.number == 3:
        q, k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (q, k, v))
        starts = [np.array([1, 1, 2], np.int32), np.array([0, keys, 2 * keys], np.int32)]
        options |= {"max_query_length": 1, "max_key_length": keys}
    return [q, k, v, bias, *starts, lengths, options]


# The probabilities, and their gradients, are rounded on their way into the tensor cores.
SHARED = {"in_torch": False, "roundings": 3}
case("attention", call, reference, small, draws=12, **SHARED)
case("attention_end_to_end", call, reference, end_to_end, draws=6, **SHARED)
# Backward sums dout * out from the rounded result. Over 64 columns that errs like 8 roundings,
# which the gradient of a whole bias shows with no further sum to average it out.
case("attention_tiled", call, reference, tiled, second_gradient=False, in_torch=False, roundings=8)
case("attention_decoding", call, reference, decoding, second_gradient=False, **SHARED)
case(
    "attention_packed_projection",
    lambda fw, qkv, *sizes, **options: call(fw, *unpacked(qkv.contiguous(), *sizes), **options),
    lambda *inputs, **options: reference(*unpacked(*inputs), **options),
    packed_projection,
    dtypes=HALVES,
    draws=6,
    **SHARED,
)
