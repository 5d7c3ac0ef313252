"""Softmax and cross-entropy, beyond the op table: extreme values, dtypes and bad input."""

import math

import numpy as np
import pytest
from graphs import op_names
from harness import assert_close, to_numpy
from table.rowwise import cross_entropy, log_softmax

import miniflow as flow
from miniflow.ops.fused.cross_entropy import cross_entropy_rows


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_of_extreme_values(device, dim):
    inf, nan = math.inf, math.nan
    rows = [[3e38, -3e38, 3e38], [1e6, -inf, 1e6 + 1], [-inf] * 3, [0, nan, 1], [inf, 0, 1]]
    x = flow.tensor(rows, device=device)
    x = x if dim else x.t()
    with np.errstate(all="ignore"):
        expected = log_softmax(to_numpy(x), dim).astype(np.float32)
    np.testing.assert_allclose(to_numpy(x.log_softmax(dim)), expected, rtol=1e-5)
    np.testing.assert_allclose(to_numpy(x.softmax(dim)), np.exp(expected), rtol=1e-5)


@pytest.mark.parametrize("width", [2000, 50257])
def test_softmax_of_long_rows_that_start_masked(device, width):
    x = flow.randn(3, width, device=device)
    x[:, : width // 2] = -math.inf
    expected = np.exp(log_softmax(to_numpy(x), 1))
    np.testing.assert_allclose(to_numpy(x.softmax(1)), expected, rtol=1e-5)


def test_softmax_dtypes(device):
    x = flow.randn(3, 9, device=device).bfloat16().requires_grad_()
    y = x.softmax(axis=-1, dtype=flow.float32)
    assert_close(y, np.exp(log_softmax(to_numpy(x), -1)))
    assert flow.autograd.grad(y[:, 0].sum(), x)[0].dtype is flow.bfloat16
    assert flow.softmax(x.double(), 0, dtype=flow.float16).dtype is flow.float16
    assert flow.arange(3, device=device).log_softmax(0, flow.float32).dtype is flow.float32
    with flow.autocast(device, flow.bfloat16):
        assert x.softmax(0).dtype is (flow.float32 if device == "cuda" else flow.bfloat16)
    with pytest.raises(flow.ArgumentError, match="softmax: expected floats"):
        x.long().softmax(0)
    with pytest.raises(IndexError, match="log_softmax: dim must be"):
        x.log_softmax(2)


def logits_and_targets(device, rows, width, dtype=flow.float32):
    logits = (3 * flow.randn(rows, width, device=device)).to(dtype).requires_grad_()
    target = np.random.default_rng(0).integers(0, width, rows)
    target[:3] = 0, width - 1, -100
    return logits, flow.tensor(target, device=device)


def logit_gradient(logits, target):
    counts, excess = target != -100, np.exp(log_softmax(logits, 1))
    excess[np.arange(len(target)), target * counts] -= 1
    return excess * counts[:, None]


@pytest.mark.parametrize(("rows", "width"), [(3000, 65), (11, 5003), (9, 50257), (4, 50304)])
def test_autocast_gives_a_float32_loss_of_16_bit_logits(device, rows, width):
    logits, target = logits_and_targets(device, rows, width, flow.bfloat16)
    with flow.autocast(device, flow.bfloat16):
        loss = cross_entropy_rows(logits, target)
    arrays = to_numpy(logits), to_numpy(target)
    assert loss.dtype is flow.float32
    assert_close(loss, cross_entropy(*arrays, -100, "mean", 0))
    (loss * -2.5).backward()
    expected = logit_gradient(*arrays) * -2.5 / (rows - 1)
    np.testing.assert_allclose(to_numpy(logits.grad), expected, rtol=2**-7)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("width", "smoothing"), [(65, None), (5003, 0.1), (20001, 0.1), (50257, None)]
)
def test_one_pass_gives_the_loss_and_the_gradient(device, reduction, width, smoothing):
    logits, target = logits_and_targets(device, 7, width)
    loss = cross_entropy_rows(logits, target, reduction=reduction, label_smoothing=smoothing or 0)
    d_loss = flow.randn(loss.shape, device=device)
    loss.backward(d_loss)

    @flow.nn.Graph.trace
    def graph(x, target, d_loss):
        loss = cross_entropy_rows(x, target, reduction=reduction, label_smoothing=smoothing or 0)
        return flow.autograd.grad(loss, x, d_loss)[0], loss

    results = graph(logits, target, d_loss)
    assert sum("cross_entropy" in name for name in op_names(graph)) == 1
    assert_close(results[1], to_numpy(loss))
    np.testing.assert_allclose(to_numpy(results[0]), to_numpy(logits.grad), 1e-5, 1e-9)


@pytest.mark.parametrize("width", [65, 5003, 20001])
@pytest.mark.parametrize("with_loss", [False, True])
def test_the_gradient_may_take_the_memory_of_the_logits(device, width, with_loss):
    logits, target = logits_and_targets(device, 7, width)

    def run(x, target):
        x = x.cumsum(0)  # a temporary, which no formula makes
        loss = cross_entropy_rows(x, target, reduction="sum", label_smoothing=0.1)
        return loss, *flow.autograd.grad(loss, x)

    graph = flow.nn.Graph.trace(run)
    graph.config.enable_passes("elementwise_fusion", mode=with_loss)
    (loss, gradient), expected = graph(logits, target), run(logits, target)
    assert graph._function.executables[0][1].arena_bytes < 1.5 * logits.nbytes + 2048
    np.testing.assert_allclose(to_numpy(gradient), to_numpy(expected[1]), 1e-5, 1e-8)
    assert_close(loss, to_numpy(expected[0]))


def test_any_finite_logits(device):
    rows = [[1e30, 1e30, 1e30], [1e6, 1e6 + 1, -1e6], [-3e38, 0, -3e38], [0, -math.inf, 1]]
    logits = flow.tensor(rows, device=device, requires_grad=True)
    target = flow.tensor([1, 0, 2, 0], device=device)
    losses = cross_entropy_rows(logits, target, reduction="none")
    expected = [math.log(3), math.log(1 + math.e), 3e38, math.log(1 + math.e)]
    np.testing.assert_allclose(to_numpy(losses), expected, rtol=1e-5)
    losses.backward(flow.ones(4, device=device))
    assert_close(logits.grad, logit_gradient(to_numpy(logits), to_numpy(target)))


def test_a_mean_over_no_targets_is_nan_with_zero_gradient(device):
    logits = flow.full((3, 5), math.nan, device=device).requires_grad_()
    target = flow.full((3,), -1, device=device)
    loss = cross_entropy_rows(logits, target, ignore_index=-1)
    loss.backward()
    assert math.isnan(loss.item())
    assert not to_numpy(logits.grad).any()
    assert cross_entropy_rows(logits, target, ignore_index=-1, reduction="sum").item() == 0
    assert math.isnan(cross_entropy_rows(logits[:0], target[:0]).item())


def test_a_nan_logit_is_never_hidden(device):
    logits, target = flow.zeros(1, 300, device=device), flow.tensor([0], device=device)
    logits[0, 200] = math.nan
    assert math.isnan(cross_entropy_rows(logits, target).item())


@pytest.mark.parametrize("bad", [5, -1, 2**40])
def test_a_class_out_of_range_raises_and_work_goes_on(device, bad):
    logits = flow.zeros(2, 5, device=device)
    with pytest.raises(IndexError, match=rf"must be in \[0, 5\), got {bad}"):
        cross_entropy_rows(logits, flow.tensor([0, bad], device=device)).item()
    assert_close(cross_entropy_rows(logits, flow.tensor([0, 4], device=device)), math.log(5))


BAD_CALLS = {
    "floating logits": lambda x, t: cross_entropy_rows(x.long(), t),
    r"shape \[N, C\]": lambda x, t: cross_entropy_rows(x[0], t),
    r"must be int64\[2\], got int64\[1\]": lambda x, t: cross_entropy_rows(x, t[:1]),
    "got float32": lambda x, t: cross_entropy_rows(x, t.float()),
    "reduction must be": lambda x, t: cross_entropy_rows(x, t, reduction="max"),
    "smoothing must be": lambda x, t: cross_entropy_rows(x, t, label_smoothing=2),
    "ignore_index must be": lambda x, t: cross_entropy_rows(x, t, ignore_index=0.5),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_cross_entropy_input(device, message):
    with pytest.raises(flow.ArgumentError, match=message):
        BAD_CALLS[message](flow.ones(2, 5, device=device), flow.arange(2, device=device))
