"""flow.compile, and activation checkpointing in both modes."""

import copy

import pytest
from graphs import Training, eager_step
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow.runtime import _native
from miniflow.utils.checkpoint import checkpoint

nn = flow.nn


def network(device):
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 4)).to(device)


def gradients(model, x):
    """Of a loss that calls the model twice before backward."""
    flow.manual_seed(1)
    model.zero_grad()
    x = x.detach().requires_grad_()
    loss = (model(model(x * 2)) * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return [to_numpy(y) for y in (loss, x.grad, *(p.grad for p in model.parameters()))]


def test_eager_code_differentiates_a_compiled_module(device):
    model, x = network(device), flow.randn(3, 4, device=device)
    compiled = flow.compile(model)
    for _ in range(2):
        for actual, expected in zip(gradients(compiled, x), gradients(model, x), strict=True):
            assert_close(actual, expected)


def test_a_compiled_module_is_the_module_in_all_else():
    model = network("cpu")
    compiled = flow.compile(model)
    assert isinstance(compiled, nn.Sequential) and compiled[0] is model[0]
    assert list(compiled.state_dict()) == list(model.state_dict())
    compiled.eval()
    x = flow.randn(2, 4)
    with flow.no_grad():
        assert not model.training and not compiled(x).requires_grad
        assert_close(copy.deepcopy(compiled)(x), to_numpy(model(x)))


def test_weights_that_change_before_backward_are_refused():
    model = network("cpu")
    loss = flow.compile(model)(flow.randn(2, 4)).sum()
    with flow.no_grad():
        model[3].weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_whole_step_compiles_with_a_live_learning_rate(device):
    def train(wrap):
        flow.manual_seed(2)
        model = network(device)
        optimizer = flow.optim.AdamW(model.parameters())

        @wrap
        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        for i in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + i)
            step(flow.randn(3, 4, device=device))
        return model.parameters()

    for actual, expected in zip(train(flow.compile), train(lambda step: step), strict=True):
        assert_close(actual, to_numpy(expected), roundings=10)


def penalty(wrap, model, x):
    def slope(x):
        (gradient,) = flow.autograd.grad(model(x).sum(), x, create_graph=True)
        return gradient.square().sum()

    return wrap(slope)(x)


def changed_in_place(wrap, model, x):
    hidden, plain = x * 2, x.detach().clone()
    y = wrap(lambda a, b: model(a.relu_()) + b.add_(model[3].bias))(hidden, plain)
    return (y + hidden * plain).sum()


def hooked_argument(wrap, model, x):
    def hooked(x):
        x.register_hook(lambda gradient: gradient * 3)
        return model(x)

    return wrap(hooked)(x * 1).sum()


def inside_a_checkpoint(wrap, model, x):
    compiled = wrap(model)
    return checkpoint(lambda x: compiled(x.sin()).sin(), x).sum()


@pytest.mark.parametrize("loss", [penalty, changed_in_place, hooked_argument, inside_a_checkpoint])
def test_gradients_cross_the_border(device, loss):
    def run(wrap):
        flow.manual_seed(4)
        model, x = network(device), flow.randn(3, 4, device=device).requires_grad_()
        loss(wrap, model, x).backward()
        return x.grad, model[0].weight.grad, model[3].weight.grad

    for actual, expected in zip(run(flow.compile), run(lambda function: function)):
        assert_close(actual, to_numpy(expected), roundings=10)


class Deep(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        layers = (
            nn.Linear(16, 64),
            nn.GELU(),
            nn.Dropout(0.25),
            nn.Linear(64, 16),
            nn.LayerNorm(16),
        )
        self.blocks = nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(8))
        self.wrap = wrap

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block, x) if self.wrap else block(x))
        return x.square().mean()


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_checkpointing_saves_memory_and_changes_nothing(device, mode):
    in_use = _native.live_bytes if device == "cpu" else flow.cuda.memory_allocated

    def run(wrap):
        flow.manual_seed(3)
        model, x = Deep(wrap).to(device), flow.randn(512, 16, device=device)
        optimizer = flow.optim.SGD(model.parameters(), lr=0.1)
        step = (
            Training(model, optimizer)
            if mode == "lazy"
            else lambda x: eager_step(model, optimizer, x)
        )
        losses = [step(x).item() for _ in range(3)]
        before, loss = in_use(), model(x)
        held = step._function.executables[0][1].arena_bytes if mode == "lazy" else in_use() - before
        return [*losses, loss.item()], held

    (plain, plain_bytes), (losses, nbytes) = run(False), run(True)
    assert losses == pytest.approx(plain, rel=1e-5)
    assert nbytes < 0.5 * plain_bytes


def copied(x, weight):
    x = x.clone()
    x[0] = weight[0]
    return x


@pytest.mark.parametrize("use", [flow.matmul, nn.functional.linear, copied])
def test_a_parameter_that_is_only_cast_or_copied_gets_its_gradient(device, use):
    x, weight = (flow.randn(4, 4, device=device, requires_grad=True) for _ in range(2))

    def loss(x):
        return use(x, weight).float().square().sum()

    with flow.autocast(device, flow.bfloat16):
        losses = [run(x) for run in (loss, flow.compile(loss))]
    (expected,), (actual,) = (flow.autograd.grad(each, [weight]) for each in losses)
    assert_close(actual, to_numpy(expected), "bfloat16")


@pytest.mark.parametrize("keeps_the_old", [False, True])
@pytest.mark.parametrize("is_constant", [False, True])
def test_one_op_writes_several_views_of_a_temporary(device, keeps_the_old, is_constant):
    def clipped(x):
        flat = flow.arange(8.0, device=device) + (1 if is_constant else x)
        old = flat.clone()
        weights = [flow.zeros(4, device=device) for _ in range(2)]
        for weight, grad in zip(weights, flat.chunk(2)):
            weight.grad = grad
        flow.nn.utils.clip_grad_norm_(weights, 1.0)
        return (flat, old) if keeps_the_old else flat

    x = flow.randn(8, device=device)
    flow.testing.assert_close(flow.compile(clipped)(x), clipped(x))
