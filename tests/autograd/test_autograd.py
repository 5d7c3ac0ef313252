"""Function, hooks, gradcheck and anomaly mode."""

import gc
import math
import weakref

import pytest

import miniflow as flow
from miniflow.autograd import Function, GradcheckError, detect_anomaly, gradcheck, gradgradcheck
from miniflow.autograd.function import once_differentiable


def leaf(values, device="cpu"):
    return flow.tensor(values, dtype=flow.float64, device=device, requires_grad=True)


def function(forward, backward):
    return type("Mine", (Function,), {"forward": forward, "backward": backward}).apply


class ScaledExp(Function):
    """a * exp(k x), with a saved input, a saved output and a plain argument."""

    @staticmethod
    def forward(ctx, x, k, a):
        y = a * (k * x).exp()
        ctx.k = k
        ctx.save_for_backward(a, None, y)
        return y

    @staticmethod
    def backward(ctx, dy):
        a, _, y = ctx.saved_tensors
        return dy * y * ctx.k, None, dy * y / a if ctx.needs_input_grad[2] else None


class DoubledInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2).exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, dy):
        return dy * 2 * ctx.saved_tensors[0]


def test_a_function_differentiates_twice_and_broadcasts(device):
    inputs = (leaf([[0.1, 0.2], [0.3, -0.4]], device), 0.5, leaf([2.0, 3.0], device))
    assert gradcheck(ScaledExp.apply, inputs)
    assert gradgradcheck(ScaledExp.apply, inputs)
    assert ScaledExp.apply(inputs[0], a=inputs[2], k=2).grad_fn.name() == "ScaledExp"
    with flow.no_grad():
        assert not ScaledExp.apply(*inputs).requires_grad


def test_a_function_checks_and_frees_what_it_saved():
    x, a = leaf([1.0]), leaf([2.0])
    y = ScaledExp.apply(x, 1, a)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    y = ScaledExp.apply(x, 1, a).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.backward()
    gc.disable()
    try:
        y = ScaledExp.apply(x, 1, a)
        references = [weakref.ref(obj) for obj in (y, y.grad_fn, y.grad_fn.call.expr.ctx)]
        del y
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_function_that_works_in_place(device):
    def through_a_view(x):
        y = x * 1
        DoubledInPlace.apply(y[1:])
        return y

    x = leaf([0.1, 0.2, 0.3], device)
    assert gradcheck(through_a_view, x)
    assert gradgradcheck(lambda x: DoubledInPlace.apply(x * 1), x)
    with pytest.raises(RuntimeError, match="leaf"):
        DoubledInPlace.apply(x)


def test_a_function_that_returns_its_input():
    x = leaf([1.0, 2.0])
    y = function(lambda ctx, x: x, lambda ctx, dy: -dy)(x)
    y[1].backward()
    assert x.is_leaf and x.grad.tolist() == [0, -1]
    with pytest.raises(RuntimeError, match="in place"):
        y.mul_(2)


@pytest.mark.parametrize("materialize", [True, False])
def test_outputs_of_every_kind(materialize):
    class Several(Function):
        @staticmethod
        def forward(x, label="seen"):
            return x * 2, x * 3, x * 4, label

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.mark_non_differentiable(output[2])
            ctx.set_materialize_grads(materialize)
            ctx.save_for_backward(inputs[0] * 0 + 2)

        @staticmethod
        def backward(ctx, *grads):
            arrived.extend(grad if grad is None else grad.item() for grad in grads)
            return grads[0] * ctx.saved_tensors[0], None

    x, arrived = leaf(1.0), []
    used, _, constant, label = Several.apply(x)
    used.backward()
    assert (x.grad.item(), constant.requires_grad, label) == (2, False, "seen")
    assert arrived == ([1, 0, 0, None] if materialize else [1, None, None, None])


def test_a_backward_may_run_autograd_itself():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    def backward(ctx, dy):
        with flow.enable_grad():
            return flow.autograd.grad(ctx.saved_tensors[0].sin(), ctx.saved_tensors, dy)

    assert gradcheck(lambda x: function(forward, backward)(x * 2), leaf([0.3, 0.4]))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, dy: dy, "must return 2 gradients, got 1"),
        (lambda ctx, dy: (dy, dy), "must return None at position 1"),
        (lambda ctx, dy: (1.0, None), "a tensor or None at position 0"),
        (lambda ctx, dy: (dy[:1], None), r"shaped \(2,\), got \(1,\)"),
    ],
)
def test_a_wrong_backward_is_named(backward, message):
    y = function(lambda ctx, x, k: x * k, backward)(leaf([1.0, 2.0]), 2)
    with pytest.raises(RuntimeError, match=f"Mine.backward .*{message}"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda x: (x * 2).backward(), ValueError, r"scalar, got shape \(2,\): call .sum\(\)"),
        (lambda x: x.backward(flow.ones(3)), ValueError, r"output's shape, \(2,\), got \(3,\)"),
        (lambda x: x.detach().sum().backward(), RuntimeError, "the output .* outside no_grad"),
        (lambda x: flow.autograd.grad(x.sum(), [x, x.detach()]), RuntimeError, "input 1 does not"),
        (lambda x: flow.autograd.grad(x.sum(), leaf(1.0)), RuntimeError, "allow_unused=True"),
        (lambda x: x.long().requires_grad_(), ValueError, r"with .float\(\)"),
        (lambda x: (x * 2).requires_grad_(False), ValueError, "an op made this tensor"),
        (lambda x: setattr(x, "grad", 0), ValueError, "or be None, got int"),
        (lambda x: len(x.sum()), TypeError, r"use .item\(\)"),
        (lambda x: function(lambda ctx, x: ctx.save_for_backward(2), None)(x), TypeError, "ctx.k"),
        (lambda x: flow.autocast(flow.bfloat16), TypeError, "device type comes before"),
    ],
)
def test_a_common_mistake_gets_advice(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(leaf([1.0, 2.0]))


def test_once_differentiable():
    x = leaf(3.0)
    y = function(lambda ctx, x: x * 2, once_differentiable(lambda ctx, dy: dy * 2))(x)
    (slope,) = flow.autograd.grad(y * y, x, create_graph=True)
    assert slope.item() == 24
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.backward()


@pytest.mark.parametrize("cast_inputs", [None, flow.float32])
def test_custom_fwd_and_bwd_repeat_autocast(cast_inputs):
    @flow.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
    def forward(ctx, x):
        return x @ x

    @flow.amp.custom_bwd(device_type="cpu")
    def backward(ctx, dy):
        seen.append(flow.is_autocast_enabled("cpu"))
        return dy

    seen = []
    with flow.autocast("cpu"):
        y = function(forward, backward)(flow.ones(2, 2, dtype=flow.bfloat16, requires_grad=True))
    y.sum().backward()
    assert (y.dtype, seen) == (cast_inputs or flow.bfloat16, [cast_inputs is None])


def test_hooks_and_retained_gradients(device):
    x, seen = leaf([1.0, 2.0], device), []
    y = x * 3
    y.retain_grad()
    y.register_hook(lambda grad: grad * 2)
    handle = x.register_hook(seen.append)
    (y + y).sum().backward(retain_graph=True)
    handle.remove()
    y.sum().backward()
    assert y.retains_grad and not x.retains_grad
    assert (y.grad.tolist(), x.grad.tolist()) == ([6, 6], [18, 18])
    assert [grad.tolist() for grad in seen] == [[12, 12]]
    with pytest.raises(RuntimeError, match="does not require grad"):
        x.detach().register_hook(print)
    x.register_hook(lambda grad: grad[:1])
    with pytest.raises(RuntimeError, match="a hook must return"):
        x.sum().backward()


def test_gradcheck_finds_a_wrong_gradient():
    x = leaf([1.0, 2.0])
    wrong = function(lambda ctx, x: x * x, lambda ctx, dy: dy * 2)
    with pytest.raises(GradcheckError, match="output element 1 by input element 1"):
        gradcheck(wrong, x)
    assert not gradcheck(lambda x: x.detach() * 2, x, raise_exception=False)
    assert not gradcheck(lambda x: (x * 0).sqrt(), x, raise_exception=False)
    assert gradcheck(lambda _: x.exp(), x)
    assert x.tolist() == [1, 2] and x.grad is None


def test_anomaly_mode_names_the_op_and_the_line(device):
    x = leaf([0.0, 1.0], device)
    with detect_anomaly():
        root = x.sqrt()  # the culprit
        with pytest.raises(RuntimeError, match=r"(?s)backward of sqrt.*autograd.py.*the culprit"):
            (root * 0).sum().backward()
        with pytest.raises(RuntimeError, match=r"(?s)^log gave nan.*\(x - 1\).log\(\)"):
            (x - 1).log()
        assert math.isnan((flow.full((1,), math.nan, device=device) + 1).item())
        flow.empty(1000, device=device)
    assert not flow.autograd.is_anomaly_enabled()
    assert math.isnan((x - 1).log()[0].item())


def test_anomaly_mode_as_a_switch():
    flow.autograd.set_detect_anomaly(True)
    try:
        with flow.autograd.set_detect_anomaly(False):
            assert not flow.autograd.is_anomaly_enabled()
        assert flow.autograd.is_anomaly_enabled()
    finally:
        flow.autograd.set_detect_anomaly(False)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_functions_and_hooks_are_traced(backward_inside, device):
    reverse = function(lambda ctx, x: x.view(x.shape), lambda ctx, dy: -dy)

    def loss(x, a):
        y = DoubledInPlace.apply(ScaledExp.apply(flow.nn.functional.silu(x) * x, 0.5, a) / 9)
        y.register_hook(lambda grad: grad * 3)
        return reverse(y).sum()

    def gradients(function, *inputs):
        return flow.autograd.grad(function(*inputs), inputs)

    compiled = flow.compile(gradients if backward_inside else loss)
    for first in (0.1, -0.7):
        inputs = leaf([first, 0.2], device), leaf([2.0, 3.0], device)
        actual = compiled(loss, *inputs) if backward_inside else gradients(compiled, *inputs)
        for grad, expected in zip(actual, gradients(loss, *inputs), strict=True):
            assert grad.tolist() == pytest.approx(expected.tolist(), rel=1e-12)
