"""NumPy references for the fused ops of docs/fused-ops.md.

Written for clarity, not speed. Arguments carry the names and defaults of the ops. All
arithmetic is float64 and results are float64, so round the inputs to the dtype under test
first. Bad shapes and options raise ValueError; a bad axis or position raises IndexError.
Dtype rules are not enforced here.
Random ops take their keep-mask through an extra `keep` argument.
"""

import math

import numpy as np


def _need(ok, message):
    if not ok:
        raise ValueError(message)


def _f64(a):
    return None if a is None else np.asarray(a, dtype=np.float64)


# ---------------------------------------------------------------- layouts

# layout -> (order of the axes once unfolded, tensors packed per head, rank of the array).
# "T" is the token axis of the variable-length layouts.
LAYOUTS = {
    "BMHK": ("BMHK", 1, 4), "BHMK": ("BHMK", 1, 4), "MBHK": ("MBHK", 1, 4),
    "BM(HK)": ("BMHK", 1, 3), "BM(H2K)": ("BMHK", 2, 3), "BM(H3K)": ("BMHK", 3, 3),
    "MB(HK)": ("MBHK", 1, 3), "MB(H2K)": ("MBHK", 2, 3), "MB(H3K)": ("MBHK", 3, 3),
    "(BM)HK": ("THK", 1, 3),
    "(BM)(HK)": ("THK", 1, 2), "(BM)(H2K)": ("THK", 2, 2), "(BM)(H3K)": ("THK", 3, 2),
}  # fmt: skip


def _layout(layout):
    _need(layout in LAYOUTS, f"unknown layout {layout!r}")
    return LAYOUTS[layout]


def _is_varlen(layout):
    return _layout(layout)[0] == "THK"


def _packing(layout):
    return _layout(layout)[1]


def unpack(a, layout, role=0, *, head_size=None, num_heads=None):
    """Tensor `role` (0 q, 1 k, 2 v) of `a` as [B,M,H,K], or [T,H,K]. A view, if `a` is dense."""
    order, n, rank = _layout(layout)
    _need(a.ndim == rank, f"layout {layout} needs {rank} axes, got shape {a.shape}")
    if rank < len(order):
        _need(head_size or num_heads, f"layout {layout} needs the head size")
        _need(n != 2 or role != 0, f"layout {layout} holds no query")
        unit = n * (num_heads or head_size)
        _need(unit > 0 and a.shape[-1] % unit == 0, f"last axis is not a multiple of {unit}")
        other = a.shape[-1] // unit
        h, k = (num_heads, other) if num_heads else (other, head_size)
        a = a.reshape(*a.shape[:-1], h, n, k)[..., (0, role - 1, role)[n - 1], :]
    if order != "THK":
        a = a.transpose([order.index(axis) for axis in "BMHK"])
    _need(num_heads in (None, a.shape[-2]), f"expected {num_heads} heads, got {a.shape[-2]}")
    _need(head_size in (None, a.shape[-1]), f"expected head size {head_size}, got {a.shape[-1]}")
    return a


def pack(a, layout):
    """Inverse of `unpack` for the layouts that hold one tensor."""
    order, n, rank = _layout(layout)
    _need(n == 1, f"{layout} cannot be an output layout")
    if order != "THK":
        a = a.transpose(["BMHK".index(axis) for axis in order])
    if rank < len(order):
        a = a.reshape(*a.shape[:-2], a.shape[-2] * a.shape[-1])
    return a.copy()


# ---------------------------------------------------------------- rotary embedding


def _rotary_terms(shape, cos, sin, position_ids, mode, base, rotary_size):
    """For the R rotated channels: C and S as [B,M,1,R], partner channel [R], sign [R]."""
    b, m, _, k = shape
    _need(mode in ("interval", "plane"), f"unknown mode {mode!r}")
    _need((cos is None) == (sin is None), "cos and sin go together")
    if position_ids is None:
        pos = np.broadcast_to(np.arange(m), (b, 1, m))
    else:
        pos = np.asarray(position_ids)
        _need(pos.shape in ((b, 1, m), (b, 2, m)), "position_ids must be [B,1,M] or [B,2,M]")
        _need(pos.dtype.kind == "i", "position_ids must hold integers")
    planes = pos.shape[1]
    r = k if rotary_size is None else rotary_size
    _need(0 < r <= k, "rotary_size must be in 1..K")
    _need(r % (2 * planes) == 0, f"rotary_size must be a multiple of {2 * planes}")
    d = r // planes
    channel = np.arange(r)
    plane, j = np.divmod(channel, d)
    if mode == "interval":
        leads, step, freq = j % 2 == 0, 1, j // 2
    else:
        leads, step, freq = j < d // 2, d // 2, j % (d // 2)
    p = pos[:, plane, :].transpose(0, 2, 1)[:, :, None, :]
    if cos is None:
        angle = p * float(base) ** (-2.0 * freq / d)
        c, s = np.cos(angle), np.sin(angle)
    else:
        cos, sin = _f64(cos), _f64(sin)
        _need(cos.ndim == 2 and cos.shape == sin.shape, "cos and sin must be 2-D, of one shape")
        _need(cos.shape[1] == d, f"cos and sin must have {d} columns")
        _need(position_ids is not None or len(cos) >= m, f"cos and sin need at least {m} rows")
        if p.size and not 0 <= p.min() <= p.max() < len(cos):
            raise IndexError("position outside the cos/sin table")
        c, s = cos[p, j], sin[p, j]
    return c, s, np.where(leads, channel + step, channel - step), np.where(leads, -1.0, 1.0)


def _rotary_view(a, x_layout, output_layout, tensor_index, k_size):
    _need(tensor_index in (None, 0, 1, 2), "tensor_index must be 0, 1 or 2")
    _need(not _is_varlen(x_layout) and not _is_varlen(output_layout), "no (BM) layouts here")
    _need(_packing(output_layout) == 1, f"{output_layout} cannot be an output layout")
    return unpack(a, x_layout, tensor_index or 0, head_size=k_size)


def fused_apply_rotary_emb(
    x, *, cos=None, sin=None, position_ids=None, x_layout="BHMK", output_layout=None,
    mode="plane", tensor_index=None, k_size=None, base=1e4, rotary_size=None,
):  # fmt: skip
    output_layout = output_layout or x_layout
    v = _rotary_view(_f64(x), x_layout, output_layout, tensor_index, k_size)
    c, s, partner, sign = _rotary_terms(v.shape, cos, sin, position_ids, mode, base, rotary_size)
    r = len(partner)
    y = v.copy()
    y[..., :r] = v[..., :r] * c + sign * v[..., partner] * s
    return pack(y, output_layout)


def fused_apply_rotary_emb_grad(
    x, dy, cos=None, sin=None, position_ids=None, x_layout="BHMK", output_layout=None,
    mode="plane", tensor_index=None, k_size=None, base=1e4, rotary_size=None,
):  # fmt: skip
    """dx, shaped like x. Only the shape of x is used; unselected packed slots stay zero."""
    output_layout = output_layout or x_layout
    dx = np.zeros(np.shape(x))
    slot = _rotary_view(dx, x_layout, output_layout, tensor_index, k_size)
    g = unpack(_f64(dy), output_layout, head_size=slot.shape[-1])
    _need(g.shape == slot.shape, "dy must have the shape of the forward output")
    c, s, partner, sign = _rotary_terms(g.shape, cos, sin, position_ids, mode, base, rotary_size)
    r = len(partner)
    slot[...] = g
    slot[..., :r] = g[..., :r] * c - sign * g[..., partner] * s[..., partner]
    return dx


# ---------------------------------------------------------------- gelu, bias_add

_A = math.sqrt(2.0 / math.pi)
_C = 0.044715


def gelu(x):
    x = _f64(x)
    return 0.5 * x * (1.0 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2.0)))


def fast_gelu(x):
    x = _f64(x)
    return 0.5 * x * (1.0 + np.tanh(_A * (x + _C * x**3)))


def fused_fast_gelu_mul(x, multiplier):
    _need(np.shape(x) == np.shape(multiplier), "x and multiplier must have one shape")
    return fast_gelu(x) * _f64(multiplier)


def fused_fast_gelu_mul_grad(dy, x, multiplier):
    """(dx, dmultiplier)."""
    dy, x, multiplier = _f64(dy), _f64(x), _f64(multiplier)
    _need(dy.shape == x.shape == multiplier.shape, "dy, x and multiplier must have one shape")
    t = np.tanh(_A * (x + _C * x**3))
    slope = 0.5 * (1.0 + t) + 0.5 * x * (1.0 - t * t) * _A * (1.0 + 3.0 * _C * x * x)
    return dy * multiplier * slope, dy * fast_gelu(x)


def _axis(axis, ndim):
    if not -ndim <= axis < ndim:
        raise IndexError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def bias_add(x, bias, axis=1):
    x, bias = _f64(x), _f64(bias)
    axis = _axis(axis, x.ndim)
    _need(bias.shape == (x.shape[axis],), f"bias must have shape ({x.shape[axis]},)")
    return x + bias.reshape(bias.shape + (1,) * (x.ndim - 1 - axis))


def bias_add_grad(dy, axis=1):
    """(dx, dbias)."""
    dy = _f64(dy)
    axis = _axis(axis, dy.ndim)
    return dy, dy.sum(axis=tuple(i for i in range(dy.ndim) if i != axis))


# ---------------------------------------------------------------- layer norm


def _norm_axes(x, begin_norm_axis, begin_params_axis):
    first = _axis(begin_norm_axis, x.ndim)
    _need(first == _axis(begin_params_axis, x.ndim), "the two begin axes must be equal")
    return tuple(range(first)), tuple(range(first, x.ndim))


def layer_norm_stats(x, begin_norm_axis, epsilon):
    """(mean, inv_variance), each shaped x.shape[:begin_norm_axis]."""
    x = _f64(x)
    _, inner = _norm_axes(x, begin_norm_axis, begin_norm_axis)
    return x.mean(inner), 1.0 / np.sqrt(x.var(inner) + epsilon)


def layer_norm(x, begin_norm_axis, begin_params_axis, epsilon):
    x = _f64(x)
    _, inner = _norm_axes(x, begin_norm_axis, begin_params_axis)
    mean, inv = layer_norm_stats(x, begin_norm_axis, epsilon)
    return (x - np.expand_dims(mean, inner)) * np.expand_dims(inv, inner)


def layer_norm_affine(x, gamma, beta, begin_norm_axis, begin_params_axis, epsilon):
    y = layer_norm(x, begin_norm_axis, begin_params_axis, epsilon)
    want = y.shape[begin_params_axis:]
    _need(np.shape(gamma) == want == np.shape(beta), f"gamma and beta must have shape {want}")
    return y * _f64(gamma) + _f64(beta)


def fuse_layer_norm_grad(
    dy, x, mean, inv_variance, gamma, begin_norm_axis, begin_params_axis, epsilon
):
    """(dx, gamma_diff, beta_diff). epsilon is already inside inv_variance and is not used."""
    dy, x, gamma = _f64(dy), _f64(x), _f64(gamma)
    outer, inner = _norm_axes(x, begin_norm_axis, begin_params_axis)
    _need(dy.shape == x.shape, "dy and x must have one shape")
    _need(np.shape(mean) == np.shape(inv_variance) == x.shape[: len(outer)], "bad statistics shape")
    _need(gamma.shape == x.shape[len(outer) :], "bad gamma shape")
    inv = np.expand_dims(_f64(inv_variance), inner)
    xhat = (x - np.expand_dims(_f64(mean), inner)) * inv
    g = dy * gamma
    dx = inv * (g - g.mean(inner, keepdims=True) - xhat * (g * xhat).mean(inner, keepdims=True))
    return dx, (dy * xhat).sum(outer), dy.sum(outer)


# ---------------------------------------------------------------- attention


def _softmax(z):
    """Softmax over the last axis; a row that is all -inf gives zeros."""
    top = z.max(-1, keepdims=True, initial=-np.inf)
    e = np.exp(z - np.where(np.isneginf(top), 0.0, top))
    total = e.sum(-1, keepdims=True)
    return e / np.where(total == 0, 1.0, total)


def _attend(q, k, v, bias, scale, mask_type, offset):
    """One sequence: q [Mq,H,K], k [Mk,H,K], v [Mk,H,Kv], bias [H|1, >=Mq|1, >=Mk]."""
    mq, mk = len(q), len(k)
    z = scale * np.einsum("ihk,jhk->hij", q, k)
    if bias is not None:
        z = z + bias[:, :mq, :mk]
    if mask_type != "none":
        reach = offset + (mk - mq if mask_type == "causal_from_bottom_right" else 0)
        z = np.where(np.arange(mk) <= np.arange(mq)[:, None] + reach, z, -np.inf)
    return np.einsum("hij,jhv->ihv", _softmax(z), v)


def _spans(starts, lengths, total, longest):
    starts = np.asarray(starts)
    room = np.diff(starts)
    lengths = room if lengths is None else np.asarray(lengths)
    _need(lengths.shape == room.shape, "key_seq_len must have shape [B]")
    _need(starts[0] >= 0 and starts[-1] <= total, "sequence starts leave the tensor")
    _need(((lengths >= 0) & (lengths <= np.minimum(room, longest))).all(), "bad sequence length")
    return [slice(s, s + n) for s, n in zip(starts, lengths)]


def fused_multi_head_attention_inference_v2(
    *, query, query_layout, query_head_size=None, query_seq_start=None, query_max_seq_len=None,
    key=None, key_layout=None, key_seq_start=None, key_seq_len=None, key_max_seq_len=None,
    value=None, value_layout=None, attn_bias=None, output_layout="BM(HK)", scale=None,
    causal=None, attn_mask_type=None, causal_diagonal_offset=0,
):  # fmt: skip
    _need(causal is None or attn_mask_type is None, "give causal or attn_mask_type, not both")
    mask_type = attn_mask_type
    if mask_type is None:
        mask_type = "causal_from_top_left" if causal else "none"
    known = ("none", "causal_from_top_left", "causal_from_bottom_right")
    _need(mask_type in known, f"unknown attn_mask_type {mask_type!r}")
    _need(causal_diagonal_offset >= 0, "causal_diagonal_offset must not be negative")
    if key is None:
        _need(query_layout in ("BM(H3K)", "MB(H3K)"), "without key, query must pack q, k and v")
        key, key_layout = query, query_layout
    if value is None:
        _need(
            _packing(key_layout) > 1 and not _is_varlen(key_layout),
            "without value, key must pack it",
        )
        value, value_layout = key, key_layout
    _need(output_layout in ("BM(HK)", "MB(HK)", "(BM)(HK)"), f"bad output_layout {output_layout!r}")
    varlen = _is_varlen(query_layout)
    others = (key_layout, value_layout, output_layout)
    _need(all(_is_varlen(name) == varlen for name in others), "(BM) layouts: all or none")

    q = unpack(_f64(query), query_layout, 0, head_size=query_head_size)
    h, head_size = q.shape[-2:]
    k = unpack(_f64(key), key_layout, 1, head_size=head_size)
    v = unpack(_f64(value), value_layout, 2, num_heads=k.shape[-2])
    _need(h % k.shape[-2] == 0, "key heads must divide query heads")
    k, v = (np.repeat(t, h // t.shape[-2], axis=-2) for t in (k, v))
    _need(k.shape[:-2] == v.shape[:-2], "key and value must have the same B and M")
    if varlen:
        needed = (query_seq_start, key_seq_start, query_max_seq_len, key_max_seq_len)
        _need(all(a is not None for a in needed), "(BM) layouts need both starts and both maxima")
        shape = np.shape(query_seq_start)
        _need(
            len(shape) == 1 and shape[0] > 1 and shape == np.shape(key_seq_start), "starts: [B+1]"
        )
        q_rows = _spans(query_seq_start, None, len(q), query_max_seq_len)
        k_rows = _spans(key_seq_start, key_seq_len, len(k), key_max_seq_len)
        mq, mk = query_max_seq_len, key_max_seq_len
    else:
        unused = (query_seq_start, key_seq_start, key_seq_len)
        _need(all(a is None for a in unused), "sequence starts and lengths need (BM) layouts")
        _need(len(q) == len(k), "key and query must have the same B")
        q_rows = k_rows = range(len(q))
        mq, mk = q.shape[1], k.shape[1]
        _need(
            query_max_seq_len in (None, mq) and key_max_seq_len in (None, mk), "wrong max_seq_len"
        )

    bias = _f64(attn_bias)
    if bias is not None:
        _need(1 <= bias.ndim <= 4, "attn_bias must have 1 to 4 axes")
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape)
        nb, nh, rows, cols = bias.shape
        fits = nb in (1, len(q_rows)) and nh in (1, h) and (rows == 1 or rows >= mq) and cols >= mk
        _need(fits, "attn_bias must be [1|B, 1|H, 1|>=Mq, >=Mk]")
    if scale is None:
        scale = 1.0 / math.sqrt(head_size)
    out = np.zeros(q.shape[:-1] + v.shape[-1:])
    for i, (qi, ki) in enumerate(zip(q_rows, k_rows)):
        bias_i = None if bias is None else bias[i % len(bias)]
        out[qi] = _attend(q[qi], k[ki], v[ki], bias_i, scale, mask_type, causal_diagonal_offset)
    return pack(out, output_layout)


def fused_multi_head_attention_inference(
    query, key, value, num_heads, causal=False,
    query_hidden_slice_start=0, query_hidden_slice_end=-1,
    key_hidden_slice_start=0, key_hidden_slice_end=-1,
    value_hidden_slice_start=0, value_hidden_slice_end=-1,
    attn_bias=None, causal_diagonal_offset=0,
):  # fmt: skip
    starts = {query_hidden_slice_start, key_hidden_slice_start, value_hidden_slice_start}
    ends = {query_hidden_slice_end, key_hidden_slice_end, value_hidden_slice_end}
    _need(starts == {0} and ends == {-1}, "the hidden_slice arguments must keep their defaults")
    hidden = np.shape(query)[-1]
    _need(num_heads > 0 and hidden % num_heads == 0, "num_heads must divide the hidden size")
    return fused_multi_head_attention_inference_v2(
        query=query, query_layout="BM(HK)", query_head_size=hidden // num_heads,
        key=key, key_layout="BM(HK)", value=value, value_layout="BM(HK)",
        attn_bias=attn_bias, causal=causal, causal_diagonal_offset=causal_diagonal_offset,
    )  # fmt: skip


def fused_attention_concat_past_key_value(
    *, past_key=None, past_key_layout, past_value=None, past_value_layout,
    key, key_layout, value, value_layout, key_head_size=None,
):  # fmt: skip
    """(output_key, output_value), in past_key_layout and past_value_layout."""
    layouts = (past_key_layout, past_value_layout, key_layout, value_layout)
    _need(not any(map(_is_varlen, layouts)), "no (BM) layouts here")
    _need((past_key is None) == (past_value is None), "past_key and past_value go together")
    k = unpack(_f64(key), key_layout, 1, head_size=key_head_size)
    dims = {"num_heads": k.shape[2], "head_size": k.shape[3]}
    v = unpack(_f64(value), value_layout, 2, **dims)
    _need(k.shape == v.shape, "key and value must have the same B and M")
    if past_key is not None:
        old_k = unpack(_f64(past_key), past_key_layout, 1, **dims)
        old_v = unpack(_f64(past_value), past_value_layout, 2, **dims)
        _need(old_k.shape == old_v.shape and len(old_k) == len(k), "past B or M does not match")
        k, v = np.concatenate([old_k, k], 1), np.concatenate([old_v, v], 1)
    return pack(k, past_key_layout), pack(v, past_value_layout)


# ---------------------------------------------------------------- sibling ops (forward only)


def _dropout(y, p, keep):
    if p == 0:
        return y
    if p == 1:
        return np.zeros_like(y)
    _need(keep is not None, "pass the keep mask when 0 < p < 1")
    return y * keep / (1.0 - p)


def fused_bias_add_gelu(a, b, *, axis):
    return gelu(bias_add(a, b, axis))


def fused_bias_add_dropout(a, b, *, p=0.5, axis, generator=None, keep=None):
    return _dropout(bias_add(a, b, axis), p, keep)


_GATES = {
    "none": lambda z: z,
    "sigmoid": lambda z: 0.5 + 0.5 * np.tanh(0.5 * z),
    "relu": lambda z: np.maximum(z, 0.0),
    "gelu": gelu,
    "fast_gelu": fast_gelu,
    "silu": lambda z: z * (0.5 + 0.5 * np.tanh(0.5 * z)),
}


def _linear(x, w, b):
    return _f64(x) @ _f64(w).T + (0.0 if b is None else _f64(b))


def fused_glu(x, w, b=None, v=None, c=None, activation="none"):
    _need(activation in _GATES, f"unknown activation {activation!r}")
    _need((c is not None) == (v is not None and b is not None), "c goes with both v and b")
    if v is None:
        _need(len(w) % 2 == 0, "w must have an even number of rows")
        hidden, gate = np.split(_linear(x, w, b), 2, axis=-1)
    else:
        _need(np.shape(v) == np.shape(w), "v and w must have one shape")
        hidden, gate = _linear(x, w, b), _linear(x, v, c)
    return hidden * _GATES[activation](gate)


def rms_norm(x, weight=None, normalized_shape=None, epsilon=1e-6):
    x = _f64(x)
    _need(normalized_shape is not None, "normalized_shape is required")
    shape = tuple(np.atleast_1d(normalized_shape))
    _need(x.shape[-len(shape) :] == shape, "normalized_shape must be the trailing shape of x")
    _need(weight is None or np.shape(weight) == shape, "weight must have normalized_shape")
    y = x / np.sqrt((x * x).mean(tuple(range(-len(shape), 0)), keepdims=True) + epsilon)
    return y if weight is None else y * _f64(weight)


def _skip_sum(x, bias, skip, alpha):
    _need(np.ndim(x) >= 2, "x must have at least 2 axes")
    _need(skip is None or np.shape(skip) == np.shape(x), "skip must have the shape of x")
    z = _f64(x) if bias is None else bias_add(x, bias, -1)
    return z if skip is None else z + alpha * _f64(skip)


def skip_layer_norm(x, *, gamma=None, beta=None, bias=None, skip=None, epsilon=1e-5, alpha=1.0):
    y = layer_norm(_skip_sum(x, bias, skip, alpha), -1, -1, epsilon)
    return y * (1.0 if gamma is None else _f64(gamma)) + (0.0 if beta is None else _f64(beta))


def skip_rms_norm(x, *, weight=None, bias=None, skip=None, epsilon=1e-5, alpha=1.0):
    return rms_norm(_skip_sum(x, bias, skip, alpha), weight, np.shape(x)[-1:], epsilon)


def fused_scale_mask_softmax(x, mask, *, fill_value=0.0, scale=1.0):
    _need(np.shape(mask)[-1:] == np.shape(x)[-1:], "mask and x must share the last axis")
    return _softmax(np.where(np.broadcast_to(mask, np.shape(x)), _f64(x) * scale, fill_value))


def fused_scale_tril_softmax_mask_scale(
    a, *, p=0.5, diagonal, tril_scale_value, tril_fill_value=0.0, generator=None, keep=None
):
    """(y, softmax_y)."""
    lower = np.tri(*np.shape(a)[-2:], diagonal, dtype=bool)
    s = fused_scale_mask_softmax(a, lower, fill_value=tril_fill_value, scale=tril_scale_value)
    return _dropout(s, p, keep), s


def fused_int8_linear(x, weight, scale, bias=None):
    return _linear(x, _f64(weight) * _f64(scale)[:, None], bias)


def fused_matmul_bias(x, weight, bias, _add_to_output=None, alpha=1.0, beta=1.0):
    y = bias_add(alpha * _linear(x, weight, None), bias, -1)
    return y if _add_to_output is None else y + beta * _f64(_add_to_output)


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None,
    enable_gqa=False, *, keep=None,
):  # fmt: skip
    """attn_mask follows PyTorch (True = attend, or additive); is_causal is top-left aligned."""
    q, k, v = _f64(query), _f64(key), _f64(value)
    _need(enable_gqa or k.shape[1] in (1, q.shape[1]), "fewer key heads need enable_gqa")
    _need(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
    k, v = (np.repeat(t, q.shape[1] // k.shape[1], axis=1) for t in (k, v))
    z = q @ k.swapaxes(-1, -2) * (1.0 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if attn_mask is not None:
        attn_mask = np.asarray(attn_mask)
        z = np.where(attn_mask, z, -np.inf) if attn_mask.dtype == bool else z + attn_mask
    if is_causal:
        mq, mk = z.shape[-2:]
        z = np.where(np.tri(mq, mk, dtype=bool), z, -np.inf)
    return _dropout(_softmax(z), dropout_p, keep) @ v
