"""The functors around the attention op: layouts, broadcasting and options. Sizes stay small."""

import numpy as np
import references

from table import case
from table.rotary import BATCHED, UNPACKED, shape_in

RAGGED = ["(BM)HK", "(BM)(HK)", "(BM)(H2K)", "(BM)(H3K)"]
MASK_TYPES = ["none", "causal_from_top_left", "causal_from_bottom_right"]
# A gradient depends on the rounded result, weights and weight gradients, and is rounded itself.
ROUNDINGS = 4


def slots(layout):
    return references.LAYOUTS[layout][1]


def bias_for(draw, batch, heads, queries, keys):
    """None, or a bias of 1 to 4 dims, perhaps with surplus rows and columns."""
    rows = draw.choice(1, queries, queries, queries + 2)
    shape = (draw.choice(1, batch), draw.choice(1, heads), rows, keys + draw.choice(0, 0, 3))
    return draw.choice(None, draw.values(shape[draw.choice(0, 0, 1, 2, 3) :]))


def sequences(draw, batch):
    """The starts of some sequences, a bound on their lengths, and the rows of all together."""
    lengths = [draw.size() for _ in range(batch)]
    return np.cumsum([0, *lengths], dtype=np.int32), max(lengths) + draw.choice(0, 2), sum(lengths)


def v2_inputs(draw):
    ragged = draw.number % 3 == 2
    choices = RAGGED if ragged else BATCHED
    layouts = [draw.choice(*(text for text in choices if slots(text) != 2))]
    layouts += [draw.choice(*choices), draw.choice(*choices)]
    key_in_query = not ragged and slots(layouts[0]) == 3 and draw.flag()
    layouts[1] = layouts[0] if key_in_query else layouts[1]
    value_in_key = not ragged and slots(layouts[1]) > 1 and draw.flag()

    batch, key_heads = draw.choice(int(ragged), 1, 2, 2, 3, 3), draw.integer(1, 2)
    heads = key_heads * (1 if key_in_query else draw.choice(1, 1, 3))
    size = draw.choice(1, 5, 8, 16, 64)
    value_size = size if value_in_key else draw.choice(size, size, 3, 16)
    queries, keys = draw.size(), draw.size()
    keys = queries if key_in_query else keys
    rows, indices, given = [queries, keys], [None] * 3, {}
    if ragged:
        (query_starts, queries, rows[0]), (key_starts, keys, rows[1]) = (
            sequences(draw, batch) for _ in rows
        )
        kept = draw.rng.integers(0, np.diff(key_starts) + 1).astype(np.int32)
        indices = [query_starts, key_starts, draw.choice(None, kept)]
    if ragged or draw.flag():
        given = {"query_max_seq_len": queries, "key_max_seq_len": keys}
    given |= draw.choice({}, {"causal": True}, *({"attn_mask_type": m} for m in MASK_TYPES))
    given |= {
        "query_layout": layouts[0],
        "key_layout": None if key_in_query else layouts[1],
        "value_layout": None if value_in_key else layouts[2],
        "output_layout": "(BM)(HK)" if ragged else draw.choice("BM(HK)", "MB(HK)"),
        "query_head_size": size if layouts[0].endswith(")") or draw.flag() else None,
        "scale": draw.choice(None, None, 0.3),
        "causal_diagonal_offset": draw.choice(0, 0, 2),
    }
    query = draw.values(shape_in(layouts[0], batch, rows[0], heads, size))
    key = draw.values(shape_in(layouts[1], batch, rows[1], key_heads, size))
    value = draw.values(shape_in(layouts[2], batch, rows[1], key_heads, value_size))
    tensors = [query, None if key_in_query else key, None if value_in_key else value]
    return [*tensors, bias_for(draw, batch, heads, queries, keys), *indices, given]


def short_inputs(draw):
    batch, heads, size = draw.integer(1, 3), draw.integer(1, 3), draw.choice(3, 8, 32)
    queries, keys = draw.size(), draw.size()
    tensors = [draw.values((batch, rows, heads * size)) for rows in (queries, keys, keys)]
    given = {"num_heads": heads, "causal": draw.flag(), "causal_diagonal_offset": draw.choice(0, 1)}
    return [*tensors, bias_for(draw, batch, heads, queries, keys), given]


def concat_inputs(draw):
    batch, heads, size = draw.integer(1, 3), draw.integer(1, 3), draw.size(1)
    names = ["past_key_layout", "past_value_layout", "key_layout", "value_layout"]
    layouts = [draw.choice(*choices) for choices in (UNPACKED, UNPACKED, BATCHED, BATCHED)]
    lengths = [draw.size()] * 2 + [draw.size()] * 2
    tensors = [draw.values(shape_in(t, batch, n, heads, size)) for t, n in zip(layouts, lengths)]
    tensors[:2] = draw.choice([None, None], tensors[:2], tensors[:2])
    return [*tensors, dict(zip(names, layouts), key_head_size=size)]


def by_keyword(name, keywords, inputs, **settings):
    """A case for a functor whose operands go by these keywords."""

    def run(namespace, operands, given):
        return getattr(namespace, name)(**dict(zip(keywords.split(), operands)), **given)

    case(
        name,
        lambda fw, *operands, **given: run(fw._C, operands, given),
        lambda *operands, **given: run(references, operands, given),
        inputs,
        in_torch=False,
        **settings,
    )


by_keyword(
    "fused_multi_head_attention_inference_v2",
    "query key value attn_bias query_seq_start key_seq_start key_seq_len",
    v2_inputs,
    draws=24,
    roundings=ROUNDINGS,
)
by_keyword(
    "fused_multi_head_attention_inference",
    "query key value attn_bias",
    short_inputs,
    roundings=ROUNDINGS,
)
by_keyword(
    "fused_attention_concat_past_key_value", "past_key past_value key value", concat_inputs, draws=8
)


def sdpa_inputs(draw):
    leading = tuple(draw.integer(1, 3) for _ in range([2, 0, 1, 2, 3, 2][draw.number % 6]))
    shapes, grouped = [leading] * 3, bool(leading) and draw.number % 4 == 1
    if grouped:
        leading = (*leading[:-1], 6)
        key_heads = draw.choice(1, 2, 3, 6)
        shapes = [(*leading[:-1], n) for n in (6, key_heads, draw.choice(key_heads, key_heads, 2))]
    elif draw.number % 4 == 3:
        shapes = [leading, draw.broadcastable_to(leading), draw.broadcastable_to(leading)]
    queries, keys, size = draw.size(1), draw.size(1), draw.choice(1, 7, 16, 64)
    ends = [(queries, size), (keys, size), (keys, draw.choice(size, size, 5))]
    mask_shape = (*draw.broadcastable_to(leading), draw.choice(1, queries), draw.choice(1, keys))
    mask = draw.choice(None, draw.mask(mask_shape), draw.values(mask_shape))
    given = {
        "is_causal": mask is None and draw.flag(),
        "scale": draw.choice(None, 0.4),
        "enable_gqa": grouped,
    }
    return [*(draw.values((*shape, *end)) for shape, end in zip(shapes, ends)), mask, given]


def sdpa_reference(query, key, value, mask, *, enable_gqa, **given):
    """The reference takes four dims, so the leading ones are folded into its batch."""
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    leading = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    operands = [
        x if x is None else np.broadcast_to(x, leading + x.shape[-2:]).reshape(-1, 1, *x.shape[-2:])
        for x in (query, key, value, mask)
    ]
    out = references.scaled_dot_product_attention(*operands, **given)
    return out.reshape(leading + out.shape[-2:])


case(
    "scaled_dot_product_attention",
    lambda fw, *operands, **given: fw.nn.functional.scaled_dot_product_attention(
        *operands, **given
    ),
    sdpa_reference,
    sdpa_inputs,
    draws=18,
    roundings=ROUNDINGS,
)
