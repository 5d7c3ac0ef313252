"""Programs in which a replay could easily use something that has changed since its trace."""

import copy
import dataclasses
import functools
import math
import numbers
import threading
import warnings

import numpy as np
import pytest
from graphs import Training, counts, eager_step, trace_count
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
        flow.compile(run, fullgraph=True)(flow.ones(4))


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
    model = Dot()
    compiled = flow.compile(model)
    for factor in (1, 2, 3):
        handle = model.weight.register_hook(lambda g, factor=factor: g * factor)
        compiled(flow.ones(2)).backward()
        handle.remove()
    assert model.weight.grad.tolist() == [6, 6] and counts(compiled) == (1, 0)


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


def test_a_user_s_optimizer_sees_numbers():
    def spellings(lr):
        assert isinstance(lr, float) and isinstance(lr, numbers.Real) and not isinstance(lr, int)
        return float(np.sqrt(lr * lr)) * float(f"{lr:.1f}") * (2 if lr.is_integer() else 1)

    class Counting(flow.optim.Optimizer):
        def __init__(self, params, read):
            super().__init__(params, {"lr": 1.0})
            self.calls, self.again, self.read = 0, 0, read

        def step(self):
            self.calls += 1
            self.again = self.again + 1
            for group in self.param_groups:
                for p in group["params"]:
                    p.data.sub_(self.read(group["lr"]) * p.grad / self.calls / self.again)

    class Exact(Counting):
        def step(self):
            assert type(self.param_groups[0]["lr"]) is float
            super().step()

    def train(kind, read, lazy):
        model = Dot()
        optimizer = kind(model.parameters(), read)
        step = (
            Training(model, optimizer) if lazy else functools.partial(eager_step, model, optimizer)
        )
        for lr in (1.0, 0.5, 0.5, 2.0, 0.25, 4.0):
            optimizer.param_groups[0]["lr"] = lr
            step(flow.ones(2))
        return [*model.weight.tolist(), optimizer.calls, optimizer.again], step

    def checked(lr):
        return lr if isinstance(lr, float) else None

    for kind, read in [(Counting, spellings), (Exact, abs), (Counting, checked)]:
        found, graph = train(kind, read, lazy=True)
        assert found == pytest.approx(train(kind, read, lazy=False)[0])
    assert counts(graph) == (1, 0)


class Statistic(Dot):
    def __init__(self):
        super().__init__()
        self.other = nn.Parameter(flow.ones(2))

    def forward(self, x):
        y = self.weight * x
        self.spread = (y * self.other).square().sum().sqrt()
        return y * 2, y.sqrt(), y


@pytest.mark.parametrize("used", [[0], [2], [0, 2], [0, 1], [1, 2]])
def test_a_result_that_the_loss_leaves_out_adds_nothing(used, device):
    model = Statistic().to(device)
    compiled = flow.compile(model, dynamic=False)
    for call in (compiled, compiled, model):
        model.zero_grad()
        results = call(flow.ones(2, device=device))
        sum(results[i].sum() for i in used).backward()
        assert model.weight.grad.tolist() == [sum([2, math.inf, 1][i] for i in used)] * 2
        assert model.other.grad is None


def test_the_gradient_of_a_returned_intermediate():
    def both(x, retains=False):
        hidden = x * 2
        if retains:
            hidden.retain_grad()
        return hidden, hidden.square().sum()

    x, compiled = flow.ones(1, requires_grad=True), flow.compile(both)
    for ask in (flow.Tensor.retain_grad, lambda x: x.register_hook(print)):
        hidden, loss = compiled(x)
        ask(hidden)
        with pytest.raises(RuntimeError, match="stays inside the function"):
            loss.backward()
    hidden, loss = compiled(x)
    with pytest.raises(RuntimeError, match="stays inside the function"):
        flow.autograd.grad(loss + hidden.sum(), hidden)
    hidden.retain_grad(), hidden.sum().backward()
    assert hidden.grad.tolist() == [1]

    hidden, loss = flow.compile(both)(x, retains=True)
    loss.backward()
    assert hidden.grad.tolist() == [4]

    @nn.Graph.trace
    def graph(x):
        hidden, loss = both(x, retains=True)
        loss.backward()
        return hidden, x.grad

    assert [graph(x)[0].grad.tolist() for _ in range(2)] == [[4], [4]]


def test_a_hook_that_keeps_a_gradient_is_honoured():
    kept = []

    @flow.compile
    def step(x):
        (hidden := x * 2).register_hook(kept.append)
        return hidden.square().sum()

    for value in (1.0, 2.0, 3.0):
        step(flow.tensor(value, requires_grad=True)).backward()
    assert [x.item() for x in kept] == [4, 8, 12]


def test_a_change_between_forward_and_backward_is_named():
    class Reverse(flow.autograd.Function):
        strength = 1.0
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: -Reverse.strength * gradient)

    y = flow.compile(Reverse.apply)(flow.ones((), requires_grad=True))
    Reverse.strength = 3.0
    with pytest.warns(UserWarning, match="Reverse.strength changed between"):
        y.backward()


class Binary(Dot):
    def forward(self, x):
        real = self.weight.data
        self.weight.data = real.sign()
        y = (self.weight * x).sum() * self.weight.data.sum()
        self.weight.data = real
        return y


@pytest.mark.parametrize("lazy", ["graph", "compile"])
def test_data_that_is_swapped_and_put_back(lazy, device):
    model = Binary().to(device)
    model.weight.data.add_(2.5)
    optimizer = flow.optim.SGD(model.parameters(), 0.5)
    called = Training(model, optimizer) if lazy == "graph" else flow.compile(model)
    step = called if lazy == "graph" else functools.partial(eager_step, called, optimizer)
    assert [step(flow.ones(2, device=device)).item() for _ in range(4)] == [4, 4, 4, 4]
    assert model.weight.tolist() == [0.5, 0.5] and counts(called) == (1, 0)


@pytest.mark.parametrize("wrap", [flow.compile, nn.Graph.trace])
@pytest.mark.filterwarnings("ignore:.*runs eagerly")
def test_data_that_is_replaced_for_good(wrap):
    weight, other, history = flow.ones(1), flow.zeros(1), {}

    def double():
        weight.data = weight * 2

    def remember():
        history["old"], weight.data = weight.data, weight * 2

    def swap():
        weight.data, other.data = other.data, weight.data

    double, remember, swap = steps = [wrap(step) for step in (double, remember, swap)]
    for step in (double, double, remember, remember, remember, swap, swap, swap):
        step()
    assert (weight.item(), other.item(), history["old"].item()) == (0, 32, 16)
    assert counts(steps[0]) == (1, 0)


def test_a_cache_stays_one_with_its_view(device):
    class Cached(nn.Module):
        cache = None

        def forward(self, x):
            if self.cache is None:
                self.cache = x.new_zeros(4)
                self.tail = self.cache[2:]
            self.tail += x
            return self.cache.sum()

    step = flow.compile(Cached(), dynamic=False)
    assert [step(flow.ones(2, device=device)).item() for _ in range(4)] == [2, 4, 6, 8]


def in_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start(), thread.join()


@pytest.mark.parametrize("goes_back", [False, True])
def test_another_thread_s_eval_during_a_trace(goes_back):
    class Interrupted(nn.Module):
        def forward(self, x):
            interrupt(self.eval)
            y = x * (2 if self.training else 1)
            interrupt(self.train if goes_back else self.eval)
            return y

    def interrupt(action):
        if not is_over.locked():
            in_another_thread(action)

    model, is_over = Interrupted(), threading.Lock()  # no trace watches a lock
    compiled = flow.compile(model, dynamic=False)
    compiled(flow.ones(()))
    is_over.acquire()
    model.train()
    assert [compiled(flow.ones(())).item() for _ in range(2)] == [2, 2] and model.training


def test_another_thread_s_write_to_a_dict_is_not_repeated():
    flags, lock = {"on": True}, threading.Lock()

    def step(x):
        if lock.acquire(blocking=False):  # only the first time
            in_another_thread(lambda: flags.update(on=False))
        return x * flags["on"]

    compiled = flow.compile(step)
    compiled(flow.ones(()))
    flags["on"] = True
    assert [compiled(flow.ones(())).item() for _ in range(3)] == [1, 1, 1] and flags["on"]


@pytest.mark.parametrize("wrap", [flow.compile, nn.Graph.trace])
def test_a_layer_that_is_built_inside(wrap, device):
    class Late(nn.Module):
        layer = None

        def forward(self, x):
            if self.layer is None:
                self.layer = nn.Linear(x.shape[1], 3).to(x.device)
            passing = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2), nn.Softmax(-1)).to(x.device)
            return passing(self.layer(x))

    def run(wrap):
        flow.manual_seed(0)
        step = wrap(model := Late())
        results = [step(flow.ones(2, 4, device=device)) for _ in range(4)]
        assert [type(p) for p in model.parameters()] == [nn.Parameter] * 2
        return flow.cat(results), step

    actual, step = run(wrap)
    assert_close(actual, to_numpy(run(lambda model: model)[0]), roundings=10)
    assert counts(step) == (1, 1)


def test_a_graph_whose_backward_is_for_nothing_warns():
    model = Dot()
    with pytest.warns(UserWarning, match="trains nothing"):
        nn.Graph.trace(lambda x: model(x).backward())(flow.ones(2))
    with warnings.catch_warnings(action="error"):
        nn.Graph.trace(lambda x: model(x).backward() or model.weight.grad)(flow.ones(2))


def test_one_tensor_as_two_arguments():
    graph, x = nn.Graph.trace(lambda a, b: a + b * (a is b)), flow.ones(())
    assert (graph(x, x).item(), graph(x, x + 0).item()) == (2, 1)


def test_data_that_moves_within_one_storage():
    flat = flow.arange(4.0)
    weight = flat[:2].detach()
    graph = nn.Graph.trace(lambda: weight * 1)
    graph()
    weight.data = flat[2:]
    assert graph().tolist() == [2, 3]


def test_a_scaler_scales_a_backward_to_chosen_inputs():
    model = Dot()
    graph = nn.Graph.trace(lambda x: model(x).backward(inputs=[model.weight]))
    graph.add_optimizer(flow.optim.SGD(model.parameters(), 1))
    graph.set_grad_scaler(flow.amp.GradScaler())
    graph(flow.ones(2))
    assert model.weight.tolist() == [-1, -1]


class Scaler:
    def __call__(self, x):
        return x * self.scale


def hooked(function):
    layer = nn.Identity()
    layer.register_forward_hook(functools.partial(lambda f, layer, args, y: f(y), function))
    return layer


@pytest.mark.parametrize("mode", [nn.Graph.trace, flow.compile])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, flow.no_grad(), hooked, nn.Graph.trace, flow.compile]
)
@pytest.mark.parametrize(
    "make", [lambda s: s, lambda s: s.__call__, lambda s: functools.partial(Scaler.__call__, s)]
)
def test_the_state_of_any_kind_of_callable_is_watched(mode, wrap, make):
    scaler = Scaler()
    call = mode(wrap(make(scaler)))
    for scaler.scale in (1.0, 1.0, 1.0, 2.0, 2.0, 3.0):
        assert call(flow.ones(1)).item() == scaler.scale


@pytest.mark.filterwarnings("ignore:.*runs eagerly")
@pytest.mark.parametrize("period", [0, 1, 3])
def test_repeated_calls_are_like_calls_in_turn(period):
    """The function changes its own state every `period` calls, and the caller between repeats."""

    def run(is_lazy):
        state, total = {"scale": 1, "calls": 0}, flow.zeros(2)

        def step():
            if period:
                state["calls"] = (state["calls"] + 1) % (2 * period)
                state["scale"] = 1 + state["calls"] // period
            return total.add_(state["scale"]) * 2

        graph, results = nn.Graph.trace(step), []
        for scale in (1, 1, 1, 7, 7, 1):
            state["scale"] = scale
            five = graph._function.repeat(5) if is_lazy else [step() for _ in range(5)]
            results += [x.tolist() for x in five]
        return results

    assert run(is_lazy=True) == run(is_lazy=False)
