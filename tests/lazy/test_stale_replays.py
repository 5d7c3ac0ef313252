"""Programs in which a replay could easily use something that has changed since its trace."""

import copy
import dataclasses

import numpy as np
import pytest
from graphs import Training, trace_count
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.lazy import pipeline
from miniflow.lazy.passes import safe_writes

F = nn.functional

WRITES = {
    "subscript": lambda v, order: v.__setitem__(order, v.clone()),
    "index_copy_": lambda v, order: v.index_copy_(0, order, v.clone()),
    "index_add_": lambda v, order: v.index_add_(0, order, v.clone()),
    "scatter_": lambda v, order: v.scatter_(0, order, v.clone()),
    "elementwise": lambda v, order: v.mul_(v.clone()),
}


@pytest.mark.parametrize("is_state", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_of_a_clone_of_its_own_target(name, is_state, device):
    def run(x):
        v = x if is_state else x.cumsum(0)
        WRITES[name](v, flow.arange(4, device=device).flip(0))
        return v + 0

    lazy, eager = (f(flow.arange(1.0, 5, device=device)) for f in (flow.compile(run), run))
    assert lazy.tolist() == eager.tolist()


def test_the_verifier_finds_a_write_that_reads_its_target(monkeypatch):
    monkeypatch.setattr(
        pipeline, "PASSES", [x for x in pipeline.PASSES if x[1] is not safe_writes.run]
    )

    def run(x):
        WRITES["subscript"](v := x.cumsum(0), flow.tensor([3, 2, 1, 0]))
        return v

    with pytest.raises(AssertionError, match="reads memory that it is overwriting"):
        flow.compile(run)(flow.ones(4))


class Dot(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(flow.zeros(2))

    def forward(self, x):
        return (self.weight * x).sum()


@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_that_comes_changes_and_goes(kind, device):
    model, factor, weights = Dot().to(device), 0, []
    graph = Training(model, flow.optim.SGD(model.parameters(), 1))

    def hook(x):
        if kind == "register_hook":
            return x * factor
        x.grad.mul_(factor)

    def step():
        graph(flow.ones(2, device=device))
        weights.append(model.weight[0].item())

    step()
    handle = getattr(model.weight, kind)(hook)
    step()
    factor = 3
    step()
    handle.remove()
    step()
    assert weights == [-1, -1, -4, -5]


def test_hooks_that_eager_backward_runs_cause_no_trace():
    model, traces = Dot(), []
    compiled = flow.compile(lambda x: traces.append(1) or model(x))
    for factor in (1, 2, 3):
        handle = model.weight.register_hook(lambda g, factor=factor: g * factor)
        compiled(flow.ones(2)).backward()
        handle.remove()
    assert model.weight.grad.tolist() == [6, 6] and len(traces) == 1


@dataclasses.dataclass
class Batch:
    x: object

    def __post_init__(self):
        self.mask, self.parts = self.x > 0, {"double": [2 * self.x]}
        self.sign = 1 if self.x[0] > 0 else -1


def test_a_dataclass_brings_the_attributes_that_are_not_fields():
    graph = nn.Graph.trace(lambda b: b.parts["double"][0] * b.mask * b.sign)
    found = [graph(Batch(flow.tensor(x))).tolist() for x in ([1.0, -1], [2.0, 3], [-1.0, 4])]
    assert found == [[2, 0], [4, 6], [0, -8]] and trace_count(graph) == 2
    for value in (1.0, 2.0):
        batch = Batch(flow.ones(2))
        batch.sign = np.float32([value])
        assert flow.compile(lambda b: b.x * float(b.sign[0]))(batch).tolist() == [value] * 2


def test_the_keys_of_a_dict_and_their_order_are_watched():
    table = {2: None, 3: None}
    step = flow.compile(lambda x: x * next(iter(table)))
    assert step(flow.ones(())).item() == 2
    table[2] = table.pop(2)
    assert step(flow.ones(())).item() == 3
    table.clear(), table.update({5: None, 7: None})
    assert step(flow.ones(())).item() == 5


def test_a_rate_can_be_rounded():
    class Rounding(flow.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.data.sub_(round(group["lr"], 1) * p.grad)

    model = Dot()
    graph = Training(model, optimizer := Rounding(model.parameters(), {"lr": 0.52}))
    graph(flow.ones(2))
    optimizer.param_groups[0]["lr"] = 0.98
    graph(flow.ones(2))
    assert model.weight.tolist() == [-1.5, -1.5] and trace_count(graph) == 1


def test_a_copy_of_a_graph_that_has_run_trains_its_own_model(device):
    model = Dot().to(device)
    graph, x = Training(model, flow.optim.SGD(model.parameters(), 1)), flow.ones(2, device=device)
    graph(x)
    twin = copy.deepcopy(graph)
    twin(x), twin(x)
    twin.config.enable_passes("copies", mode=False)
    assert (model.weight.tolist(), twin.model.weight.tolist()) == ([-1, -1], [-3, -3])
    assert graph.is_compiled and not twin.is_compiled


class Classifier(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), 1))

    def build(self, x, targets, offsets):
        loss = F.cross_entropy(self.model(x) + offsets, targets)
        loss.backward()
        return loss


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("whole", [["offsets"], [2], "offsets"])
def test_weighted_pieces_and_a_whole_argument_give_the_whole_batch(whole, by_keyword, device):
    model = nn.Linear(5, 4).to(device)
    at_once, in_pieces = Classifier(model), Classifier(copy.deepcopy(model))
    in_pieces.config.set_gradient_accumulation_steps(
        2, whole=whole, weight=lambda x, targets, offsets: (targets >= 0).sum()
    )
    x, offsets = flow.randn(6, 5, device=device), flow.randn(4, device=device)
    for listed in ([0, 1, 2, 3, -100, -100], [-100, 1, -100, 3, 0, 0], [-100] * 3 + [1] * 3):
        targets = flow.tensor(listed, device=device)
        at_once(x, targets, offsets)
        in_pieces(x, targets, offsets=offsets) if by_keyword else in_pieces(x, targets, offsets)
    assert_close(in_pieces.model.weight, to_numpy(model.weight))


def test_cutting_arguments_of_unequal_sizes_warns():
    graph = Classifier(nn.Linear(5, 4))
    operands = flow.randn(6, 5), flow.zeros(6, dtype=flow.int64), flow.randn(2, 4)
    graph.config.set_gradient_accumulation_steps(2)
    with pytest.warns(UserWarning, match=r"the sizes \[2, 6\]"):
        graph(*operands)
    graph.config.set_gradient_accumulation_steps(2, whole=["ofsets"])
    with pytest.raises(ValueError, match="ofsets"):
        graph(*operands)
