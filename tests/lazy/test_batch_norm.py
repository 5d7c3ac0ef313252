"""Batch norm takes over the add and the ReLU behind it, and its statistics stay right."""

import copy

import pytest
from graphs import op_names, program_of
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.utils.checkpoint import checkpoint


def in_place(a, b, x, skip):
    y = a(x)
    y += skip
    return y.relu_()


def used_twice(a, b, x, skip):
    y = a(x)
    return y.relu() * y


def statistics_read(a, b, x, skip):
    y, seen = a(x), a.running_mean.sum()
    return y.relu() * seen


def hooked(a, b, x, skip):
    y = a(x)
    y.register_hook(lambda grad: 2 * grad)
    return y.relu()


def input_overwritten(a, b, x, skip):
    with flow.no_grad():
        doubled = 2 * x
        y = a(doubled)
        doubled.zero_()
    return (y + skip).relu()


# name: (the function, for each norm in the program: "+" with a residual, "r" with a ReLU)
CASES = {
    "relu": (lambda a, b, x, skip: a(x).relu(), ["r"]),
    "add": (lambda a, b, x, skip: skip + a(x), ["+"]),
    "add and relu": (lambda a, b, x, skip: (a(x) + skip.tanh()).relu(), ["+r"]),
    "in place": (in_place, ["+r"]),
    "two branches": (lambda a, b, x, skip: (a(x) + b(skip)).relu(), ["", "+r"]),
    "one layer twice": (lambda a, b, x, skip: (a(x) + a(skip)).relu(), ["", "+r"]),
    "input overwritten": (input_overwritten, ["+r"]),
    "checkpointed": (
        lambda a, b, x, skip: checkpoint(lambda: a(x).relu().sin()).cos(), ["r", "r"],
    ),
    "add after relu": (lambda a, b, x, skip: a(x).relu() + skip, ["r"]),
    "broadcast add": (lambda a, b, x, skip: (a(x) + skip[:1]).relu(), [""]),
    "wider add": (lambda a, b, x, skip: (a(x) + skip.double()).relu(), [""]),
    "scaled add": (lambda a, b, x, skip: a(x).add(skip, alpha=2).relu(), [""]),
    "leaky relu": (lambda a, b, x, skip: nn.functional.leaky_relu(a(x)), [""]),
    "detached": (lambda a, b, x, skip: (a(x).detach() + skip).relu(), [""]),
    "transposed": (lambda a, b, x, skip: (a(x).mT + skip).relu(), [""]),
    "used twice": (used_twice, [""]),
    "statistics read": (statistics_read, [""]),
    "hooked": (hooked, [""]),
}  # fmt: skip


def with_gradients(function, layers, x, skip):
    y = function(*layers, x, skip)
    weights = flow.arange(y.numel(), device=y.device).view(y.shape).sin()
    wanted = [x, skip, *layers.parameters()]
    return y, *flow.autograd.grad((y * weights).sum(), wanted, materialize_grads=True)


def norms_in(graph):
    norms = [step for step in program_of(graph).instructions if step.expr.name == "batch_norm"]
    return ["+" * bool(step.operands[3]) + "r" * step.expr.relu for step in norms]


@pytest.mark.parametrize("name", CASES)
def test_pattern(name, device):
    function, norms = CASES[name]
    eager = nn.ModuleList([nn.BatchNorm2d(3), nn.BatchNorm2d(3)]).to(device)
    for parameter in eager.parameters():
        nn.init.normal_(parameter)
    lazy = copy.deepcopy(eager)
    graph = nn.Graph.trace(lambda *xs: with_gradients(function, lazy, *xs))
    for _ in range(2):
        operands = [flow.randn(2, 3, 4, 4, device=device, requires_grad=True) for _ in range(2)]
        for actual, wanted in zip(graph(*operands), with_gradients(function, eager, *operands)):
            assert_close(actual, to_numpy(wanted))
    assert norms_in(graph) == norms
    if name == "checkpointed":  # eager mode has counted each batch twice
        assert lazy[0].num_batches_tracked.item() == 2
    else:
        for actual, wanted in zip(lazy.buffers(), eager.buffers()):
            assert_close(actual, to_numpy(wanted))


def test_second_gradients_go_through_the_fused_op(device):
    layer = nn.BatchNorm1d(3, track_running_stats=False).to(device)

    def penalty_gradients(x, skip):
        (dx,) = flow.autograd.grad((layer(x) + skip).relu().sin().sum(), x, create_graph=True)
        return flow.autograd.grad(dx.square().sum(), [x, skip, *layer.parameters()])

    operands = [flow.randn(6, 3, device=device, requires_grad=True) for _ in range(2)]
    graph = nn.Graph.trace(penalty_gradients)
    for actual, wanted in zip(graph(*operands), penalty_gradients(*operands)):
        assert_close(actual, to_numpy(wanted), roundings=5)
    assert norms_in(graph) == ["+r"]


def test_all_layers_share_one_update_that_follows_their_momentum(device):
    widths = [3, 300] * 17  # more layers than one launch takes
    eager = nn.ModuleList(nn.BatchNorm1d(width) for width in widths).to(device)
    eager[1].momentum = None
    lazy = copy.deepcopy(eager)

    def run(layers, x):
        return [layer(x[:, : layer.num_features] + i) for i, layer in enumerate(layers)]

    graph = nn.Graph.trace(lambda x: run(lazy, x))
    for momentum in (0.1, 0.7):
        eager[-1].momentum = lazy[-1].momentum = momentum
        x = flow.randn(4, 300, device=device)
        graph(x), run(eager, x)
    assert op_names(graph).count("batch_norm_tracking") == 1
    for actual, wanted in zip(lazy.buffers(), eager.buffers()):
        assert_close(actual, to_numpy(wanted))
