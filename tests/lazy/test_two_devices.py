"""A GPU's graph that also uses tensors on the CPU."""

import copy
from contextlib import nullcontext

import pytest
from absent_gpus import SecondCpu, cuda_as
from harness import assert_close, to_numpy

import miniflow as flow

nn = flow.nn


@pytest.fixture(autouse=True, params=["cuda" if flow.cuda.is_available() else "stand-in"])
def gpu(request, monkeypatch):
    with nullcontext() if request.param == "cuda" else cuda_as(SecondCpu(), monkeypatch):
        yield


def assert_same(actual, expected):
    assert actual.device == expected.device
    assert_close(actual, to_numpy(expected), "float32")


def test_a_number_in_a_cpu_tensor_is_read_at_each_call():
    offset, x = flow.tensor(1.0), flow.randn(5, device="cuda")

    def function(x, rate):
        return x * (rate * 2).exp() + offset

    compiled = flow.compile(function)
    for rate in (0.1, 0.2, 0.3):
        offset += 1
        assert_same(compiled(x, flow.tensor(rate)), function(x, flow.tensor(rate)))


def test_state_on_the_cpu_changes_and_results_go_there():
    count, total, x = flow.tensor(0), flow.zeros(3), flow.arange(3.0, device="cuda")

    @flow.compile
    def step(x):
        count.add_(1)
        total.add_((x * count).cpu())
        return total.cuda() + 1, total.sum()

    for triangle in (1, 3, 6):
        on_gpu, on_cpu = step(x)
        assert_same(on_gpu, x * triangle + 1)
        assert_same(on_cpu, flow.tensor(3.0 * triangle))
    assert count.item() == 3


class Offloaded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.last = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 2)
        self.middle = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).cuda()

    def forward(self, ids):
        return self.last(self.middle(self.norm(self.table(ids)).cuda()).cpu()).square().mean()


def test_gradients_cross_both_ways():
    model, ids = Offloaded(), flow.randint(9, (2, 6))
    twin = copy.deepcopy(model)
    for run in (model, flow.compile(twin)):
        (run(ids[0]) + 2 * run(ids[1])).backward()
    for ours, expected in zip(twin.parameters(), model.parameters()):
        assert_same(ours.grad, expected.grad)


def test_a_training_step_reads_its_rate_on_both():
    model, ids = Offloaded(), flow.randint(9, (6,))
    twin = copy.deepcopy(model)
    for each, wrap in ((model, lambda step: step), (twin, flow.compile)):
        optimizer = flow.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)

        def step(ids, each=each, optimizer=optimizer):
            each(ids).backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(step)
        for rate in (0.1, 0.05, 0.2, 0.01):
            optimizer.param_groups[0]["lr"] = rate
            run(ids)
    for ours, expected in zip(twin.parameters(), model.parameters()):
        assert_same(ours, expected)


@pytest.mark.parametrize("make_cap", [float, flow.tensor])
def test_a_formula_takes_numbers_from_the_host(make_cap):
    def plain(x, cap):
        return cap * flow.tanh(x / cap)

    fused, cap = flow.extension.formula(plain), make_cap(2.0)
    x = flow.linspace(-3, 3, 7).cuda()
    assert_same(fused(x, cap), plain(x, cap))
    assert_same(nn.Graph.trace(fused)(x, cap), plain(x, cap))
    with pytest.raises(flow.ArgumentError, match="one device"):
        fused(x, flow.ones(7))
