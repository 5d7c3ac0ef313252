"""`extension.formula`: a plain elementwise function as one op."""

import collections
import random
import types

import numpy as np
import pytest
from absent_gpus import CUDA, TARGETS, compile_all, on_gpu
from graphs import op_names
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import extension
from miniflow.core.call import make_plan, prepare
from miniflow.core.modes import switched
from miniflow.nn import functional as F

DTYPES = [flow.float64, flow.float32, flow.bfloat16, flow.float16]


@extension.formula
def logit_cap(x, cap=30.0):
    """Keeps x between -cap and cap."""
    return cap * flow.tanh(x / cap)


def leaf(*shape, device="cpu", dtype=flow.float32):
    return flow.randn(shape, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cap", [2.5, 3, "tensor"])
def test_values_and_gradients(device, dtype, cap):
    x = leaf(6, 7, device=device, dtype=dtype)
    if cap == "tensor":
        cap = (flow.rand(6, device=device) + 2).to(dtype).requires_grad_()
    extension.check(logit_cap, x.t()[::2], cap)
    extension.check(logit_cap, x.t()[:0], cap)
    assert logit_cap(x.t(), cap).dtype is dtype


def test_it_is_one_kernel_each_way_whatever_the_number(device):
    x, dy = leaf(5, 6, device=device), flow.ones(5, 6, device=device)
    logit_cap(x, 1.0)
    with flow.profiler.profile() as profile:
        for cap in (2.0, 3.0):
            flow.autograd.grad(logit_cap(x, cap), x, dy)
    runs = [(event.name, len(event.kernels)) for event in profile.events()]
    assert runs == [("logit_cap", 1), ("logit_cap_grad", 1)] * 2


def test_second_derivatives():
    assert flow.autograd.gradgradcheck(lambda x: logit_cap(x, 2.0), leaf(4, dtype=flow.float64))


def test_a_graph_fuses_it_into_anchors(device):
    x, w = leaf(64, 32, device=device), leaf(256, 32, device=device)
    targets = flow.randint(256, (64,), device=device)

    def loss(x, w):
        return F.cross_entropy(logit_cap(F.linear(x, w), 5.0), targets)

    graph = flow.nn.Graph.trace(loss)
    assert_close(graph(x, w), to_numpy(loss(x, w)))
    assert any(name.startswith("logit_cap+cross_entropy") for name in op_names(graph))
    product = flow.nn.Graph.trace(lambda x, w: logit_cap(F.linear(x, w)))
    assert_close(product(x, w), to_numpy(logit_cap(F.linear(x, w))))
    assert device == "cuda" or op_names(product) == ["linear+logit_cap"]


def test_masks_several_results_absent_operands_and_settings(device):
    @extension.formula
    def gated(x, mask, bias=None, *, kind="gelu"):
        x = x if bias is None else x + bias
        y = F.gelu(x) if kind == "gelu" else F.relu(x) ** 2
        return y.masked_fill(mask, -1.0), x > 0

    x, bias = leaf(3, 4, device=device), leaf(4, device=device)
    mask = flow.rand(3, 1, device=device) < 0.5
    extension.check(gated, x, mask)
    extension.check(gated, x, mask, bias)
    y, is_positive = gated(x, bias=bias, mask=mask, kind="squared")
    assert_close(y, to_numpy((F.relu(x + bias) ** 2).masked_fill(mask, -1.0)))
    assert flow.equal(is_positive, x + bias > 0)


def test_integers_stay_exact():
    ids = flow.tensor([2**40 + 1, 7])
    assert extension.formula(lambda x, n: x % n + n // 2)(ids, 10).tolist() == [12, 12]
    third = extension.formula(lambda x, n: x * (1 / n))(flow.ones(1, dtype=flow.float64), 3)
    assert third.item() == 1 / 3


def test_16_bits_are_rounded_once():
    x = flow.tensor([1.0], dtype=flow.bfloat16)
    assert extension.formula(lambda x, small: (x + small) - x)(x, 2**-12).item() == 2**-12
    assert extension.formula(lambda x: (x.float() + 2**-12).to(x.dtype) - x)(x).item() == 0
    lowest = extension.formula(lambda x: x.masked_fill(x > 0, flow.finfo(x.dtype).min))
    assert lowest(x.half()).item() == -65504


@pytest.mark.parametrize("seed", range(20))
def test_random_functions_equal_their_plain_selves(seed):
    draw = random.Random(seed)
    steps = [
        lambda a, b: a * b - 0.5,
        lambda a, b: flow.where(a > b, a, 2 * b),
        lambda a, b: flow.maximum(a, b).sin(),
        lambda a, b: F.silu(a) + b.clamp(-1, 1),
        lambda a, b: F.softplus(a) / (1 + b.square()),
        lambda a, b: flow.lerp(a, b, 0.25).abs().add_(1).log(),
        lambda a, b: flow.zeros_like(a) + F.leaky_relu(b, 0.1),
    ]
    length = draw.randint(1, 6)  # a longer function could exceed the limit on a formula's size
    program = [(draw.choice(steps), draw.randrange(i + 2), -1) for i in range(length)]

    def plain(x, y):
        values = [x + y, x * y]
        for step, a, b in program:
            values.append(step(values[a], values[b]))
        return values[-1]

    shapes = draw.choice([[(3, 5), (3, 5)], [(3, 1), (5,)], [(), (4,)]])
    extension.check(extension.formula(plain), *(leaf(*x, dtype=flow.float64) for x in shapes))
    halves = [leaf(*shape, dtype=flow.bfloat16) for shape in shapes]
    exact = plain(*(x.double() for x in halves))
    assert_close(extension.formula(plain)(*halves), to_numpy(exact), "bfloat16")


@pytest.mark.parametrize("mode", [lambda f: f, flow.compile, flow.nn.Graph.trace])
def test_a_change_in_an_outside_number_is_seen(mode):
    config = types.SimpleNamespace(scale=2.0)
    scaled = extension.formula(lambda x: x * config.scale + 1)
    call, x = mode(lambda x: scaled(x)), flow.ones(1)
    assert scaled(x).item() == 3
    for config.scale in (2.0, 2.0, 5.0, 5.0, 2.0):
        assert call(x).item() == config.scale + 1


def test_a_change_in_an_outside_array_is_seen():
    scales = np.ones(1)
    scaled = extension.formula(lambda x: x * scales[0] + 1)
    for scales[0] in (2, 2, 5):
        assert scaled(flow.ones(1)).item() == scales[0] + 1


@pytest.mark.parametrize("cap", [np.float32(2), np.float64(2), np.int64(2)])
def test_numpy_scalars_are_numbers(cap):
    x = flow.randn(5)
    assert flow.equal(logit_cap(x, cap), logit_cap(x, 2.0))


def test_results_keep_their_tuple():
    Pair = collections.namedtuple("Pair", "double successor")
    x = flow.tensor([3.0])
    assert extension.formula(lambda x: Pair(2 * x, x + 1))(x).successor.item() == 4
    alone = extension.formula(lambda x: (2 * x,))(x)
    assert type(alone) is tuple and alone[0].item() == 6


class Reversed(flow.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, dy: -dy)


OUTSIDE, LOG, SEEN = flow.ones(3), {}, set()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, n: x / x.sum(), "sum is not elementwise"),
        (lambda x, n: x + x[:1], "takes a view"),
        (lambda x, n: x * OUTSIDE, "tensor from outside"),
        (lambda x, n: x + flow.arange(3), "pass what arange makes"),
        (lambda x, n: F.dropout(x, 0.5), "pass what dropout makes"),
        (lambda x, n: x.add_(1), "must not change an operand|leaf"),
        (lambda x, n: x if n > 0 else -x, "needs an operand's value"),
        (lambda x, n: x + (x.round() - x).detach(), "cannot use detach"),
        (lambda x, n: (x * 2).detach(), "cannot use detach"),
        (lambda x, n: x.detach().double() * x, "cannot use detach"),
        (lambda x, n: Reversed.apply(x), "cannot use detach"),
        (lambda x, n: n * 2, "broadcast shape"),
        (lambda x, n: [x], "must return tensors, got list"),
        (lambda x, n: x * random.random(), "pass the random number as an operand"),
        (lambda x, n: x * np.random.rand(), "pass the random number as an operand"),
        (lambda x, n: SEEN.add(1) or x * 2, "must not change .*SEEN"),
        (lambda x, n: LOG.setdefault("x", x * 2), "must not assign"),
    ],
)
def test_what_is_no_formula_is_refused(function, message):
    with pytest.raises(RuntimeError, match=message):
        extension.formula(function)(flow.ones(3), 2.0)
    assert not LOG and not SEEN


def test_the_limits_are_refused_before_anything_runs():
    @extension.formula
    def chain(*xs, length):
        y = xs[0]
        for i in range(length):
            y = y.sin() * xs[i % len(xs)]
        return y

    for count, length in ((9, 9), (1, 28)):
        operands = [leaf(3) for _ in range(count)]
        found = flow.autograd.grad(chain(*operands, length=length).sum(), operands)
        expected = flow.autograd.grad(chain.__wrapped__(*operands, length=length).sum(), operands)
        flow.testing.assert_close(found, expected)
    for count, length, message in ((10, 10, "11 operands"), (1, 30, "long"), (1, 500, "long")):
        with pytest.raises(flow.ArgumentError, match=message):
            chain(*[leaf(3)] * count, length=length)


def test_bad_operands():
    with pytest.raises(TypeError, match="logit_cap: expected a tensor or a number, got str"):
        logit_cap(flow.ones(1), "30")
    with pytest.raises(TypeError, match="the setting weights must be hashable, got list"):
        extension.formula(lambda x, *, weights: x * weights[0])(flow.ones(1), weights=[1])
    with pytest.raises(flow.ArgumentError, match="logit_cap: expected a tensor among"):
        logit_cap(1.0)
    with pytest.raises(flow.ArgumentError, match=r"logit_cap: .*broadcast"):
        logit_cap(flow.ones(2), flow.ones(3))


def test_it_is_listed_with_its_docstring():
    (op,) = (op for op in extension.ops() if op.name == "logit_cap" and "test_" in op.source)
    assert "between -cap and cap" in op.description and op.gradient == "from formula"


@pytest.mark.kernels
@pytest.mark.parametrize("target", TARGETS)
def test_its_cuda_kernels_compile(target):
    x, calls = leaf(8, 64, dtype=flow.bfloat16), []
    with switched(observers=(lambda call, *_: calls.append(call),)):
        y = logit_cap(x, 30.0)
        y.backward(y.detach())
    calls = [call for call in calls if call.expr.name.startswith("logit_cap")]
    assert len(calls) == 2
    for call in calls:
        call = prepare(call.expr, (), *map(on_gpu, call.operands))[0]
        plan = make_plan(call.expr, call.operands, call.outputs, CUDA, TARGETS[target])
        compile_all([step.kernel for step in plan.steps], TARGETS[target])
