"""`F.grouped_mm`, by its CPU loop and by the padded blocks that a GPU uses."""

import itertools

import numpy as np
import pytest
from graphs import trace_count
from harness import assert_close, rounded

import miniflow as flow
from miniflow.core.call import prepare
from miniflow.nn.functional import grouped_mm
from miniflow.ops.grouped_matmul import GroupedMatmul, GroupedOuter

ENDS = [[3, 5, 11], [0, 11, 11], [0, 0, 11], [1, 2, 3], [0, 0, 0], [4] * 5 + [9] * 9]


def reference(a, b, dy, ends):
    y, da, db = np.zeros_like(dy), np.zeros_like(a), np.zeros_like(b)
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        rows = slice(start, end)
        y[rows], da[rows], db[group] = (
            a[rows] @ b[group],
            dy[rows] @ b[group].T,
            a[rows].T @ dy[rows],
        )
    return y, da, db


def problem(ends, rows, dtype, device):
    rng, shapes = np.random.default_rng(0), [(rows, 8), (len(ends), 8, 16), (rows, 16)]
    arrays = [rounded(rng.normal(size=shape), dtype) for shape in shapes]
    tensors = [flow.tensor(x, getattr(flow, dtype), device, requires_grad=True) for x in arrays]
    return reference(*arrays, ends), *tensors, flow.tensor(ends, flow.int32, device)


@pytest.fixture(params=["as planned", "padded"])
def either_way(request, monkeypatch):
    """Has the CPU also take the way of a GPU."""
    for op in (GroupedMatmul, GroupedOuter) if request.param == "padded" else ():
        monkeypatch.setattr(op, "planned_on", ())
    prepare.cache_clear()
    yield
    prepare.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("ends", ENDS, ids=str)
def test_each_form_and_its_gradients(ends, dtype, device, either_way):
    (y, da, db), a, b, dy, offs = problem(ends, 11, dtype, device)
    for matrices in (b, b.mT.contiguous().mT):
        found = grouped_mm(a, matrices, offs=offs)
        for ours, theirs in zip([found, *flow.autograd.grad(found, (a, b), dy)], (y, da, db)):
            assert_close(ours, theirs, dtype)
    assert_close(grouped_mm(b.mT, a.T, offs=offs), y.T, dtype)
    assert_close(grouped_mm(a.T, dy, offs=offs), db, dtype)
    dy_grad = flow.autograd.grad(grouped_mm(a.T, dy, offs=offs), dy, b)[0]
    assert_close(dy_grad, y, dtype)


@pytest.mark.parametrize("seed", range(12))
def test_the_padded_blocks_hold_any_routing(seed, device):
    rng = np.random.default_rng(seed)
    rows, groups = [0, 3, 40, 97][seed % 4], rng.integers(1, 9)
    ends = np.cumsum(rng.multinomial(rows, rng.dirichlet([0.3] * (groups + 1))))[:-1].tolist()
    (y, _, db), a, b, dy, offs = problem(ends, rows, "float64", device)
    with flow.no_grad():
        a[ends[-1] :] = np.nan  # rows in no group reach no result
    assert_close(GroupedMatmul().decompose(a, b, offs), y, "float64")
    assert_close(GroupedOuter().decompose(a, dy, offs), db, "float64")


def test_one_trace_serves_every_routing(device, either_way):
    def step(a, b, dy, offs):
        y = grouped_mm(a, b, offs=offs)
        return y, *flow.autograd.grad(y, (a, b), dy)

    graph = flow.nn.Graph.trace(step)
    for ends in ENDS[:5]:
        expected, *tensors = problem(ends, 11, "float32", device)
        for ours, theirs in zip(graph(*tensors), expected):
            assert_close(ours, theirs)
    assert trace_count(graph) == 1


@pytest.mark.parametrize("ends", [[5, 3, 11], [-1, 3, 11], [3, 5, 12]], ids=str)
def test_bad_offsets_raise(ends, device):
    _, a, b, _, _ = problem([3, 5, 11], 11, "float32", device)
    offs = flow.tensor(ends, device=device)
    for run in (lambda a, b, offs: grouped_mm(a, b, offs=offs), GroupedMatmul().decompose):
        with pytest.raises(flow.ArgumentError, match="must not decrease"):
            run(a, b, offs).tolist()
    for bad in ({"offs": offs[:2]}, {"offs": offs.float()}, {}, {"offs": offs, "bias": a}):
        with pytest.raises(flow.ArgumentError, match="grouped_m"):
            grouped_mm(a, b, **bad)
