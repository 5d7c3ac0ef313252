"""Convolution's edges: the CPU kernels' blocks and phases, cuDNN's flags, and a graph's layouts.

Most operands are small integers, so every sum is exact and a single wrong term shows.
"""

import copy
import itertools

import numpy as np
import pytest
from graphs import Training, eager_step, op_names, program_of, trace_count
from harness import assert_close, needs_gpu, rounded, scattered, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.ops.convolution import Convolution, ConvolutionInputGradient
from miniflow.runtime.cuda import cudnn_api

F = nn.functional


def by_taps(x, w, dy, stride, padding, dilation, groups):
    """y, dx and dw, in NumPy."""
    padded = np.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)])
    padded = padded.reshape(len(x), groups, w.shape[1], *padded.shape[2:])
    filters = w.reshape(groups, len(w) // groups, *w.shape[1:])
    grad = dy.reshape(len(x), *filters.shape[:2], *dy.shape[2:])
    y, dx, dw = np.zeros_like(grad), np.zeros_like(padded), np.zeros_like(filters)
    for tap in np.ndindex(w.shape[2:]):
        steps = zip(tap, dilation, dy.shape[2:], stride)
        seen = (..., *(slice(t * d, t * d + n * s, s) for t, d, n, s in steps))
        y += np.einsum("gfc,ngchw->ngfhw", filters[..., *tap], padded[seen])
        dx[seen] += np.einsum("gfc,ngfhw->ngchw", filters[..., *tap], grad)
        dw[..., *tap] = np.einsum("ngfhw,ngchw->gfc", grad, padded[seen])
    dx = dx[..., *(slice(n, n + length) for n, length in zip(padding, x.shape[2:]))]
    return y.reshape(dy.shape), dx.reshape(x.shape), dw.reshape(w.shape)


def check(
    device, dtype, x_shape, w_shape, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1
):
    rng, settings = np.random.default_rng([*x_shape, *w_shape]), (stride, padding, dilation, groups)

    def draw(shape):
        array = rng.integers(-2, 3, shape).astype(np.float64)
        return array, scattered(flow, array, dtype, device, rng)

    arrays, tensors = zip(draw(x_shape), draw(w_shape))
    y = F.conv2d(*(x.requires_grad_() for x in tensors), None, *settings)
    dy, dy_tensor = draw(y.shape)
    assert y.is_contiguous()
    results = [y, *flow.autograd.grad(y, tensors, dy_tensor)]
    for name, result, expected in zip(("y", "dx", "dw"), results, by_taps(*arrays, dy, *settings)):
        what = f"{name} of {x_shape} * {w_shape}, {settings}"
        if device == "cpu":
            np.testing.assert_array_equal(to_numpy(result), rounded(expected, dtype), what)
        else:  # cuDNN may go through a transform, or round partial sums
            assert_close(result, expected, dtype, what=what)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(
    "problem",
    [
        ((2, 31, 18, 16), (13, 31, 3, 3), (1, 1), (1, 1)),  # pieces of images, and two slabs
        ((7, 5, 7, 7), (270, 5, 3, 3), (1, 1), (1, 1)),  # whole images, and several bands
        ((1, 272, 8, 8), (104, 272, 1, 1)),  # tiles that store straight into each result
        ((3, 3, 45, 41), (8, 3, 7, 7), (2, 2), (3, 3)),  # a weight gradient in parts
        ((2, 12, 20, 20), (12, 1, 3, 3), (1, 1), (2, 2), (2, 2), 12),
        ((1, 2, 1, 700), (3, 2, 1, 300), (1, 3), (0, 9)),  # one filter is deeper than a slab
        ((2, 4, 1, 1), (6, 2, 3, 3), (5, 5), (4, 4), (1, 1), 2),  # nothing but padding is read
    ],
    ids=str,
)
def test_the_edges_of_blocks(device, dtype, problem):
    check(device, dtype, *problem)


def test_every_phase_of_the_input_gradient(device):
    for size, stride, padding, dilation in itertools.product((1, 2, 5), (2, 3, 4), (0, 3), (1, 2)):
        settings = (stride, 2), (padding, 1), (dilation, 3)
        check(device, "float32", (1, 2, 11, 6), (2, 2, size, 2), *settings)


@pytest.mark.parametrize("shapes", [(0, 2, 4, 3), (2, 0, 4, 3), (2, 2, 0, 3), (2, 2, 4, 0)])
def test_empty_tensors(device, shapes):
    batch, channels, height, filters = shapes
    check(
        device, "float32", (batch, channels, height, 4), (filters, channels, 2, 2), padding=(1, 1)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2**62, "padding": 2**61}, "must be below"),
        ({"groups": 0}, "groups=0 must divide"),
        ({"groups": 2}, "expected 6 channels, got 3"),
        ({"dilation": [1, 3]}, "does not fit"),
        ({"bias": flow.ones(3)}, "expected 4 biases"),
        ({"weight": flow.ones(4, 3, 3)}, "the weight must have 4 dims"),
        ({"weight": flow.ones(4, 3, 3, 3).double()}, "dtypes must be equal"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(RuntimeError, match=message):
        F.conv2d(flow.ones(1, 3, 5, 5), **{"weight": flow.ones(4, 3, 3, 3)} | options)


def test_integers_are_exact():
    x, w = np.arange(240).reshape(2, 4, 5, 6) + 2**53, np.arange(48).reshape(4, 2, 3, 2) % 3
    settings = (2, 1), (1, 2), (1, 2), 2
    y = F.conv2d(flow.tensor(x), flow.tensor(w), None, *settings).numpy()
    np.testing.assert_array_equal(y, by_taps(x, w, 0 * y, *settings)[0])


def convolve_and_differentiate(x, w):
    y = F.conv2d(x, w, padding=1)
    return [y.detach(), *flow.autograd.grad(y, [x, w], y.detach())]


def operands(device):
    shapes = (4, 64, 20, 20), (64, 64, 3, 3)
    return [flow.randn(shape, device=device, requires_grad=True) for shape in shapes]


def test_the_number_of_threads_changes_no_bit():
    x, w = operands("cpu")
    before, results = flow.get_num_threads(), []
    try:
        for count in (1, 3):
            flow.set_num_threads(count)
            results.append(convolve_and_differentiate(x, w))
    finally:
        flow.set_num_threads(before)
    assert all(map(flow.equal, *results))


def test_autocast_keeps_the_gradients_in_float32(device):
    x, w = operands(device)
    with flow.autocast(device, flow.bfloat16):
        y = F.conv2d(x, w, flow.ones(64, device=device), padding=1)
    gradients = flow.autograd.grad(y.sum(), [x, w])
    assert [each.dtype for each in (y, *gradients)] == [flow.bfloat16, flow.float32, flow.float32]
    narrow = [each.detach().bfloat16().double().requires_grad_() for each in (x, w)]
    exact = flow.autograd.grad(F.conv2d(*narrow, padding=1).sum(), narrow)
    for gradient, expected in zip(gradients, exact):
        assert_close(gradient, to_numpy(expected), "bfloat16")


def test_a_graph_notices_the_flags(device, monkeypatch):
    graph, (x, w) = nn.Graph.trace(F.conv2d), operands(device)
    for flag, value in ("allow_tf32", False), ("allow_tf32", True), ("deterministic", True):
        monkeypatch.setattr(flow.backends.cudnn, flag, value)
        graph(x.detach(), w.detach())
    assert trace_count(graph) == 3


@needs_gpu
@pytest.mark.parametrize("lazy", [False, True])
def test_tf32_is_used_only_where_allowed(monkeypatch, lazy):
    x, w = operands("cuda")
    exact = convolve_and_differentiate(
        *(t.detach().cpu().double().requires_grad_() for t in (x, w))
    )
    run = nn.Graph.trace(convolve_and_differentiate) if lazy else convolve_and_differentiate
    errors = {}
    for allowed in (True, False):
        monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", allowed)
        pairs = zip(run(x, w), exact)
        errors[allowed] = max(((a.cpu() - b).norm() / b.norm()).item() for a, b in pairs)
    assert errors[False] < 1e-5 < errors[True] < 2e-3


@needs_gpu
@pytest.mark.parametrize("lazy", [False, True])
def test_deterministic_gradients_repeat(monkeypatch, lazy):
    monkeypatch.setattr(flow.backends.cudnn, "deterministic", True)
    x, w = operands("cuda")
    run = nn.Graph.trace(convolve_and_differentiate) if lazy else convolve_and_differentiate
    first = convolve_and_differentiate(x, w)
    for _ in range(5):
        assert all(map(flow.equal, run(x, w), first))


def test_without_cudnn_the_error_names_the_extra(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    monkeypatch.setattr(cudnn_api, "library", cudnn_api.library.__wrapped__)
    assert not flow.backends.cudnn.is_available()
    with pytest.raises(RuntimeError, match="the cudnn extra"):
        cudnn_api.library()


class Residual(nn.Module):
    """Its images are also written in place, sliced, joined and viewed."""

    def __init__(self):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1)
        self.body = nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 8, 1),
        )
        self.last = nn.Conv2d(12, 4, 3, 2)

    def forward(self, x):
        x = self.pool(self.stem(x).tanh())
        y = self.body(x)
        y += x
        y = self.last(flow.cat([y.tanh(), x[:, 4:]], 1))
        return y.view(len(y), -1).cumsum(1).square().mean()


@pytest.fixture
def channels_last(monkeypatch):
    """Has any device prefer that layout, as a GPU does for its tensor cores."""
    for op in Convolution, ConvolutionInputGradient:
        monkeypatch.setattr(op, "prefers_channels_last", lambda *_: True)


def test_a_graph_trains_alike_with_its_channels_last(device, channels_last):
    eager = Residual().to(device)
    lazy = copy.deepcopy(eager)
    graph = Training(lazy, flow.optim.SGD(lazy.parameters(), lr=0.01))
    optimizer = flow.optim.SGD(eager.parameters(), lr=0.01)
    for _ in range(3):
        x = flow.randn(3, 3, 12, 10, device=device)
        assert_close(graph(x), to_numpy(eager_step(eager, optimizer, x)))
    for key, value in eager.state_dict().items():
        assert_close(lazy.state_dict()[key], to_numpy(value), what=key)


def test_channels_stay_last_between_convolutions_and_never_show(device, channels_last):
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.Conv2d(8, 4, 3)).to(device)
    graph, x = nn.Graph.trace(lambda x: layers(x)), flow.randn(2, 3, 9, 9, device=device)
    with flow.no_grad():
        y = graph(x)
        assert_close(y.view(-1), to_numpy(layers(x)).ravel())
    steps = program_of(graph).instructions
    convolutions = [step for step in steps if isinstance(step.expr, Convolution)]
    assert [x.meta.strides[1] for step in convolutions for x in step.operands] == [1] * 4
    assert op_names(graph).count("copy") == 3  # the input and the two weights


@pytest.mark.parametrize("amp", [False, True])
def test_a_compiled_module_trains_with_its_channels_last(device, channels_last, amp):
    """Its graph pauses between forward and backward."""
    model, x = Residual().to(device), flow.randn(3, 3, 12, 10, device=device, requires_grad=True)
    with flow.autocast(device, flow.bfloat16, enabled=amp):
        losses = [run(x) for run in (model, flow.compile(model))]
    gradients = (flow.autograd.grad(loss, [x, model.body[0].weight]) for loss in losses)
    for expected, actual in zip(*gradients):
        assert (actual - expected).norm() < (0.05 if amp else 1e-4) * expected.norm()
