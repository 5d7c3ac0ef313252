"""nn.Graph trains as eager mode does, and nothing that changes is frozen."""

import copy
import dataclasses
import gc
import math
import subprocess
import sys

import pytest
from graphs import Training, eager_step, op_names, program_of, trace_count
from harness import assert_close, to_numpy

import miniflow as flow
from benchmarks.workloads import make_model
from miniflow.runtime import _native

nn, F = flow.nn, flow.nn.functional


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.tokens.weight
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.25), nn.LayerNorm(8))

    def forward(self, ids):
        return F.cross_entropy(self.head(self.middle(self.tokens(ids))), (ids + 1) % 11)


class Lion(flow.optim.Optimizer):
    """A user's own: with Python numbers in its state, and a tensor that it rebinds."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99)})

    @flow.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state, (fast, slow) = self.state[p], group["betas"]
                if not state:
                    state["step"], state["mean"] = 0, flow.zeros_like(p)
                state["step"] += 1
                direction = (state["mean"] * fast + p.grad * (1 - fast)).tanh()
                p.data.add_(direction, alpha=-group["lr"] / (1 - fast ** state["step"]))
                state["mean"] = state["mean"] * slow + p.grad * (1 - slow)


OPTIMIZERS = {
    "adamw": lambda ps: flow.optim.AdamW([{"params": ps, "clip_grad_max_norm": 0.5}], lr=0.01),
    "sgd": lambda ps: flow.optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.01),
    "own": Lion,
}


def twins(device, optimizer="adamw", make=Tied):
    models = [make().to(device)]
    models.append(copy.deepcopy(models[0]))
    return [(model, OPTIMIZERS[optimizer](list(model.parameters()))) for model in models]


def batch(device, size=6):
    return flow.arange(size, device=device) * 7 % 11


def assert_same_state(a, b, roundings=10):
    for name, x in a.state_dict().items():
        assert_close(b.state_dict()[name], to_numpy(x), roundings=roundings, what=name)


def both(step, eager, *arguments):
    state = flow.get_rng_state()
    expected = eager(*arguments)
    flow.set_rng_state(state)
    assert_close(step(*arguments), to_numpy(expected), roundings=10)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_with_dropout_tied_weights_and_a_schedule(device, optimizer):
    (model, opt), (reference, its_opt) = twins(device, optimizer)
    schedules = [flow.optim.lr_scheduler.StepLR(each, 2, 0.5) for each in (opt, its_opt)]
    graph = Training(model, opt, schedules[0])
    for _ in range(6):
        both(graph, lambda x: eager_step(reference, its_opt, x), batch(device))
        schedules[1].step()
    assert_same_state(model, reference)
    assert trace_count(graph) == (2 if optimizer == "own" else 1)  # its first step differs
    assert all(p.grad is None and p.is_leaf for p in model.parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_state_is_shared_with_eager_mode_and_across_shapes(device, optimizer):
    (model, opt), (reference, its_opt) = twins(device, optimizer)
    graph = Training(model, opt)
    for i, size in enumerate([6, 3, 6, 6, 4, 3]):
        opt.param_groups[0]["lr"] = its_opt.param_groups[0]["lr"] = 0.02 / (1 + i)
        step = (lambda x: eager_step(model, opt, x)) if i == 2 else graph
        both(step, lambda x: eager_step(reference, its_opt, x), batch(device, size))
    assert_same_state(model, reference)


def test_loaded_weights_and_module_changes_are_seen(device, capsys):
    model = Tied().to(device)
    graph, x = nn.Graph.trace(lambda ids: model(ids)), batch(device)
    graph.debug(0)
    both(graph, model, x)
    model.load_state_dict(Tied().state_dict())
    both(graph, model, x)
    assert trace_count(graph) == 1
    changes = {
        "training changed": model.eval,
        "middle.2.p changed": lambda: setattr(model.train().middle[2], "p", 0.5),
        "head.bias changed": lambda: setattr(model.head, "bias", None),
        "other memory": model.double,
    }
    for reason, change in changes.items():
        change()
        both(graph, model, x)
        assert reason in capsys.readouterr().out or reason == "middle.2.p changed"


@pytest.mark.filterwarnings("ignore:Times is traced again")
def test_python_arguments_are_told_apart_and_the_cache_is_bounded():
    class Times(nn.Graph):
        @nn.Graph.with_dynamic_input_shape(size=8)
        def __init__(self):
            super().__init__()

        def build(self, x, n):
            return x * n

    graph, x = Times(), flow.tensor([3])
    for n in (1, 1.0, True, 0.0, -0.0, *range(20)):
        result, expected = graph(x, n), x * n
        assert result.dtype is expected.dtype
        assert math.copysign(1, result.item()) == math.copysign(1, expected.item())
        assert result.tolist() == expected.tolist()
    assert trace_count(graph) == 8


def test_nested_arguments_and_results():
    @dataclasses.dataclass
    class Pair:
        total: object
        label: str

    graph = nn.Graph.trace(
        lambda xs, *, by: {"pair": Pair(xs[0] + xs[1][0] * by["k"], "a"), "no": None}
    )
    for k in (2.0, 3.0):
        result = graph([flow.ones(2), (flow.ones(2),)], by={"k": flow.tensor(k)})
        assert (result["pair"].total.tolist(), result["pair"].label) == ([1 + k] * 2, "a")
        assert result["no"] is None


def test_results_belong_to_the_caller_and_any_layout_is_taken(device):
    graph, x = nn.Graph.trace(lambda x: (x, x + 1)), flow.randn(3, 4, device=device)
    views = [x, x.t(), x[:, 1::2], x[0].expand(2, 4), x * 2]
    for view, (same, more) in zip(views, [graph(view) for view in views]):
        assert same.data_ptr() != view.data_ptr()
        assert (same.tolist(), more.tolist()) == (view.tolist(), (view + 1).tolist())


def test_writes_to_arguments_and_state_reach_the_caller(device):
    total, x = flow.zeros(2, device=device), flow.ones(2, device=device)

    @nn.Graph.trace
    def graph(x):
        before = total * 1
        total.add_(x.mul_(2))
        return before, flow.tensor([0.0], device=device).add_(x[0])

    results = [[y.tolist() for y in graph(x)] for _ in range(2)]
    assert results == [[[0, 0], [2]], [[2, 2], [4]]]
    assert (total.tolist(), x.tolist()) == ([6, 6], [4, 4])
    with pytest.raises(flow.TracingError, match="shares memory"):
        graph(total)


def test_buffers_that_are_updated_or_rebound(device):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
            self.register_buffer("now", flow.zeros(3))
            self.previous = None

        def forward(self, x):
            y = self.norm(self.linear(x))
            self.previous, self.now = self.now, self.now * 0.5 + y[0].detach()
            return (y * (x + self.previous)).mean()

    (model, opt), (reference, its_opt) = twins(device, "sgd", Running)
    graph = Training(model, opt)
    for _ in range(5):
        both(graph, lambda x: eager_step(reference, its_opt, x), flow.randn(4, 3, device=device))
        assert_close(model.previous, to_numpy(reference.previous), roundings=10)
    assert_same_state(model, reference)
    assert trace_count(graph) == 2


def test_a_python_counter_is_not_frozen_in_silence():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    model = Counting()
    graph = nn.Graph.trace(model)
    with pytest.warns(UserWarning, match="at every call: Counting.calls changed"):
        assert [graph(flow.ones(1)).item() for _ in range(9)] == list(range(1, 10))


@pytest.mark.parametrize(
    "read",
    [lambda x: x.sum().item(), lambda x: bool(x[0] > 0), lambda x: x.tolist(), lambda x: x[x > 0]],
)
def test_reading_a_value_names_the_line_and_changes_nothing(read):
    (model, opt), (reference, its_opt) = twins("cpu", "own")

    class Reads(Training):
        def build(self, ids):
            loss = super().build(ids)
            self.model.note = loss
            read(self.model.head.bias * 2)

    state = flow.get_rng_state().tolist()
    with pytest.raises(flow.TracingError, match=r"(?s)Reads.*test_graph.py:\d+.*Return the tensor"):
        Reads(model, opt)(batch("cpu"))
    assert not opt.state and not hasattr(model, "note") and flow.get_rng_state().tolist() == state
    assert type(opt.param_groups[0]["lr"]) is float
    both(
        lambda x: eager_step(model, opt, x),
        lambda x: eager_step(reference, its_opt, x),
        batch("cpu"),
    )


def test_a_leaked_tensor_says_what_it_is():
    closure = nn.Graph.trace(lambda x: lambda: x + 1)(flow.ones(1))
    with pytest.raises(flow.TracingError, match="while a graph was traced"):
        closure()


def test_constants_may_be_read_and_may_come_from_the_host(device):
    @nn.Graph.trace
    def graph(x):
        return x * flow.tensor(4.0).sqrt().item() + flow.arange(2).to(x.device) * flow.tensor(3)

    assert graph(flow.ones(2, device=device)).tolist() == [2, 5]


def test_gradient_accumulation_averages_the_pieces(device):
    (model, opt), (reference, its_opt) = twins(device)
    graph = Training(model.eval(), opt)
    graph.config.set_gradient_accumulation_steps(3)
    for _ in range(2):
        losses = graph(batch(device))
        assert losses.shape == (3,)
        assert_close(losses.mean(), to_numpy(eager_step(reference.eval(), its_opt, batch(device))))
    assert_same_state(model, reference)
    with pytest.raises(ValueError, match="must divide"):
        graph(batch(device, 4))


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_the_scaler_skips_a_step_that_overflows(device, optimizer):
    (model, opt), (reference, _) = twins(device, optimizer)
    graph, scaler = (
        Training(model, opt),
        flow.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-32),
    )
    graph.config.enable_amp()
    graph.set_grad_scaler(scaler)
    first = graph(batch(device)).item()
    assert_same_state(model, reference, roundings=0)
    assert scaler.get_scale() == 2.0**8
    assert min(graph(batch(device)).item() for _ in range(20)) < first / 2


def test_a_bad_index_raises_before_any_update(device):
    (model, opt), (reference, _) = twins(device)
    with pytest.raises(IndexError, match="11"):
        Training(model, opt)(flow.tensor([1, 11], device=device)).item()
    assert_same_state(model, reference, roundings=0)


def test_state_dict_resumes_a_run(device):
    graphs = [
        Training(model, opt, flow.optim.lr_scheduler.StepLR(opt, 1, 0.5))
        for model, opt in twins(device)
    ]
    graphs[1](batch(device, 3))
    for _ in range(2):
        graphs[0](batch(device))
    graphs[1].load_state_dict(graphs[0].state_dict())
    for _ in range(2):
        both(*graphs, batch(device))
    assert_same_state(graphs[0].model, graphs[1].model, roundings=0)


def test_misuse_is_named():
    model, opt = twins("cpu")[0]
    graph = Training(model, opt)
    with pytest.raises(AttributeError, match="Module"):
        graph.x = flow.ones(1)
    with pytest.raises(AttributeError, match="add_optimizer"):
        graph.opt = opt
    with pytest.raises(ValueError, match="the passes are"):
        graph.config.enable_passes("nonsense")
    graph.build = model
    with pytest.raises(flow.TracingError, match="backward"):
        graph(batch("cpu"))


def transformer_step(device, sizes="2,2,32,8,2,19,24", amp=False):
    model = make_model(flow, sizes).to(device)
    graph = Training(model, flow.optim.AdamW(model.parameters()))
    graph.config.enable_amp(amp, dtype=flow.bfloat16)
    return graph, [flow.randint(19, (2, 8), device=device) for _ in range(2)]


@pytest.mark.parametrize("amp", [False, True])
def test_a_plain_rope_transformer_becomes_fused_ops(device, amp):
    graph, ids = transformer_step(device, amp=amp)
    graph(*ids)
    names = op_names(graph)
    assert names.count("fused_apply_rotary_emb") == names.count("fused_apply_rotary_emb_grad") == 4
    assert names.count("attention") == names.count("attention_grad") == 2
    assert sum("fused_fast_gelu_mul" in name for name in names) == 4
    assert sum("fuse_layer_norm_grad" in name for name in names) == 5
    assert ["cross_entropy_grad" in name for name in names if "cross_entropy" in name] == [True]
    assert "cat" not in names and names.count("add") <= 1  # where the embedding's two uses meet
    for step in program_of(graph).instructions:
        if step.expr.name == "copy":  # casts of weights and tables may remain, and nothing else
            assert step.operands[0].value.home or step.operands[0].meta.ndim == 1, str(graph)
    assert "attention" in str(graph) and "Linear" in str(graph)


def test_memory_is_level_over_many_steps(device):
    graph, ids = transformer_step(device, "1,2,16,8,2,19,0")
    in_use = _native.live_bytes if device == "cpu" else flow.cuda.memory_allocated
    graph(*ids)
    gc.collect()
    before = in_use()
    if device == "cuda":
        flow.cuda.reset_peak_memory_stats()
    for _ in range(1000):
        loss = graph(*ids)
    assert loss.item() < 1
    del loss
    assert in_use() == before
    assert device == "cpu" or flow.cuda.max_memory_allocated() <= before + 2 * 512  # two losses


def test_a_graph_frees_its_arena_without_the_cycle_collector():
    x = flow.ones(1 << 20)
    gc.collect()
    gc.disable()
    try:
        before, graph = _native.live_bytes(), nn.Graph.trace(lambda x: x.exp().cumsum(0).sum())
        graph(x)
        assert _native.live_bytes() > before + x.numel() * 4
        del graph
        assert _native.live_bytes() == before
    finally:
        gc.enable()


def test_16_bit_weights_follow_changes_from_outside(device):
    graph, ids = transformer_step(device, amp=True)
    start = copy.deepcopy(graph.model.state_dict())
    first = graph(*ids).item()
    second = graph(*ids).item()
    with flow.autocast(device, flow.bfloat16):
        assert_close(graph.model(*ids), graph(*ids).item(), "bfloat16")
    graph.model.load_state_dict(start)
    assert graph(*ids).item() == first > second


@pytest.mark.parametrize(
    ("call", "message"), [("step", "steps its optimizers itself"), ("zero_grad", "train nothing")]
)
def test_an_eager_loop_pasted_into_build_is_refused(call, message):
    weight = flow.nn.Parameter(flow.ones(1))
    optimizer = flow.optim.SGD([weight], lr=0.5)
    graph = flow.nn.Graph.trace(lambda: (weight.sum().backward(), getattr(optimizer, call)()))
    with pytest.raises(flow.ArgumentError, match="needs a metric"):
        graph.add_optimizer(optimizer, lr_sch=flow.optim.lr_scheduler.ReduceLROnPlateau(optimizer))
    graph.add_optimizer(optimizer)
    with pytest.raises(flow.TracingError, match=message):
        graph()
    weight.sum().backward()
    optimizer.step()
    assert weight.item() == 0.5


def test_a_graph_that_outlives_the_modules_ends_quietly():
    script = """
import os, sys, miniflow as flow
os.graph = flow.nn.Graph.trace(lambda x: x + 1)  # os is cleared after miniflow's modules
sys.kept = list(sys.modules.values())
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
