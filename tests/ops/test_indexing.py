"""What the op table cannot show about indexing: errors, aliasing, repeatability and graphs."""

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
import miniflow.nn.functional as F
from miniflow.core.modes import switched


def launched(function):
    """The names of the ops that `function` launches. Views launch nothing."""
    calls = []
    with switched(observers=(lambda call, *_: calls.append(call),)):
        function()
    return [call.expr.name for call in calls if call.view_offsets is None]


@pytest.mark.parametrize(
    ("use", "bad"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[i], -5),
        (lambda x, i: x.index_put_((i,), x[0].clone()), 2**40),
        (lambda x, i: x.index_add_(0, i, x[:2].clone()), 4),
        (lambda x, i: x.gather(0, i[None]), -1),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: F.embedding(i, x), 4),
    ],
)
def test_a_bad_index_raises_and_touches_nothing_outside(device, use, bad):
    whole = flow.ones(12, 8, device=device)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for dim 0 of size 4"):
        use(whole[4:8], flow.tensor([1, bad], device=device)).cpu()
    assert whole[:4].eq(1).all() and whole[8:].eq(1).all()


def test_a_cache_write_is_one_op_in_place(device):
    cache, k = flow.zeros(2, 3, 9, 8, device=device), flow.randn(2, 3, 1, 8, device=device)
    for position in (flow.tensor([4], device=device), flow.tensor(5, device=device)):
        values, index = k if position.ndim else k[:, :, 0], np.s_[:, :, position]
        assert launched(lambda: cache.__setitem__(index, values)) == ["index_put"]  # noqa: B023
    assert flow.equal(cache[:, :, 4:6], k.expand(2, 3, 2, 8))
    assert cache.count_nonzero() == 2 * k.numel()


def test_writes_by_tensors_and_masks_stay_live_in_a_graph(device):
    def step(cache, position, logits):
        cache[:, position] = logits
        logits = logits.clone()
        logits[logits < logits.topk(2).values[:, [-1]]] = -flow.inf
        return logits, cache[:, position]

    compiled, cache = flow.compile(step), flow.zeros(2, 3, 5, device=device)
    for position in range(3):
        operands = flow.tensor(position, device=device), flow.randn(2, 5, device=device)
        results = compiled(cache, *operands)
        flow.testing.assert_close(results, step(cache.clone(), *operands))
        assert flow.equal(cache[:, position], operands[1])


def test_a_graph_refuses_a_shape_that_depends_on_data():
    with pytest.raises(flow.TracingError, match="depends on the data"):
        flow.compile(lambda x: x[x > 0], fullgraph=True)(flow.randn(3))


def test_a_0d_tensor_selects_a_view(device):
    x = flow.zeros(3, 2, device=device)
    for row in flow.tensor([0, 2], device=device):
        x[row][1] = 7
    assert x[:, 1].tolist() == [7, 0, 7]


def test_values_and_indices_may_be_the_target_itself(device):
    x = flow.tensor([2, 0, 3, 1], device=device)
    x[x] = x
    assert x.tolist() == [0, 1, 2, 3]


def test_backward_refuses_a_tensor_that_a_scatter_changed(device):
    y = flow.ones(3, device=device, requires_grad=True).exp()
    with flow.no_grad():
        y[[0]] = 5
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_the_last_value_wins_when_deterministic(device):
    rows, values = flow.randint(4, (3000,)), flow.randn(3000, 8)
    x, expected = flow.zeros(4, 8, device=device), np.zeros((4, 8))
    flow.use_deterministic_algorithms(True)
    try:
        x[rows] = values.to(device)
    finally:
        flow.use_deterministic_algorithms(False)
    for row, value in zip(rows.tolist(), values.numpy()):
        expected[row] = value
    np.testing.assert_array_equal(to_numpy(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_embedding_gradient_of_heavy_repeats(device, dtype):
    """It is accurate, it repeats bit for bit, and the padding row gets none."""
    ids = (flow.rand(20000) ** 3 * 9).long()
    dy = (flow.rand(20000, 12) + 1).to(getattr(flow, dtype))
    weight = flow.zeros(10, 12, dtype=dy.dtype, device=device, requires_grad=True)
    first, second = (
        flow.autograd.grad(F.embedding(ids.to(device), weight, 2), weight, dy.to(device))[0]
        for _ in range(2)
    )
    expected = np.zeros((10, 12))
    np.add.at(expected, ids.numpy(), to_numpy(dy))
    expected[2] = 0
    assert_close(first, expected, dtype)
    assert flow.equal(first, second)


def test_a_tied_head_and_embedding_add_their_gradients_in_a_graph(device):
    weight = flow.randn(11, 8, device=device, requires_grad=True)

    def gradient(ids):
        loss = F.linear(F.embedding(ids, weight).tanh(), weight).square().mean()
        return flow.autograd.grad(loss, weight)[0]

    compiled = flow.compile(gradient)
    for _ in range(2):
        ids = flow.randint(11, (3, 7), device=device)
        assert_close(compiled(ids), to_numpy(gradient(ids)))


def test_an_overlapping_view_follows_a_write_to_its_base(device):
    x = flow.ones(4, device=device, requires_grad=True)
    base = x.clone()
    windows = base.unfold(0, 2, 1)
    base.mul_(3)
    windows.sum().backward()
    assert x.grad.tolist() == [3, 6, 6, 3]


@pytest.mark.parametrize("index_dtype", [flow.int32, flow.int64])
@pytest.mark.parametrize("places", [7, 9000])  # summed in a wide copy of the table, or sorted
@pytest.mark.parametrize("dim", [0, 1])
def test_large_scatters_keep_their_order_across_threads(dim, places, index_dtype):
    rng = np.random.default_rng(0)
    picks, values = rng.integers(0, 7, (300, 200)), rng.standard_normal((300, 200), np.float32)
    start = np.ones((places, 200) if dim == 0 else (300, places))
    where = list(np.indices(picks.shape))
    where[dim] = picks
    sums, last = start.copy(), start.copy()
    np.add.at(sums, tuple(where), values)
    last[tuple(where)] = values
    x, index, src = flow.tensor(start).float(), flow.tensor(picks, index_dtype), flow.tensor(values)
    np.testing.assert_array_equal(x.scatter_add(dim, index, src).numpy(), sums.astype(np.float32))
    np.testing.assert_array_equal(x.scatter(dim, index, src).numpy(), last)
    index[-1, -1] = places
    with pytest.raises(IndexError, match=f"index {places} is out of range"):
        x.scatter_add_(dim, index, src)
    assert (x == 1).all()
