"""OneFlow's attention functors, which take layout strings, and its concatenation of a KV cache."""

from __future__ import annotations

import operator
from typing import Any

from miniflow.base.errors import ArgumentError, require
from miniflow.base.meta import Meta
from miniflow.base.strides import Shape, dense_strides
from miniflow.core.tensor import Tensor
from miniflow.ops.arguments import require_tensor
from miniflow.ops.concatenation import Cat
from miniflow.ops.fused import layouts
from miniflow.ops.fused.attention import attention
from miniflow.ops.fused.layouts import KEY, QUERY, VALUE, Layout

__all__ = [
    "fused_attention_concat_past_key_value",
    "fused_multi_head_attention_inference",
    "fused_multi_head_attention_inference_v2",
]

_SHORT = "fused_multi_head_attention_inference"
_V2 = "fused_multi_head_attention_inference_v2"
_CONCAT = "fused_attention_concat_past_key_value"
_OUTPUTS = {text: layouts.ANY[text] for text in ("BM(HK)", "MB(HK)", "(BM)(HK)")}
_PACKING_KEYS = {text: layout for text, layout in layouts.BATCHED.items() if layout.slots == 3}
_PACKING_VALUES = {text: layout for text, layout in layouts.BATCHED.items() if layout.slots > 1}

Source = tuple[Tensor, Layout]


def fused_multi_head_attention_inference_v2(
    *,
    query: Tensor,
    query_layout: str,
    query_head_size: int | None = None,
    query_seq_start: Tensor | None = None,
    query_max_seq_len: int | None = None,
    key: Tensor | None = None,
    key_layout: str | None = None,
    key_seq_start: Tensor | None = None,
    key_seq_len: Tensor | None = None,
    key_max_seq_len: int | None = None,
    value: Tensor | None = None,
    value_layout: str | None = None,
    attn_bias: Tensor | None = None,
    output_layout: str = "BM(HK)",
    scale: float | None = None,
    causal: bool | None = None,
    attn_mask_type: str | None = None,
    causal_diagonal_offset: int = 0,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """softmax(scale * q @ k.T + attn_bias) @ v for each head, in any layout and with no copy.

    If `key` is None, the keys are read from a packed `query`. If `value` is None, the values are
    read from the tensor that packs the keys. The "(BM)" layouts hold sequences of different
    lengths, which start where the `*_seq_start` tensors say. Despite the name, this op has a
    gradient.
    """
    if causal is not None and attn_mask_type is not None:
        raise ArgumentError(f"{_V2}: expected causal or attn_mask_type, got both")
    if isinstance(causal, str):
        raise TypeError(f"{_V2}: causal is a bool; pass {causal!r} as attn_mask_type")
    if attn_mask_type is None:
        attn_mask_type = "causal_from_top_left" if causal else "none"
    q_source = query, layouts.choose(_V2, "query_layout", query_layout, layouts.ANY)
    k_source = _source("key", key, key_layout, q_source, _PACKING_KEYS)
    v_source = _source("value", value, value_layout, k_source, _PACKING_VALUES)
    target = layouts.choose(_V2, "output_layout", output_layout, _OUTPUTS)
    used = (q_source[1], k_source[1], v_source[1], target)
    if any(layout.is_ragged != target.is_ragged for layout in used):
        texts = ", ".join(layout.text for layout in used)
        raise ArgumentError(f"{_V2}: all layouts or none must start with (BM), got {texts}")
    q, k, v = _unpack_all(q_source, k_source, v_source, query_head_size)

    lengths: tuple[Any, Any] = (query_max_seq_len, key_max_seq_len)
    if target.is_ragged:
        complete = all(x is not None for x in (query_seq_start, key_seq_start, *lengths))
        require(complete, f"{_V2}: (BM) layouts need both *_seq_start and both *_max_seq_len")
    else:
        unused = query_seq_start is None and key_seq_start is None and key_seq_len is None
        require(unused, f"{_V2}: *_seq_start and key_seq_len need (BM) layouts")
        given, lengths = lengths, (q.shape[1], k.shape[1])
        if given[0] not in (None, lengths[0]) or given[1] not in (None, lengths[1]):
            raise ArgumentError(f"{_V2}: *_max_seq_len must be {lengths} here, got {given}")
    out = attention(
        q,
        k,
        v,
        bias=None if attn_bias is None else _top_left(attn_bias, *lengths),
        scale=scale,
        mask_type=attn_mask_type,
        diagonal_offset=causal_diagonal_offset,
        window=window,
        softcap=softcap,
        sinks=sinks,
        query_starts=query_seq_start,
        key_starts=key_seq_start,
        key_lengths=key_seq_len,
        max_query_length=query_max_seq_len,
        max_key_length=key_max_seq_len,
        output_order=target.order,
    )
    return layouts.pack(out, target)


def _source(
    role: str, x: Tensor | None, text: str | None, earlier: Source, packing: layouts.Choices
) -> Source:
    """The tensor that holds the keys or values: `x`, or if that is None, the packed `earlier`."""
    if x is not None:
        return x, layouts.choose(_V2, f"{role}_layout", text, layouts.ANY)
    layouts.choose(_V2, f"without a {role}, the layout that packs it", earlier[1].text, packing)
    if text not in (None, earlier[1].text):
        raise ArgumentError(f"{_V2}: {role}_layout {text!r} needs a {role}, got None")
    return earlier


def _unpack_all(query: Source, key: Source, value: Source, head_size: int | None) -> list[Tensor]:
    """Views of q, k and v. One split cuts a packed tensor, so that it gets a single gradient."""

    def shared(first: Source, second: Source) -> bool:
        return first[0] is second[0] and first[1] is second[1]

    if shared(query, key) and shared(key, value):
        return layouts.unpack(_V2, *query, QUERY, KEY, VALUE, head_size=head_size)
    (q,) = layouts.unpack(_V2, *query, QUERY, head_size=head_size)
    if shared(key, value):
        return [q, *layouts.unpack(_V2, *key, KEY, VALUE, head_size=q.shape[3])]
    (k,) = layouts.unpack(_V2, *key, KEY, head_size=q.shape[3])
    return [q, k, *layouts.unpack(_V2, *value, VALUE, heads=k.shape[2])]


def _top_left(bias: Tensor, queries: int, keys: int) -> Tensor:
    """The part of `attn_bias` that applies, with four dims."""
    require_tensor(_V2, bias, "attn_bias")
    shape = (1,) * (4 - bias.ndim) + bias.shape
    if not (1 <= bias.ndim <= 4 and (shape[2] == 1 or shape[2] >= queries) and shape[3] >= keys):
        wanted = f"[1 or B, 1 or H, 1 or at least {queries}, at least {keys}]"
        raise ArgumentError(f"{_V2}: attn_bias must end like {wanted}, got {tuple(bias.shape)}")
    bias = bias if bias.ndim == 4 else bias.view(shape)
    bias = bias if shape[2] in (1, queries) else bias.narrow(2, 0, queries)
    return bias if shape[3] == keys else bias.narrow(3, 0, keys)


def fused_multi_head_attention_inference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_heads: int,
    causal: bool = False,
    query_hidden_slice_start: int = 0,
    query_hidden_slice_end: int = -1,
    key_hidden_slice_start: int = 0,
    key_hidden_slice_end: int = -1,
    value_hidden_slice_start: int = 0,
    value_hidden_slice_end: int = -1,
    attn_bias: Tensor | None = None,
    causal_diagonal_offset: int = 0,
) -> Tensor:
    """`fused_multi_head_attention_inference_v2` with every layout "BM(HK)".

    The six slice arguments are retired, and must keep their defaults.
    """
    starts = {query_hidden_slice_start, key_hidden_slice_start, value_hidden_slice_start}
    ends = {query_hidden_slice_end, key_hidden_slice_end, value_hidden_slice_end}
    unsliced = starts == {0} and ends == {-1}
    require(unsliced, f"{_SHORT}: the hidden_slice arguments are retired; slice the tensors")
    require(operator.index(num_heads) > 0, f"{_SHORT}: num_heads must be positive, got {num_heads}")
    (heads,) = layouts.unpack(_SHORT, query, layouts.ANY["BM(HK)"], QUERY, heads=num_heads)
    return fused_multi_head_attention_inference_v2(
        query=heads,
        query_layout="BMHK",
        key=key,
        key_layout="BM(HK)",
        value=value,
        value_layout="BM(HK)",
        attn_bias=attn_bias,
        causal=causal,
        causal_diagonal_offset=causal_diagonal_offset,
    )


class ConcatPast(Cat):
    """Joins a cache's past keys or values and the new ones along `axis`.

    Operands: (past, new), or only the new ones. The result's axes lie in memory in `order`.
    """

    name = _CONCAT
    order: Shape

    def infer(self, *parts: Meta) -> Meta:
        whole = super().infer(*parts)
        return whole.view(whole.shape, dense_strides(whole.shape, self.order))


def fused_attention_concat_past_key_value(
    *,
    past_key: Tensor | None = None,
    past_key_layout: str,
    past_value: Tensor | None = None,
    past_value_layout: str,
    key: Tensor,
    key_layout: str,
    value: Tensor,
    value_layout: str,
    key_head_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The past keys and values followed by the new ones, as new tensors in the past's layouts."""
    keys_as = layouts.choose(_CONCAT, "past_key_layout", past_key_layout, layouts.UNPACKED)
    values_as = layouts.choose(_CONCAT, "past_value_layout", past_value_layout, layouts.UNPACKED)
    new_key = key, layouts.choose(_CONCAT, "key_layout", key_layout, layouts.BATCHED)
    new_value = value, layouts.choose(_CONCAT, "value_layout", value_layout, layouts.BATCHED)
    pairs = [_key_and_value(new_key, new_value, key_head_size)]
    if past_key is not None and past_value is not None:
        head_size = pairs[0][0].shape[3]
        pairs.insert(0, _key_and_value((past_key, keys_as), (past_value, values_as), head_size))
    elif past_key is not None or past_value is not None:
        raise ArgumentError(f"{_CONCAT}: past_key and past_value must come together, got only one")
    if len({x.dtype for pair in pairs for x in pair}) > 1:
        got = ", ".join(str(x.dtype) for pair in pairs for x in pair)
        raise ArgumentError(f"{_CONCAT}: expected one dtype, got {got}")
    keys, values = zip(*pairs)
    return (
        layouts.pack(ConcatPast(1, keys_as.order)(*keys), keys_as),
        layouts.pack(ConcatPast(1, values_as.order)(*values), values_as),
    )


def _key_and_value(key: Source, value: Source, head_size: int | None) -> tuple[Tensor, Tensor]:
    (k,) = layouts.unpack(_CONCAT, *key, KEY, head_size=head_size)
    (v,) = layouts.unpack(_CONCAT, *value, VALUE, head_size=k.shape[3])
    if k.shape != v.shape:
        got = f"{tuple(k.shape)} and {tuple(v.shape)}"
        raise ArgumentError(f"{_CONCAT}: keys and values must have one [B, M, H, K], got {got}")
    return k, v
