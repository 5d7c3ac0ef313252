"""Calls that run eagerly: because a trace would not pay, or because none can be made."""

import collections
import copy
import functools
import random
import types

import numpy as np
import pytest
from graphs import Training, counts, eager_step, lazy_function
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.core.pytree import tree_leaves
from miniflow.runtime import _native
from miniflow.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.* at every call")


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 4)).to(device)


def outcome(call, model, x):
    """The result, and the gradients."""
    flow.manual_seed(1)
    model.zero_grad()
    (y := call(x)).square().sum().backward()
    return [y, *(p.grad for p in model.parameters())]


def assert_alike(call, model, x):
    for actual, expected in zip(outcome(call, model, x), outcome(model, model, x), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_close(actual, to_numpy(expected), roundings=10)


def test_scattered_shapes_run_eagerly_and_say_so_once():
    compiled, rng = flow.compile(mlp()), random.Random(0)
    with pytest.warns(UserWarning, match="runs eagerly.*pad your batches") as found:
        for _ in range(300):
            compiled(flow.ones(rng.randrange(1, 100), 4))
    assert counts(compiled)[0] == 1 and len(found) == 1


@pytest.mark.parametrize(("shapes", "rounds"), [(2, 2), (4, 3), (12, 60)])
def test_shapes_that_recur_get_compiled(shapes, rounds):
    compiled = flow.compile(lambda x: x.sin() + 1)
    for size in [*range(shapes)] * rounds:
        compiled(flow.ones(size))
    before = counts(compiled)
    for size in range(shapes):
        compiled(flow.ones(size))
    assert counts(compiled) == before and before[0] == shapes


def test_dynamic_false_compiles_every_shape():
    compiled = flow.compile(dynamic=False)(lambda x: x + 1)
    for size in range(10):
        compiled(flow.ones(size))
    assert counts(compiled) == (10, 0)


def test_traces_share_one_arena(device):
    in_use = _native.live_bytes if device == "cpu" else flow.cuda.memory_allocated
    compiled = flow.compile(lambda x: x.expand(1 << 18, -1).cumsum(0).cumsum(0)[-1], dynamic=False)
    before, xs = in_use(), [flow.ones(size, device=device) for size in (2, 1, 4, 3, 2, 1)]
    results = [compiled(x)[0].item() for x in xs]
    sizes = [each.arena_bytes for _, each in lazy_function(compiled).executables]
    assert max(sizes) <= in_use() - before < 1.1 * max(sizes) and len(sizes) == 4
    assert results == pytest.approx([2.0**35] * 6, rel=1e-2)


@pytest.mark.parametrize("amp", [False, True])
def test_forwards_of_several_shapes_wait_for_one_backward(device, amp):
    model = mlp(device)
    compiled = flow.compile(model, dynamic=False)
    xs = [flow.randn(size, 4, device=device) for size in (2, 9, 2, 5)]

    def gradient(call):
        flow.manual_seed(1)
        with flow.autocast(device, flow.bfloat16, enabled=amp):
            loss = sum(call(x).float().square().sum() for x in xs)
        return flow.autograd.grad(loss, model[0].weight)[0]

    for _ in range(2):
        assert_close(
            gradient(compiled), to_numpy(gradient(model)), *["bfloat16"] * amp, roundings=10
        )
        with flow.no_grad():
            model[3].weight.mul_(2)


def test_a_checkpoint_makes_the_same_choice_twice(device):
    model = mlp(device)
    compiled = flow.compile(model)
    for size in (3, 2, 2, 2, 5):
        assert_alike(lambda x: checkpoint(compiled, x), model, flow.randn(size, 4, device=device))
    assert counts(compiled)[0] == 2


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x).square().mean()


@pytest.mark.parametrize("pieces", [1, 2])
def test_a_graph_s_eager_steps_are_like_its_replays(device, pieces):
    model = Mean().to(device).eval()
    reference = copy.deepcopy(model)
    optimizers = [
        flow.optim.SGD([{"params": each.parameters(), "clip_grad_max_norm": 0.1}], lr=0.1)
        for each in (model, reference)
    ]
    graph = Training(model, optimizers[0])
    graph.config.set_gradient_accumulation_steps(pieces)
    graph.set_grad_scaler(flow.amp.GradScaler())
    model.layers[0].bias.grad = mark = flow.ones(8, device=device)
    for size in range(2, 16, 2):
        loss = graph(x := flow.randn(size, 4, device=device))
        assert not loss.requires_grad
        assert_close(loss.mean(), to_numpy(eager_step(reference, optimizers[1], x)), roundings=10)
    assert counts(graph) == (4, 3)
    assert model.layers[0].bias.grad is mark and model.layers[0].weight.grad is None
    assert_close(model.layers[0].bias, to_numpy(reference.layers[0].bias), roundings=10)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(4, 2), nn.ModuleList([mlp(), mlp()])

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        y = flow.zeros_like(x)
        for i, expert in enumerate(self.experts):
            y[chosen == i] = expert(x[chosen == i])
        return y * weights[:, None]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = mlp(), 0

    def forward(self, x):
        self.calls += 1
        y = self.inner(x) * random.Random(0).random()
        return y if y.sum().item() > 0 else -y


class Marked(Branching):
    @flow.compiler.disable(reason="it is only a test")
    def forward(self, x):
        return self.inner(x)


class MarkedAlone(Branching):
    @flow.compiler.disable(recursive=False)
    def forward(self, x):
        return self.inner(x)


def parts(compiled):
    return [(x.name, bool(x.executables)) for x in lazy_function(compiled).all_parts()[1:]]


BROKEN = {
    Routed: [("Sequential", True)] * 2,
    Branching: [("Sequential", True)],
    Marked: [],
    MarkedAlone: [("Sequential", True)],
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_module_that_cannot_be_traced_has_its_children_compiled(kind, device):
    model = nn.Sequential(mlp(), kind(), nn.Tanh()).to(device)
    compiled = flow.compile(model)
    for _ in range(4):
        assert_alike(compiled, model, flow.randn(16, 4, device=device))
    assert parts(compiled) == [("Sequential", True), (kind.__name__, False), *BROKEN[kind]]
    assert kind is not Branching or model[1].calls == 8
    for strict in (flow.compile(model, fullgraph=True), nn.Graph.trace(model)):
        with pytest.raises(flow.TracingError):
            strict(flow.randn(16, 4, device=device))


def test_a_checkpoint_inside_code_that_runs_eagerly():
    class Checkpointed(Branching):
        def forward(self, x):
            return checkpoint(super().forward, x)

    model = Checkpointed()
    compiled = flow.compile(model)
    for size in (3, 2, 2, 2):
        assert_alike(compiled, model, flow.randn(size, 4))


def test_disable_takes_a_module_or_a_class():
    kind = flow.compiler.disable(type("Kind", (nn.Sequential,), {}))
    model = nn.Sequential(flow.compiler.disable(mlp()), kind(mlp()), mlp())
    assert_alike(compiled := flow.compile(model), model, flow.randn(2, 4))
    assert parts(compiled) == [("Sequential", True)]


def test_a_failed_trace_takes_back_its_draws_and_its_writes():
    total = flow.zeros(())

    def step(x):
        total.add_(random.random())
        return x * total.item()

    random.seed(0)
    found = flow.compile(step)(flow.ones(())).item()
    assert found == total.item() == pytest.approx(random.Random(0).random())


def test_debug_and_report_say_what_was_not_compiled_and_why(tmp_path, capsys):
    compiled = flow.compile(nn.Sequential(mlp(), Branching()))
    compiled(flow.ones(2, 4))
    compiled.debug(0)
    compiled.report(tmp_path / "page.html")
    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text("utf-8")
    assert "Branching: has run eagerly" in printed and "Sequential: is compiled" in printed
    assert "y.sum().item() > 0" in printed and "y.sum().item() &gt; 0" in page
    assert "How Sequential is compiled" in page


@pytest.mark.parametrize(("read", "words"), [(float, "Why it ran eagerly"), (abs, "backward")])
def test_a_function_s_report(read, words, tmp_path):
    compiled = flow.compile(lambda x: x * read(x))
    with pytest.raises(ValueError, match="call <lambda> first"):
        compiled.report(tmp_path / "page.html")
    compiled(flow.ones((), requires_grad=True))
    compiled.report(tmp_path / "page.html")
    assert words in (tmp_path / "page.html").read_text("utf-8")


def test_a_module_keeps_its_own_debug():
    model = mlp()
    model.debug = False
    assert flow.compile(model).debug is False


def test_arguments_that_no_trace_can_take():
    x = flow.ones(2)
    assert flow.compile(lambda x, scale: x * flow.tensor(scale))(x, np.arange(2)).tolist() == [0, 1]
    assert flow.compile(lambda a, b: a.add_(1) + b)(x, x[:]).tolist() == [4, 4]


# Each story yields what it sees, and takes the function that wraps the code under test.


def whole_step(wrap):
    model = mlp()
    optimizer = flow.optim.AdamW(model.parameters())
    step = wrap(lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step()))
    for _ in range(8):
        step(flow.ones(2, 4))
    yield model[0].weight
    assert not hasattr(step, "debug") or counts(step)[1] <= 1


def counter_before_the_groups(wrap):
    class Counting(flow.optim.Optimizer):
        def step(self):
            self.steps += 1
            for group in self.param_groups:
                group["params"][0].data.sub_(self.steps * group["lr"])

    optimizer = Counting([weight := nn.Parameter(flow.zeros(1))], {"lr": 1.0})
    optimizer.steps, step = 0, wrap(optimizer.step)
    for _ in range(4):
        yield step(), weight, optimizer.steps


def group_under_another_name(wrap):
    optimizer = flow.optim.SGD([weight := nn.Parameter(flow.ones(1))], 0.5)
    group = optimizer.param_groups[0]
    step = wrap(lambda: ((weight * group["lr"]).sum().backward(), optimizer.step()))
    for group["lr"] in (0.5, 0.5, 0.25, 0.125):
        yield step(), weight


def batches_drawn_inside(wrap):
    for source in (iter(flow.utils.data.DataLoader(flow.arange(6.0), 2)), iter(flow.arange(3.0))):
        step = wrap(lambda source=source: next(source).sum().item())
        yield [step() for _ in range(3)]


def changes_before_a_read(wrap):
    weight, calls = nn.Parameter(flow.ones(1)), np.zeros(1)
    scaler, optimizer = flow.amp.GradScaler(), flow.optim.SGD([weight], 0.5)

    def step():
        calls[0] += 1
        weight.register_hook(lambda gradient: 2 * gradient)
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(optimizer)
        wanted, enabled = weight.requires_grad, flow.is_grad_enabled()
        weight.requires_grad_(False), flow.set_grad_enabled(False)
        found = weight.grad.item()
        weight.requires_grad_(wanted), flow.set_grad_enabled(enabled)
        scaler.step(optimizer), scaler.update()
        return found

    yield wrap(step)(), calls[0], weight.requires_grad, flow.is_grad_enabled()


def read_that_is_caught(wrap):
    def step(x):
        try:
            return x / x.max().item()
        except RuntimeError:
            return x

    yield wrap(step)(flow.arange(3.0))


def objects_of_the_engine(wrap):
    prior = flow.distributions.Normal(flow.zeros(1), flow.ones(1))
    step = wrap(lambda x: prior.log_prob(x))
    for prior.loc in flow.arange(3.0)[:, None]:
        yield step(flow.ones(1))


def argument_that_is_optimized(wrap):
    optimizer = flow.optim.SGD([z := flow.ones(1, requires_grad=True)], 0.25)
    step = wrap(lambda z: (z.square().sum().backward(), optimizer.step()))
    yield step(z), step(z), z


def arguments_and_autograd(wrap):
    x, hooked = flow.ones(2), flow.ones(2, requires_grad=True)
    wrap(lambda x: x.requires_grad_().square().sum())(x).backward()
    (wrap(lambda x: x.register_hook(lambda g: 3 * g) and x * 2)(hooked) + hooked).sum().backward()
    yield x.grad, hooked.grad
    yield wrap(lambda x: nn.utils.clip_grad_norm_([x], 1.0))(x), x.grad


def arguments_with_attributes(wrap):
    class Items(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    step = wrap(lambda x, items, more: x * x.scale * items.x * more.scale)
    for value in (1.0, 1.0, 2.0, 2.0, 3.0):
        x, more = flow.ones(1), collections.OrderedDict()
        x.scale, more.scale = min(value, 2), value
        yield step(x, Items(x=flow.rand(1)), more)


def cached_table(wrap):
    table = functools.cache(lambda: flow.arange(3.0))
    step = wrap(lambda x: x * table())
    for rows in (1, 1, 2, 2, 2):
        yield step(flow.ones(rows, 3))


def child_that_returns_its_state(wrap):
    child = type("Child", (nn.Module,), {"forward": lambda self: self.total})()
    child.total = flow.zeros(())
    step = wrap(lambda x: child().add_(x.item()))
    yield step(flow.ones(())), step(flow.ones(())), child.total


def gradient_penalty(wrap):
    model = mlp()

    def step(x):
        (slope,) = flow.autograd.grad(model(x).sum(), x, create_graph=True)
        (penalty := slope.square().sum()).backward()
        return penalty.item()

    yield wrap(step)(flow.ones(2, 4, requires_grad=True)), model[0].weight.grad


def new_objects(wrap):
    step = wrap(lambda: (types.SimpleNamespace(n=0), set(), np.zeros(1)))
    for number in range(3):
        thing, members, array = step()
        thing.n, _ = thing.n + 1, (members.add(number), np.add(array, 1, out=array))
        yield thing.n, len(members), array[0]
    yield wrap(lambda x: collections.deque([x + 1]))(flow.ones(1))[0]


def tensors_that_only_move(wrap):
    state = types.SimpleNamespace(a=flow.zeros(1), b=flow.ones(1), last=flow.zeros(1))
    first, x = state.a, flow.ones(1)

    @wrap
    def step(x):
        state.a, state.b, state.last = state.b, state.a.add_(state.last), x

    for _ in range(6):
        yield step(x), x.add_(1), first, state.a


def order_of_a_dict(wrap):
    queue = {"a": 1, "b": 2}
    step = wrap(
        lambda x: x * queue.setdefault(key := min(queue, key=list(queue).index), queue.pop(key))
    )
    for _ in range(3):
        yield step(flow.ones(1)), list(queue)


STORIES = [
    whole_step, counter_before_the_groups, group_under_another_name, batches_drawn_inside,
    changes_before_a_read, read_that_is_caught, objects_of_the_engine, argument_that_is_optimized,
    arguments_and_autograd, arguments_with_attributes, cached_table, child_that_returns_its_state,
    gradient_penalty, new_objects, tensors_that_only_move, order_of_a_dict,
]  # fmt: skip


@pytest.mark.parametrize("dynamic", [None, False])
@pytest.mark.parametrize("story", STORIES)
def test_as_in_eager_mode(story, dynamic):
    def seen(wrap):
        flow.manual_seed(0)
        leaves = (x for each in story(wrap) for x in tree_leaves(each))
        return [x.detach().clone() if isinstance(x, flow.Tensor) else x for x in leaves]

    for actual, expected in zip(
        seen(flow.compile(dynamic=dynamic)), seen(lambda f: f), strict=True
    ):
        if isinstance(expected, flow.Tensor):
            assert_close(actual, to_numpy(expected), roundings=10)
        else:
            assert actual == expected


def test_a_graph_s_eager_calls_leave_no_history_and_no_gradient():
    model, frozen = nn.Linear(4, 4), [nn.Linear(4, 1)]

    @nn.Graph.trace
    def graph(x):
        y = model(x) + model.last
        frozen[0](y).sum().backward()
        model.last = y.mean(0)

    model.last = flow.zeros(4)
    graph.add_optimizer(flow.optim.SGD(model.parameters(), 0.1))
    for rows in range(1, 8):
        graph(flow.ones(rows, 4))
        assert not model.last.requires_grad and frozen[0].weight.grad is None
    assert counts(graph) == (4, 3)


def test_a_trace_that_fails_where_eager_mode_does_not_says_so():
    step = flow.compile(lambda x: x[len(x) * flow.compiler.is_compiling()])
    with pytest.warns(UserWarning, match="its trace failed with IndexError"):
        assert step(flow.ones(2)).item() == 1
    step = flow.compile(lambda x: x[2])
    with pytest.raises(IndexError):
        step(flow.ones(2))
    assert [step(flow.ones(3)).item() for _ in range(3)] == [1] * 3 and counts(step)[0] == 1
