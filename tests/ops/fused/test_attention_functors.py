"""The attention functors: no copies, the mistakes that are easy to make, and bad input."""

import numpy as np
import pytest
import references
from harness import assert_close, to_numpy
from launches import launched
from table.rotary import UNPACKED, shape_in

import miniflow as flow
from miniflow._C import fused_attention_concat_past_key_value as concat
from miniflow._C import fused_multi_head_attention_inference as short_form
from miniflow._C import fused_multi_head_attention_inference_v2 as v2
from miniflow.nn.functional import scaled_dot_product_attention as sdpa


def assert_only_attention(steps, is_ragged=False):
    """With sequence starts the op also clears its two outputs, for rows of no sequence."""
    assert {op for op, _ in steps} - {"block_map"} == {"attention"}
    assert sum(step.startswith("elementwise") for _, step in steps) <= 2 * is_ragged


@pytest.mark.parametrize("layout", references.LAYOUTS)
@pytest.mark.parametrize("dtype", [flow.float32, flow.bfloat16])
def test_no_layout_launches_a_copy(device, layout, dtype):
    is_ragged, options = layout.startswith("("), {}
    if is_ragged:
        starts = flow.tensor([0, 2, 6], dtype=flow.int32, device=device)
        options = {"query_seq_start": starts, "key_seq_start": starts}
        options |= {"query_max_seq_len": 4, "key_max_seq_len": 4}
    query_layout = layout.replace("2", "3")
    query, key = (
        flow.randn(shape_in(each, 2, 6, 3, 64), dtype=dtype, device=device)
        for each in (query_layout, layout)
    )
    options |= {"query": query, "query_layout": query_layout, "query_head_size": 64}
    options |= {"key": key, "key_layout": layout, "value": key, "value_layout": layout}
    for output_layout in ["(BM)(HK)"] if is_ragged else ["BM(HK)", "MB(HK)"]:
        with launched() as steps:
            out = v2(**options, output_layout=output_layout)
        assert_only_attention(steps, is_ragged)
        assert out.is_contiguous()


@pytest.mark.parametrize("layout", UNPACKED)
def test_gradients_arrive_in_their_layouts_without_a_copy(device, layout):
    shape = shape_in(layout, 2, 6, 3, 64)
    q, k, v = (flow.randn(shape, device=device, requires_grad=True) for _ in range(3))
    layouts = {f"{role}_layout": layout for role in ("query", "key", "value")}
    out = v2(query=q, key=k, value=v, **layouts, query_head_size=64, output_layout="MB(HK)")
    dout = flow.randn(out.shape, device=device)
    with launched() as steps:
        out.backward(dout)
    assert {op for op, _ in steps} == {"attention_grad"}


def test_the_result_of_sdpa_lies_in_memory_as_the_query_does(device):
    plain = flow.randn(2, 4, 5, 64, device=device)
    transposed = flow.randn(2, 5, 4, 64, device=device).transpose(1, 2)
    mask = flow.randn(5, 5, device=device)
    for query in (plain, transposed):
        with launched() as steps:
            out = sdpa(query, plain[:1, :2], plain[:1, :2], mask, enable_gqa=True)
        assert_only_attention(steps)
        assert out.stride() == query.stride()
    for query in (plain[0], plain[0, 0], plain.view(2, 2, 2, 5, 64)):
        assert sdpa(query, query, query).is_contiguous()


def test_sdpa_applies_its_mask_and_aligns_causally_to_the_top_left(device):
    q, k, v = (flow.randn(1, 1, rows, 8, device=device) for rows in (2, 5, 5))
    assert_close(sdpa(q, k, v, is_causal=True)[0, 0, 0], to_numpy(v[0, 0, 0]))
    mask = flow.tensor([[False, False, False, True, False], [False] * 5], device=device)
    assert_close(sdpa(q, k, v, mask)[0, 0], [to_numpy(v[0, 0, 3]), np.zeros(8)])
    assert_close(sdpa(q, k, v, mask, is_causal=True)[0, 0], np.zeros((2, 8)))


def test_sdpa_drops_out_weights(device):
    q, k = flow.randn(2, 3, 40, 8, device=device), flow.randn(2, 3, 32, 8, device=device)
    identity = flow.tensor(np.eye(32, dtype=np.float32), device=device)  # shows the weights
    dropped = to_numpy(sdpa(q, k, identity, dropout_p=0.25))
    assert abs((dropped == 0).mean() - 0.25) < 0.02
    assert_close(dropped, to_numpy(sdpa(q, k, identity)) * (dropped != 0) / 0.75)


def test_a_three_dim_bias_is_per_head(device):
    q, bias = flow.randn(2, 3, 2 * 4, device=device), flow.randn(2, 3, 3, device=device)
    out = short_form(q, q, q, 2, attn_bias=bias)
    assert out.tolist() == short_form(q, q, q, 2, attn_bias=bias[None]).tolist()


def test_concat_makes_new_contiguous_tensors_even_without_a_past(device):
    new = flow.randn(2, 3, 4, 8, device=device)
    layouts = {"key_layout": "BMHK", "value_layout": "BMHK"}
    key, value = concat(
        key=new, value=new, **layouts, past_key_layout="BMHK", past_value_layout="BHMK"
    )
    assert key.data_ptr() != new.data_ptr() and key.is_contiguous() and value.is_contiguous()
    assert value.tolist() == new.transpose(1, 2).tolist()


X, STARTS = flow.ones(2, 3, 4, 8), flow.tensor([0, 3], dtype=flow.int32)
PLAIN = {"query": X, "key": X, "value": X}
PLAIN |= {f"{role}_layout": "BMHK" for role in PLAIN}
RAGGED = dict.fromkeys(("query", "key", "value"), X[0])
RAGGED |= {f"{role}_layout": "(BM)HK" for role in RAGGED} | {"output_layout": "(BM)(HK)"}
RAGGED |= {"query_seq_start": STARTS, "key_seq_start": STARTS}
RAGGED |= {"query_max_seq_len": 3, "key_max_seq_len": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"causal": False, "attn_mask_type": "none"}, "causal or attn_mask_type"),
        ({"attn_mask_type": "causal"}, "causal_from_top_left"),
        ({"causal_diagonal_offset": -1}, "offset"),
        ({"query_layout": "BKMH"}, "query_layout must be one of"),
        ({"key_layout": None}, "key_layout must be one of"),
        ({"output_layout": "BMHK"}, "output_layout must be one of"),
        ({"output_layout": "(BM)(HK)"}, "all layouts or none"),
        ({"key": None}, "without a key"),
        ({"value": None}, "without a value"),
        ({"query_layout": "BM(HK)"}, "needs 3 dims"),
        ({"query": X.flatten(2), "query_layout": "BM(HK)"}, "needs a positive head size"),
        ({"query": X.flatten(2), "query_layout": "BM(H2K)", "query_head_size": 8}, "no query"),
        ({"query_head_size": 4}, "must have K = 4"),
        ({"key": X[..., :4]}, "must have K = 8"),
        ({"value": X[:, :, :2]}, "must hold 4 heads"),
        ({"value": X[:, :2]}, "agree in length"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, "must divide"),
        ({"key": X[:1], "value": X[:1]}, "batch sizes"),
        ({"value": X.double()}, "one floating dtype"),
        ({"attn_bias": flow.ones(3, 1)}, "at least 3"),
        ({"attn_bias": flow.ones(2, 3)}, "at least 3"),
        ({"attn_bias": flow.ones(1, 1, 1, 3, 3)}, "attn_bias must"),
        ({"attn_bias": flow.ones(2, 3, 3)}, "must broadcast"),
        ({"query_max_seq_len": 4}, r"must be \(3, 3\)"),
        ({"key_seq_len": STARTS}, r"need \(BM\) layouts"),
        (RAGGED | {"key_max_seq_len": None}, "need both"),
        (RAGGED | {"key_seq_start": STARTS.long()}, "int32"),
        (RAGGED | {"key_seq_len": STARTS}, "key lengths"),
    ],
)
def test_bad_input_to_v2(options, message):
    with pytest.raises(ValueError, match=f"attention.*: .*{message}"):
        v2(**PLAIN | options)


def test_a_mask_type_is_not_taken_for_causal():
    with pytest.raises(TypeError, match="as attn_mask_type"):
        v2(**PLAIN, causal="causal_from_bottom_right")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 5}, "multiple of 5"),
        ({"num_heads": 0}, "must be positive"),
        ({"num_heads": 4, "key_hidden_slice_end": 8}, "retired"),
    ],
)
def test_bad_input_to_the_short_form(options, message):
    with pytest.raises(ValueError, match=f"inference: .*{message}"):
        short_form(*[X.flatten(2)] * 3, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"past_key_layout": "BM(H2K)"}, "past_key_layout must be one of"),
        ({"key_layout": "(BM)HK"}, "key_layout must be one of"),
        ({"past_value": None}, "must come together"),
        ({"value": X[:, :2]}, r"one \[B, M, H, K\]"),
        ({"past_key": X[:1], "past_value": X[:1]}, "shapes must agree"),
        ({"past_key": X.half()}, "one dtype"),
        ({"key": X.flatten(2), "key_layout": "BM(HK)"}, "needs a positive head size"),
    ],
)
def test_bad_input_to_concat(options, message):
    plain = dict.fromkeys(["past_key", "past_value", "key", "value"], X)
    with pytest.raises(ValueError, match=f"concat_past_key_value: .*{message}"):
        concat(**plain | {f"{role}_layout": "BMHK" for role in plain} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query": X[0, 0, 0]}, "at least 2 dims"),
        ({"key": X[:, :2], "value": X[:, :2]}, "need enable_gqa"),
        ({"key": X[:, :2], "value": X[:, :2], "enable_gqa": True}, "must divide"),
        ({"key": X[0, 0], "value": X[0, 0], "enable_gqa": True}, "at least 3 dims"),
        ({"key": X[..., :4]}, "one head size"),
        ({"value": X[:, :, :2]}, "agree in length"),
        ({"attn_mask": flow.ones(4, 5)}, "attn_mask must broadcast"),
        ({"attn_mask": flow.ones(1, 1, 1, 4, 4)}, "attn_mask must broadcast"),
        ({"attn_mask": flow.ones(4, 4).long()}, "must be bool"),
        ({"dropout_p": 2.0}, "dropout_p"),
    ],
)
def test_bad_input_to_sdpa(options, message):
    with pytest.raises(ValueError, match=f"attention: .*{message}"):
        sdpa(**{"query": X, "key": X, "value": X} | options)
