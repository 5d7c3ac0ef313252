"""What the op table cannot say about batch norm and max pooling."""

import math

import numpy as np
import pytest
from harness import assert_close, to_numpy
from launches import launched
from table.batch_norm import reference

import miniflow as flow
from miniflow import nn
from miniflow.nn import functional as F
from miniflow.ops.fused.batch_norm import BatchNorm
from miniflow.ops.max_pool import MaxPool, PoolAxis


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


LAYOUTS = pytest.mark.parametrize("layout", [flow.Tensor.contiguous, channels_last])
SHAPES = [
    (1, 6, 7, 7), (16, 12, 7, 7), (4, 2, 64, 64), (5, 4, 56, 58), (3, 2, 55, 55), (700, 3),
    (1, 2200, 3, 3), (2100, 36), (2100, 35),
]  # fmt: skip


@LAYOUTS
@pytest.mark.parametrize(("residual", "relu"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_batch_norm_in_each_tiling(device, shape, residual, relu, layout):
    """float32 against the float64 definition, on data whose mean drifts along each channel."""
    drift = flow.arange(shape[0]).view(-1, *[1] * (len(shape) - 1)) / shape[0]
    given = [layout(flow.randn(shape) + 3 * drift), flow.randn(shape[1]), flow.randn(shape[1])]
    given += [layout(flow.randn(shape))] * residual
    operands = [x.to(device).detach().requires_grad_() for x in given]
    exact = [x.double().requires_grad_() for x in given]
    rest, expr = [None] * (not residual) + [1e-5], BatchNorm(relu)
    y, statistics = expr(*operands, *rest)
    assert y.stride() == given[0].stride()
    assert_close(y, reference(*map(to_numpy, given), *rest[:-1], relu))
    x, axes = to_numpy(given[0]), (0, *range(2, len(shape)))
    assert_close(statistics[:2], [x.mean(axes), x.var(axes, ddof=1)])

    before_relu = BatchNorm(False).decompose(*exact, *rest)
    dy = flow.randn(shape) * (before_relu.abs() > 1e-4)  # at the kink, rounding picks the slope
    expected = flow.autograd.grad(expr.decompose(*exact, *rest), exact, dy.double())
    for actual, wanted in zip(flow.autograd.grad(y, operands, dy.to(device)), expected):
        assert_close(actual, to_numpy(wanted))


@LAYOUTS
def test_a_residual_that_needs_no_gradient_still_moves_the_kink(device, layout):
    x, skip, dy = (layout(flow.randn(2, 2, 100, 100, device=device)) for _ in range(3))
    y = BatchNorm(relu=True)(x.requires_grad_(), None, None, skip, 1e-5)[0]
    plain = BatchNorm(relu=False)(x, None, None, None, 1e-5)[0]
    (expected,) = flow.autograd.grad(plain, x, dy * (y > 0))
    assert_close(flow.autograd.grad(y, x, dy)[0], to_numpy(expected))


@LAYOUTS
def test_a_long_channel_survives_an_offset_and_an_outlier(device, layout):
    x = layout(flow.randn(3, 2, 100, 100, device=device) + 1000)
    x[0, 1, 0, 0] = 0
    layer = nn.BatchNorm2d(2, momentum=1.0).to(device)
    layer(x)
    assert_close(layer.running_var, to_numpy(x).var((0, 2, 3), ddof=1))


def test_a_training_layer_takes_two_launches_and_its_gradient_one(device):
    layer = nn.BatchNorm2d(4).to(device)
    x = flow.randn(2, 4, 7, 7, device=device, requires_grad=True)
    with launched() as launches:
        flow.autograd.grad(layer(x), [x, layer.weight, layer.bias], x.detach())
    assert [op for op, _ in launches] == ["batch_norm", "batch_norm_tracking", "batch_norm_grad"]


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_running_statistics_of_any_dtype_and_stride(device, dtype):
    x, both = flow.randn(4, 3, 9, device=device), flow.ones(3, 2, device=device)
    both = both.to(getattr(flow, dtype))
    F.batch_norm(x, both[:, 0], both[:, 1], training=True, momentum=flow.tensor(0.5))
    latest = np.stack([to_numpy(x).mean((0, 2)), to_numpy(x).var((0, 2), ddof=1)], 1)
    assert_close(both, (1 + latest) / 2, dtype.replace("64", "32"))


def test_a_counter_of_another_dtype_still_counts(device):
    layer = nn.BatchNorm1d(2).to(device).type(flow.float64)
    layer(flow.randn(3, 2, device=device, dtype=flow.float64))
    assert layer.num_batches_tracked.item() == 1


def test_an_empty_batch_is_counted_and_changes_no_statistic(device):
    layer = nn.BatchNorm2d(2).to(device)
    layer(flow.ones(0, 2, 3, 3, device=device)).sum().backward()
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0, 0], [1, 1], 1]
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0, 0]


def test_a_nan_stays_in_its_channel_and_passes_the_relu(device):
    x = flow.randn(2, 2, 8, device=device)
    x[1, 0, 3] = math.nan
    y = BatchNorm(relu=True)(x, None, None, None, 1e-5)[0]
    assert y[:, 0].isnan().all() and not y[:, 1].isnan().any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"running_var": flow.ones(2)}, r"3 channels in dim 1, .* shape \(2,\)"),
        ({"weight": flow.ones(3, 1)}, r"3 channels in dim 1, .* shape \(3, 1\)"),
        ({"running_var": flow.ones(3).long()}, "floating"),
        ({"running_var": flow.ones(1).expand(3)}, "expanded"),
        ({"momentum": flow.ones(2)}, "one number"),
    ],
)
def test_a_refused_batch_norm_changes_nothing(arguments, message):
    mean = flow.zeros(3)
    arguments = {"running_mean": mean, "running_var": None, "training": True} | arguments
    with pytest.raises(flow.ArgumentError, match=message):
        F.batch_norm(flow.randn(4, 3), **arguments)
    assert mean.tolist() == [0, 0, 0]


def test_max_pool_keeps_nans_and_never_picks_the_padding(device):
    x = flow.tensor([[-math.inf, -math.inf, 1, math.nan, 2, math.nan]], device=device)
    values, places = F.max_pool1d(x, 3, 2, 1, return_indices=True)
    assert_close(values, [[-math.inf, math.nan, math.nan]])
    assert places.tolist() == [[0, 3, 3]] and places.dtype is flow.int64


def test_a_window_that_sees_only_padding_has_no_gradient(device):
    x = flow.ones(1, 2, device=device, requires_grad=True)
    y = F.max_pool1d(x, 2, padding=1, dilation=3)
    dy = flow.ones_like(y).requires_grad_()
    (dx,) = flow.autograd.grad(y, x, dy, create_graph=True)
    assert (y.tolist(), dx.tolist()) == ([[-math.inf]], [[0, 0]])
    assert flow.autograd.grad(dx.sum(), dy)[0].tolist() == [[0]]


def test_max_pool_of_many_wide_planes(device):
    x = flow.randn(3, 7, 45, 70, device=device, requires_grad=True)
    with launched() as launches:
        y = F.max_pool2d(x, 3, 2, 1)
        (dx,) = flow.autograd.grad(y, x, y.detach())
    assert [op for op, _ in launches] == ["max_pool", "max_pool_grad"]
    padded = F.pad(x, [1] * 4, value=-math.inf)
    taps = [padded[..., i : i + 45 : 2, j : j + 70 : 2] for i, j in np.ndindex(3, 3)]
    expected = flow.stack(taps).max(0)[0]
    assert y.tolist() == expected.tolist()
    assert_close(dx, to_numpy(flow.autograd.grad(expected, x, y.detach())[0]))


@pytest.mark.parametrize("channels", [3, 10, 64])
def test_max_pool_keeps_its_channels_last_for_a_graph(device, channels):
    expr = MaxPool(PoolAxis(3, 2, 1, 1, 9, 5), PoolAxis(2, 1, 2, 0, 8, 6))
    x = flow.randn(3, channels, 9, 8, device=device, requires_grad=True)
    moved = channels_last(x.detach()).requires_grad_()
    results = [(*(y := expr(x)), *flow.autograd.grad(y[0], x, y[0].detach())) for x in (x, moved)]
    for expected, actual in zip(*results):
        assert actual.stride(1) == 1 and actual.tolist() == expected.tolist()


def test_a_global_average_is_one_mean():
    x = flow.randn(2, 3, 7, 7)
    with launched() as pooled:
        y = F.adaptive_avg_pool2d(x, (1, 1))
    with launched() as plain:
        expected = x.mean((2, 3), keepdim=True)
    assert pooled == plain and y.tolist() == expected.tolist()
