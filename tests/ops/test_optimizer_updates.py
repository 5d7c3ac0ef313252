"""The multi-tensor ops behind Adam, SGD and clipping, against NumPy."""

import math

import numpy as np
import pytest
from harness import assert_close, rounded, scattered, to_numpy
from table import FLOATS

import miniflow as flow
from miniflow.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from miniflow.ops.optimizer_updates import AdamUpdate

SHAPES = [(), (0, 3), (1,), (7, 5), (3, 4, 5), (1031,), (130, 131)]


def arrays(rng, dtype="float64", shapes=SHAPES):
    return [rounded(np.asarray(rng.uniform(-2, 2, shape)), dtype) for shape in shapes]


def parameters(values, grads, dtype, device, rng):
    """Parameters and gradients, each in a layout of its own."""
    tensors = [scattered(flow, x, dtype, device, rng).requires_grad_() for x in values]
    for p, grad in zip(tensors, grads):
        p.grad = scattered(flow, grad, dtype, device, rng)
    return tensors


def adam(x, g, state, step, lr, weight_decay, decoupled=False, amsgrad=False, maximize=False):
    g = (-g if maximize else g) + (0 if decoupled else weight_decay * x)
    m = 0.9 * state.get("exp_avg", 0) + 0.1 * g
    v = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * g * g
    new = {"exp_avg": m, "exp_avg_sq": v}
    if amsgrad:
        v = new["max_exp_avg_sq"] = np.maximum(state.get("max_exp_avg_sq", 0), v)
    x = x * (1 - lr * weight_decay) if decoupled else x
    return x - lr * m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8), new


def adamw(*args, **options):
    return adam(*args, **options, decoupled=True)


def sgd(x, g, state, step, lr, weight_decay, momentum=0, dampening=0, nesterov=False):
    g = g + weight_decay * x
    if not momentum:
        return x - lr * g, {}
    buffer = g if step == 1 else momentum * state["momentum_buffer"] + (1 - dampening) * g
    return x - lr * (g + momentum * buffer if nesterov else buffer), {"momentum_buffer": buffer}


RULES = {
    "adam": (flow.optim.Adam, adam, {"maximize": True}),
    "adamw": (flow.optim.AdamW, adamw, {}),
    "amsgrad": (flow.optim.AdamW, adamw, {"amsgrad": True}),
    "sgd": (flow.optim.SGD, sgd, {}),
    "damped": (flow.optim.SGD, sgd, {"momentum": 0.8, "dampening": 0.3}),
    "nesterov": (flow.optim.SGD, sgd, {"momentum": 0.8, "nesterov": True}),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rule", RULES)
def test_updates_in_any_layout(rule, dtype, device):
    kind, reference, options = RULES[rule]
    rng, options = np.random.default_rng(0), options | {"lr": 0.1, "weight_decay": 0.25}
    tensors = parameters(arrays(rng, dtype), [], dtype, device, rng)
    optimizer = kind(tensors, **options)
    for step in (1, 2, 3):
        grads, expected = arrays(rng, dtype), []
        for p, grad in zip(tensors, grads):
            p.grad = scattered(flow, grad, dtype, device, rng)
            state = {name: to_numpy(x) for name, x in optimizer.state.get(p, {}).items()}
            expected.append(reference(to_numpy(p), grad, state, step, **options))
        optimizer.step()
        for p, grad, (value, state) in zip(tensors, grads, expected):
            assert_close(p, value, dtype)
            np.testing.assert_array_equal(to_numpy(p.grad), grad)
            for name in state:
                assert_close(optimizer.state[p][name], state[name], dtype, what=name)
                assert optimizer.state[p]["step"].item() == step


def test_more_tensors_and_dtypes_than_one_launch_takes(device):
    rng = np.random.default_rng(1)
    shapes = [(i % 11,) for i in range(280)]
    values, grads = arrays(rng, "bfloat16", shapes), arrays(rng, "bfloat16", shapes)
    names = ["float64" if i % 20 == 3 else "float32" for i in range(len(shapes))]
    tensors = [
        parameters([x], [g], name, device, rng)[0] for x, g, name in zip(values, grads, names)
    ]
    norm = np.linalg.norm(np.concatenate(grads))
    assert_close(clip_grad_norm_(tensors, 2.0), norm)
    flow.optim.SGD(tensors, lr=0.5).step()
    for p, x, g in zip(tensors, values, grads):
        assert_close(p, x - 0.5 * g * 2 / norm)


@pytest.mark.parametrize("shadow_dtype", [flow.bfloat16, flow.float16])
@pytest.mark.parametrize("skip", [False, True])
def test_a_shadow_receives_the_rounded_value(shadow_dtype, skip, device):
    x = flow.randn(67, 129, device=device).t()
    before, shadow = x.clone(), x.to(shadow_dtype)
    zeros = [x * 0, x * 0]
    step, flag = flow.zeros((), device=device), flow.tensor(skip, device=device)
    operands = [0.1, 0.0, 0.9, 0.99, 1e-8, None, flag, x, x + 1, *zeros, None, step]
    expr = AdamUpdate(1, 2, False, True)
    assert [i for i in range(len(operands)) if expr.shadow_operand(i) is not None] == [7]
    operands[expr.shadow_operand(7)] = shadow
    assert expr.shadow_operand(7) in expr.writes
    expr(*operands)
    np.testing.assert_array_equal(to_numpy(shadow), to_numpy(x.to(shadow_dtype)))
    assert np.array_equal(to_numpy(x), to_numpy(before)) == skip
    assert step.item() == (not skip)


def test_nothing_is_updated_while_an_error_waits(device):
    p = flow.ones(5, device=device, requires_grad=True)
    p.grad, optimizer = flow.ones(5, device=device), flow.optim.AdamW([p])
    optimizer.step()
    before, zero = p.tolist(), flow.zeros(1, dtype=flow.int64, device=device)
    with pytest.raises(ZeroDivisionError):
        bad = zero // zero
        optimizer.step()
        bad.tolist()
    assert p.tolist() == before
    assert optimizer.state[p]["step"].item() == 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_clipping_uses_one_norm(order, dtype, device):
    rng = np.random.default_rng(2)
    grads = arrays(rng, dtype)
    tensors = parameters(arrays(rng, dtype), grads, dtype, device, rng)
    norm = np.linalg.norm(np.concatenate([grad.ravel() for grad in grads]), order)
    precision = "float64" if dtype == "float64" else "float32"
    assert_close(clip_grad_norm_(tensors, 2 * norm, order), norm, precision)
    for p, grad in zip(tensors, grads):  # never scaled up
        np.testing.assert_array_equal(to_numpy(p.grad), grad)
    assert_close(clip_grad_norm_(tensors + tensors[3:], norm / 3, order), norm, precision)
    for p, grad in zip(tensors, grads):
        assert_close(p.grad, grad * (norm / 3) / (norm + 1e-6), dtype)


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("position", [0, 17_000, 20_002])
def test_a_norm_never_hides_a_bad_value(order, bad, position, device):
    x = flow.ones(20_003, device=device)
    x[position : position + 1].fill_(bad)
    np.testing.assert_equal(get_total_norm(x, order).item(), bad)
    with pytest.raises(RuntimeError, match="non-finite"):
        get_total_norm([flow.ones(3, device=device), x], order, error_if_nonfinite=True)


def test_clipping_without_gradients_and_by_value(device):
    p = flow.zeros(3, device=device, requires_grad=True)
    assert clip_grad_norm_(p, 1.0).item() == 0
    p.grad = flow.tensor([-3.0, 0.5, 2.0], device=device)
    clip_grad_value_(p, 1)
    assert p.grad.tolist() == [-1, 0.5, 1]
    with pytest.raises(ValueError, match="norm_type must be positive"):
        clip_grad_norm_(p, 1.0, norm_type=-1)


@pytest.mark.kernels
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a", "sm_120"])
def test_the_kernels_compile(target):
    from absent_gpus import TARGETS, compile_all, kernels_of

    def run():
        rng = np.random.default_rng(0)
        for dtype in FLOATS:
            tensors = parameters([np.ones(3)], [np.ones(3)], dtype, "cpu", rng)
            for kind, _, options in RULES.values():
                kind(tensors, **options).step()
            for order in (1, 2, math.inf):
                clip_grad_norm_(tensors, 1.0, order)

    compile_all(kernels_of(run, TARGETS[target]), TARGETS[target])
