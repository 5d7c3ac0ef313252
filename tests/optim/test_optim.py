"""Optimizers as users see them: groups, state, resuming, loss scaling and schedules."""

import copy
import math
import pickle

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import optim
from miniflow.optim import lr_scheduler as schedulers


class Momentum(optim.Optimizer):
    """A user's own optimizer."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @flow.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                velocity = self.state[p].setdefault("velocity", p * 0)
                p.sub_(velocity.mul_(0.5).add_(p.grad), alpha=group["lr"])


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "SGD": lambda params, lr: optim.SGD(params, lr, momentum=0.9, dampening=0.1),
    "Adadelta": lambda params, lr: optim.Adadelta(params, lr * 400),
    "Adagrad": lambda params, lr: optim.Adagrad(params, lr * 4, lr_decay=0.01),
    "RMSprop": lambda params, lr: optim.RMSprop(params, lr / 3, momentum=0.5, centered=True),
    "Muon": lambda params, lr: optim.Muon(params, lr * 4),
    "own": Momentum,
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def weights(device, seed=0):
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(4, 3), (2, 5)]]
    return [flow.tensor(x, device=device, requires_grad=True) for x in arrays]


def loss_of(params):
    return sum((p - 1).square().sum() for p in params)


def train(params, optimizer, steps, scheduler=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(params).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def values(params):
    return [p.tolist() for p in params]


@every_optimizer
def test_a_resumed_run_equals_an_unbroken_one(make, device, tmp_path):
    def start(seed):
        params = weights(device, seed)
        optimizer = make(params, 0.05)
        return params, optimizer, schedulers.CosineAnnealingLR(optimizer, 20)

    params, optimizer, scheduler = start(0)
    first_loss = loss_of(params).item()
    train(params, optimizer, 3, scheduler)
    flow.save([params, optimizer.state_dict(), scheduler.state_dict()], tmp_path / "run")
    train(params, optimizer, 9, scheduler)
    assert loss_of(params).item() < 0.7 * first_loss

    for steps_before in (0, 2):
        others, optimizer, scheduler = start(1)
        train(others, optimizer, steps_before, scheduler)
        held = [x for state in optimizer.state.values() for x in state.values()]
        saved = flow.load(tmp_path / "run", map_location="cpu")
        for p, x in zip(others, saved[0]):
            p.data.copy_(x.detach())
        optimizer.load_state_dict(saved[1])
        scheduler.load_state_dict(saved[2])
        now = {id(x) for state in optimizer.state.values() for x in state.values()}
        assert all(id(x) in now for x in held)
        train(others, optimizer, 9, scheduler)
        assert values(others) == values(params)


def test_groups_live_rates_and_missing_gradients(device):
    a, b = weights(device)
    optimizer = optim.AdamW([{"params": a, "weight_decay": 0}, {"params": [b]}], lr=0.1)
    before = to_numpy(a), to_numpy(b)
    train([a], optimizer, 1)
    assert_close(a, before[0] - 0.1 * np.sign(before[0] - 1))
    assert b.tolist() == before[1].tolist() and b not in optimizer.state
    optimizer.param_groups[1]["lr"] = 0.5
    train([a, b], optimizer, 1)
    assert_close(b, before[1] * (1 - 0.5 * 0.01) - 0.5 * np.sign(before[1] - 1))
    assert [optimizer.state[p]["step"].item() for p in (a, b)] == [2, 1]
    optimizer.zero_grad(set_to_none=False)
    assert not a.grad.abs().sum()


def test_a_step_invalidates_what_backward_saved(device):
    params = weights(device)
    loss = (params[0] * params[0]).sum()
    train(params, optim.SGD(params), 1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_closures_copies_and_named_parameters():
    layer = flow.nn.Linear(2, 1)
    optimizer = optim.Adam(layer.named_parameters())

    def closure():
        layer(flow.ones(2)).sum().backward()
        return 7

    with flow.no_grad():
        assert optimizer.step(closure) == 7
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]
    assert "lr: 0.001" in repr(optimizer)
    for clone in (copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        bias, twin = clone((layer.bias, optimizer))
        assert twin.state[bias]["step"].item() == 1


def test_bad_arguments():
    a, b = weights("cpu")
    for make, message in [
        (lambda: optim.SGD([]), "empty"),
        (lambda: optim.SGD([a * 2]), "non-leaf"),
        (lambda: optim.SGD([{"params": a}, {"params": [b, a]}]), "more than one"),
        (lambda: optim.SGD([a], lr=-1), "lr must be at least 0"),
        (lambda: optim.SGD([a], nesterov=True), "needs a momentum"),
        (lambda: optim.Adam([a], betas=(0.9, 1)), "betas"),
        (lambda: optim.AdamW([a], differentiable=True), "not supported"),
        (lambda: optim.Muon([flow.ones(3)]), "2D"),
        (lambda: optim.lr_scheduler.CosineAnnealingLR(optim.SGD([a]), 0).step(), "T_max must"),
        (lambda: optim.SGD([a]).load_state_dict(optim.SGD([a, b]).state_dict()), "sizes"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    with pytest.raises(TypeError, match="iterable"):
        optim.SGD(a)
    with pytest.warns(UserWarning, match="twice"):
        assert len(optim.SGD([a, a]).param_groups[0]["params"]) == 1
    trained = optim.Adam([a])
    train([a], trained, 1)
    with pytest.raises(ValueError, match=r"must be shaped \(2, 5\), got \(4, 3\)"):
        optim.Adam([b]).load_state_dict(trained.state_dict())


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (optim.SGD, TypeError, r"SGD: .* got Linear; pass the model's \.parameters\(\)"),
        (lambda m: optim.SGD(flow.nn.Sequential(m)), TypeError, "not the module itself"),
        (lambda m: optim.AdamW([{"params": m}]), TypeError, "not the module itself"),
        (lambda m: optim.SGD(m.parameters), TypeError, r"got method; pass model.parameters\(\)"),
        (lambda m: optim.SGD([m.parameters()]), TypeError, "join several lists"),
        (lambda m: optim.SGD([{"lr": 1}]), KeyError, "needs the key 'params'"),
        (lambda m: optim.SGD(m.parameters(), lr="1e-3"), TypeError, "lr must be a number"),
        (lambda m: optim.Adam(m.parameters(), 0.1, 0.9), TypeError, "betas must be a pair"),
        (lambda m: optim.SGD([m.bias]).step(m.bias.sum()), TypeError, r"then step\(\)"),
        (lambda m: optim.SGD([m.bias]).load_state_dict(m.state_dict()), KeyError, "optimizer's"),
    ],
)
def test_a_common_mistake_gets_advice(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(flow.nn.Linear(2, 1))


def test_a_parameter_list_can_be_optimized_although_it_is_a_module():
    assert len(optim.SGD(flow.nn.ParameterList([flow.ones(1)])).param_groups[0]["params"]) == 1


@pytest.mark.parametrize("limits", [(1.0, 1.0), (1.0, 2.0), (None, 2.0)])
@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD, Momentum])
def test_groups_with_equal_limits_clip_as_one(make, limits, device):
    params, eager, by_hand = weights(device), weights(device), weights(device)

    def groups(tensors):
        return [{"params": p, "clip_grad_max_norm": limit} for p, limit in zip(tensors, limits)]

    (loss_of(params) * 8).backward()
    found = make(groups(params), 0.1)._scaled_step(flow.tensor(1 / 8, device=device), True)
    assert found.item() is False
    loss_of(eager).backward()
    make(groups(eager), 0.1).clip_grad()
    loss_of(by_hand).backward()
    for limit in set(limits) - {None}:
        flow.nn.utils.clip_grad_norm_([p for p, x in zip(by_hand, limits) if x == limit], limit)
    make(by_hand, 0.1).step()
    for p, clipped, expected in zip(params, eager, by_hand):
        assert_close(p, to_numpy(expected))
        assert_close(clipped.grad, to_numpy(expected.grad))


@pytest.mark.parametrize("unscale_first", [False, True])
@every_optimizer
def test_a_scaler_skips_overflows_and_adapts(make, unscale_first, device):
    params, plain = weights(device), weights(device)
    optimizer, scales = make(params, 0.05), []
    scaler = flow.amp.GradScaler(device, init_scale=4, growth_interval=2)
    for poison in (math.inf, 1, 1, 1, math.nan, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(params)).backward()
        params[1].grad[0, 0].mul_(poison)
        if unscale_first:
            scaler.unscale_(optimizer)
            flow.nn.utils.clip_grad_value_(params, 1e3)  # hides the infinity, but not from step
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2, 2, 4, 4, 2, 2]
    train(plain, make(plain, 0.05), 4)
    assert values(params) == values(plain)


def test_a_scaler_runs_an_overridden_step():
    class Counting(optim.AdamW):
        calls = 0

        def step(self):
            self.calls += 1
            super().step()

    params, scaler = weights("cpu"), flow.amp.StaticGradScaler(2.0)
    optimizer = Counting(params)
    scaler.scale(loss_of(params)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (optimizer.calls, scaler.get_scale()) == (1, 2)


def test_scaler_state_limits_and_misuse():
    params, scaler = weights("cpu"), flow.cuda.amp.GradScaler(2.0**127, growth_interval=1)
    optimizer = optim.SGD(params)
    with pytest.raises(RuntimeError, match="scaled no loss"):
        scaler.step(optimizer)
    scaler.scale(loss_of(params) * 1e-9).backward()
    scaler.step(optimizer)
    for misuse in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already"):
            misuse(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**127
    other = flow.amp.GradScaler(3.0)
    assert other.scale(flow.ones(())).item() == 3
    other.load_state_dict(scaler.state_dict())
    assert other.state_dict() == scaler.state_dict()

    off, loss, before = flow.amp.GradScaler(enabled=False), loss_of(params), values(params)
    assert off.scale(loss) is loss and off.state_dict() == {}
    off.step(optimizer)
    off.update()
    assert values(params) != before


def warm_up_then_fall(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.5, 1, 2), schedulers.ExponentialLR(optimizer, 0.5)]
    return schedulers.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [schedulers.ConstantLR(optimizer, 0.5, 2), schedulers.StepLR(optimizer, 3, 0.1)]
    return schedulers.ChainedScheduler(parts)


def warmed(optimizer, *settings, **options):
    return schedulers.WarmUpLR(schedulers.ExponentialLR(optimizer, 0.5), *settings, **options)


SCHEDULES = {
    "lambda": (lambda o: schedulers.LambdaLR(o, lambda t: 1 / (t + 1)), [1, 1 / 2, 1 / 3, 1 / 4]),
    "product": (lambda o: schedulers.MultiplicativeLR(o, lambda t: t), [1, 1, 2, 6]),
    "milestones": (lambda o: schedulers.MultiStepLR(o, [1, 3, 3], 0.5), [1, 0.5, 0.5, 0.125]),
    "polynomial": (lambda o: schedulers.PolynomialLR(o, 2, 2), [1, 0.25, 0, 0]),
    "cosine": (lambda o: schedulers.CosineAnnealingLR(o, 2, 0.2), [1, 0.6, 0.2, 0.6]),
    "restarts": (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2), [1, 0.5, 1, 0.5]),
    "cycle": (lambda o: schedulers.OneCycleLR(o, 1, 4, pct_start=0.5), [0.04, 1, 0.500002, 4e-6]),
    "sequential": (warm_up_then_fall, [0.5, 0.75, 1, 1, 0.5]),
    "chained": (chained, [0.5, 0.5, 1, 0.1]),
    "cosine decay": (lambda o: schedulers.CosineDecayLR(o, 2, 0.2), [1, 0.6, 0.2, 0.2]),
    "warm-up": (lambda o: schedulers.WarmUpLR(o, 0.5, 2), [0.5, 0.75, 1, 1]),
    "flat warm-up": (lambda o: schedulers.WarmupLR(o, 0.5, 2, "constant"), [0.5, 0.5, 1, 1]),
    "warm-up within": (lambda o: warmed(o, 0, 2), [0, 0.125, 0.25, 0.125]),
    "warm-up before": (lambda o: warmed(o, 0, 2, warmup_prefix=True), [0, 0.5, 1, 0.5]),
    "no warm-up": (lambda o: warmed(o, 0.1, 0), [1, 0.5, 0.25]),
    "warm-up resumed": (lambda o: warmed(o, 0, 2, last_step=0), [0.125, 0.25, 0.125]),
}


@pytest.mark.parametrize(("make", "expected"), SCHEDULES.values(), ids=SCHEDULES)
def test_schedules_resume_at_every_step(make, expected, tmp_path):
    saved = None
    for rate in expected:
        optimizer = optim.SGD(weights("cpu"), lr=1)
        scheduler = make(optimizer)
        if saved:
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
            scheduler.step()
        assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [pytest.approx(rate)]
        flow.save([optimizer.state_dict(), scheduler.state_dict()], tmp_path / "state")
        saved = flow.load(tmp_path / "state")


def test_a_plateau_lowers_the_rate():
    scheduler = schedulers.ReduceLROnPlateau(optim.SGD(weights("cpu"), 1), patience=1, min_lr=0.05)
    rates = []
    for loss in (3, 2, 2, 2, flow.tensor(1.0), 1, 1):
        scheduler.step(loss)
        rates += scheduler.get_last_lr()
    assert rates == [1, 1, 1, 0.1, 0.1, 0.1, 0.05]


class Trained(flow.nn.Graph):
    def __init__(self, params, optimizer, scaler):
        super().__init__()
        self.params = params
        self.add_optimizer(optimizer, lr_sch=schedulers.ExponentialLR(optimizer, 0.9))
        self.set_grad_scaler(scaler)

    def build(self, poison):
        (loss_of(self.params) * poison).backward()


@every_optimizer
def test_a_graph_clips_skips_and_steps_as_eager_mode_does(make, device):
    def start():
        params = weights(device)
        optimizer = make([{"params": params, "clip_grad_max_norm": 9.0}], 0.05)
        return params, optimizer, flow.amp.GradScaler(init_scale=4, growth_interval=2)

    (params, optimizer, scaler), lazy = start(), start()
    graph, scheduler = Trained(*lazy), schedulers.ExponentialLR(optimizer, 0.9)
    for poison in flow.tensor([math.inf, 1, 1, math.nan, 0.1, 1], device=device).unbind():
        optimizer.zero_grad()
        scaler.scale(loss_of(params) * poison).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        graph(poison.clone())
        assert lazy[2].get_scale() == scaler.get_scale()
        for p, expected in zip(lazy[0], params):
            assert_close(p, to_numpy(expected))
