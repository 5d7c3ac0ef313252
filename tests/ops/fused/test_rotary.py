"""Rotary embedding: worked examples, the mistakes that are easy to make, and bad input."""

import sys

import numpy as np
import pytest
import references
from absent_gpus import TARGETS, kernels_of
from harness import assert_close, rounded, to_numpy
from launches import launched
from table.rotary import BATCHED, UNPACKED, shape_in

import miniflow as flow
from miniflow._C import fused_apply_rotary_emb as rotary
from miniflow._C import fused_apply_rotary_emb_grad as rotary_grad


def counting(device, *shape):
    return flow.arange(1.0, np.prod(shape) + 1, device=device).view(shape).requires_grad_()


def check(device, x, **options):
    """Values, and the gradient for a random dy, against the reference."""

    def tensor(array):
        return flow.tensor(array, device=device) if isinstance(array, np.ndarray) else array

    leaf = tensor(x).requires_grad_()
    y = rotary(leaf, **{name: tensor(value) for name, value in options.items()})
    assert_close(y, references.fused_apply_rotary_emb(x, **options))
    dy = normal(*y.shape)
    y.backward(tensor(dy))
    assert_close(leaf.grad, references.fused_apply_rotary_emb_grad(x, dy, **options))
    return to_numpy(leaf.grad)


def normal(*shape):
    return to_numpy(flow.randn(shape)).astype(np.float32)


def test_worked_example_with_neighbours(device):
    x = flow.tensor([[[[1.0, 2, 3, 4]] * 2]], device=device)
    options = {"mode": "interval", "base": 100}
    y = [[1, 2, 3, 4], [-1.142640, 1.922076, 2.585679, 4.279517]]
    assert_close(rotary(x, **options)[0, 0], y)
    assert_close(rotary_grad(x, x, **options)[0, 0, 1], [2.223244, 0.239134, 3.384346, 3.680516])


def test_worked_example_with_two_planes(device):
    ids = flow.tensor([[[1], [2]]], device=device)
    y = rotary(counting(device, 1, 1, 1, 10), position_ids=ids, rotary_size=8, base=100)
    turned = [-1.984111, 1.590675, 2.462378, 4.179683, -8.445816, 4.291045, 1.633459, 9.032549]
    assert_close(y[0, 0, 0], [*turned, 9, 10])


def test_worked_example_with_packed_heads(device):
    x = counting(device, 1, 1, 12)
    y = rotary(
        x,
        cos=flow.tensor([[1.0, 1], [2, 3]], device=device),
        sin=flow.tensor([[0.0, 0], [5, 7]], device=device),
        position_ids=flow.tensor([[[1]]], device=device),
        x_layout="BM(H3K)",
        output_layout="BMHK",
        k_size=2,
        tensor_index=1,
    )
    assert y.tolist() == [[[[-14, 33], [-32, 93]]]]
    y.backward(counting(device, 1, 1, 2, 2).detach())
    assert x.grad.tolist() == [[[0, 0, 16, 1, 0, 0, 0, 0, 34, -3, 0, 0]]]


@pytest.mark.parametrize("mode", ["plane", "interval"])
@pytest.mark.parametrize("planes", [1, 2])
def test_table_rows_are_one_plane_wide(device, mode, planes):
    """Also with channels beyond the rotated ones, which the tables do not cover."""
    ids = np.random.default_rng(0).integers(0, 50, (2, planes, 40))
    tables = {"cos": normal(50, 16), "sin": normal(50, 16)}
    check(
        device, normal(2, 5, 40, 48), **tables, position_ids=ids, rotary_size=16 * planes, mode=mode
    )


@pytest.mark.parametrize(("layout", "role"), [("BM(H3K)", 0), ("MB(H3K)", 2), ("BM(H2K)", 1)])
def test_the_packed_gradient_fills_its_own_slot_and_zeros_the_others(device, layout, role):
    x = normal(*shape_in(layout, 2, 3, 2, 4))
    dx = check(device, x, x_layout=layout, output_layout="BHMK", k_size=4, tensor_index=role)
    slot = references.unpack(dx, layout, role, head_size=4)
    assert np.count_nonzero(dx) == np.count_nonzero(slot) == slot.size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("mode", ["plane", "interval"])
def test_angles_stay_accurate_far_out(device, dtype, mode):
    ids = np.array([[[257, 4095, 100_003, 16_777_217, -5]]])
    x = rounded(normal(1, 2, 5, 64), dtype)
    given = flow.tensor(x, device=device).to(getattr(flow, dtype))
    y = rotary(given, position_ids=flow.tensor(ids, device=device), mode=mode)
    assert_close(y, references.fused_apply_rotary_emb(x, position_ids=ids, mode=mode), dtype)


@pytest.mark.parametrize("position", [-1, 6, 2**40])
def test_a_position_outside_the_tables_raises(device, position):
    x, table = flow.ones(1, 2, 2, 8, device=device), flow.ones(6, 8, device=device)
    ids = flow.tensor([[[0, position]]], device=device)
    with pytest.raises(IndexError, match=f"position {position} is outside the tables' 6 rows"):
        rotary(x, cos=table, sin=table, position_ids=ids).cpu()
    assert rotary(x, cos=table, sin=0 * table).tolist() == x.tolist()


@pytest.mark.parametrize("mode", ["plane", "interval"])
def test_an_odd_head_size(device, mode):
    check(device, normal(2, 3, 4, 7), rotary_size=6, mode=mode)


def test_only_x_gets_a_gradient_and_it_is_not_kept(device):
    table = flow.ones(3, 4, device=device, requires_grad=True)
    leaf = counting(device, 1, 2, 3, 4)
    assert not rotary(leaf.detach(), cos=table, sin=table).requires_grad
    x = leaf + 1
    holders, y = sys.getrefcount(x._storage), rotary(x, cos=table, sin=table)
    now = sys.getrefcount(x._storage)
    assert now == holders
    y.sum().backward()
    assert table.grad is None and leaf.grad is not None


def test_under_autocast_the_result_follows_x(device):
    x, table = flow.randn(1, 2, 3, 4, device=device), flow.randn(3, 4, device=device).bfloat16()
    with flow.autocast(device, flow.bfloat16):
        y = rotary(x, cos=table, sin=table)
    assert y.tolist() == rotary(x, cos=table.float(), sin=table.float()).tolist()


@pytest.mark.parametrize("output_layout", UNPACKED)
@pytest.mark.parametrize("layout", BATCHED)
def test_no_layout_launches_a_copy(device, layout, output_layout):
    x = flow.randn(shape_in(layout, 2, 3, 5, 8), device=device, requires_grad=True)
    dy = flow.randn(shape_in(output_layout, 2, 3, 5, 8), device=device)
    with launched() as steps:
        y = rotary(x, x_layout=layout, output_layout=output_layout, k_size=8, tensor_index=1)
        if layout in UNPACKED:
            y.backward(dy)
    assert [op for op, _ in steps] == [rotary.__name__, rotary_grad.__name__][: len(steps)]
    assert len(steps) == 1 + (layout in UNPACKED) and y.is_contiguous()


def test_slices_of_a_packed_projection_move_16_bytes_at_a_time_on_a_gpu():
    key = flow.zeros(2, 5, 3 * 128, dtype=flow.bfloat16).split(128, dim=2)[1].view(2, 5, 2, 64)
    table = flow.zeros(9, 64)[2:]
    (kernel,) = kernels_of(
        lambda: rotary(key, cos=table, sin=table, x_layout="BMHK"), TARGETS["sm_90a"]
    )
    assert kernel.name.startswith("rotary<bf16, float, u32, 8,")


def ids(*shape, dtype=flow.int64):
    return flow.zeros(shape, dtype=dtype)


def tables(*shape, dtype=flow.float32):
    return {"cos": flow.ones(shape, dtype=dtype), "sin": flow.ones(shape, dtype=dtype)}


PACKED = {"x": flow.ones(2, 3, 48), "x_layout": "BM(H3K)", "output_layout": "BMHK", "k_size": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_size": 5, "position_ids": ids(2, 2, 3)}, "must divide by 4, got 5"),
        ({"rotary_size": 6, "position_ids": ids(2, 2, 3)}, "must divide by 4, got 6"),
        ({"rotary_size": 0}, r"in \[1, 8\], got 0"),
        ({"rotary_size": 10}, r"in \[1, 8\], got 10"),
        ({"x": flow.ones(2, 4, 3, 7)}, "must divide by 2, got 7"),
        ({"x": ids(2, 4, 3, 8)}, "expected floats"),
        ({"x": flow.ones(4, 3, 8)}, "needs 4 dims"),
        ({"mode": "half"}, "mode must be"),
        ({"base": 0}, "base must be positive"),
        ({"k_size": 4}, "must have K = 4"),
        ({"x_layout": "(BM)HK"}, "x_layout must be one of"),
        ({"tensor_index": 3}, "tensor_index must be 0, 1 or 2"),
        ({"position_ids": ids(1, 1, 3)}, r"must be \[2, 1 or 2, 3\]"),
        ({"position_ids": ids(2, 3)}, r"must be \[2, 1 or 2, 3\]"),
        ({"position_ids": ids(2, 1, 3, dtype=flow.float32)}, "int32 or int64"),
        ({"cos": flow.ones(3, 8)}, "must come together"),
        (tables(3, 4), r"\[3 or more, 8\]"),
        (tables(2, 8), r"\[3 or more, 8\]"),
        (tables(1, 3, 8), r"\[3 or more, 8\]"),
        (tables(3, 8, dtype=flow.float16), "must both be miniflow.float32"),
        (PACKED | {"output_layout": None}, "output_layout must be one of"),
        (PACKED | {"k_size": None}, "needs a positive head size"),
        (PACKED | {"k_size": 6}, "needs a multiple of 18"),
        (PACKED | {"x_layout": "BM(H2K)"}, "holds no query"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=f"fused_apply_rotary_emb: .*{message}"):
        rotary(**{"x": flow.ones(2, 4, 3, 8)} | options)


def test_bad_types_and_a_mismatched_dy():
    x = flow.ones(2, 4, 3, 8)
    for options in ({"x": x.numpy()}, {"x": x, "rotary_size": 4.0}, {"x": x, "position_ids": [0]}):
        with pytest.raises(TypeError):
            rotary(**options)
    for dy in (x[:1], x.double()):
        with pytest.raises(ValueError, match="dy must be like the output"):
            rotary_grad(x, dy)
