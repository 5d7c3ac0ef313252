"""Ops and patterns defined outside the package, the registry, and `explain`."""

import io
import runpy

import pytest
from absent_gpus import CUDA, TARGETS, compile_all, on_gpu
from graphs import op_names
from harness import assert_close, needs_gpu, to_numpy
from paths import ROOT

import miniflow as flow
from miniflow import extension
from miniflow.base.meta import NUMBER_METAS
from miniflow.core.call import make_plan, prepare
from miniflow.lazy.pipeline import PATTERNS

pytestmark = pytest.mark.filterwarnings("ignore:check did not run the CUDA kernel")


@pytest.fixture(autouse=True)
def own_patterns(monkeypatch):
    monkeypatch.setitem(PATTERNS, "user_patterns", [])


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples" / "squared_relu_mul.py"))


class Scaled(extension.FusedOp):
    """x**power * factor + shift, with an attr, a number, an optional operand and no gradient."""

    power: int

    def infer(self, x, factor, shift):
        return x.new()

    def decompose(self, x, factor, shift):
        return x**self.power * factor + (0 if shift is None else shift)

    def cuda(self, x, factor, shift):
        source = """
        template <class T, int POWER>
        __global__ void scaled(const T* x, Scalar factor, const T* shift, T* y) {
          T value = real_of(factor);
          for (int i = 0; i < POWER; ++i) value *= x[blockIdx.x];
          y[blockIdx.x] = value + (shift ? shift[blockIdx.x] : 0);
        }"""
        return extension.Launch(source, "scaled", [x.dtype, self.power], blocks=x.numel, threads=1)


def leaves(device, count, shape=(5, 6), dtype=flow.float32):
    return [flow.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("dtype", [flow.float64, flow.float32, flow.bfloat16, flow.float16])
def test_the_example_op_on_strided_and_empty_operands(example, device, dtype):
    x, multiplier = leaves(device, 2, (6, 6), dtype)
    extension.check(example["SquaredReluMul"](), x.t()[::2], multiplier[1:4])
    extension.check(example["SquaredReluMul"](), x[:0], multiplier[:0])


def test_attrs_numbers_absent_operands_and_the_default_gradient(device):
    x, shift = leaves(device, 2)
    extension.check(Scaled(3), x, 0.5, shift)
    extension.check(Scaled(power=2), x, -2.0, None)
    wide = x.detach().double()[:1].requires_grad_()
    assert flow.autograd.gradgradcheck(lambda x: Scaled(3)(x, 0.5, None), wide)


def test_a_number_that_changes_between_replays(device):
    x = flow.ones(3, device=device)
    optimizer = flow.optim.SGD([flow.nn.Parameter(x)], lr=0.5)
    graph = flow.nn.Graph.trace(lambda x: Scaled(1)(x, optimizer.param_groups[0]["lr"], None))
    assert graph(x).tolist() == [0.5] * 3
    optimizer.param_groups[0]["lr"] = 0.25
    assert graph(x).tolist() == [0.25] * 3


def test_check_finds_a_wrong_gradient(device):
    class Wrong(Scaled):
        def gradient(self, ctx, dy):
            return dy * ctx.inputs[1]

    with pytest.raises(AssertionError, match="wrong, eager: the gradient of operand 0"):
        extension.check(Wrong(2), *leaves(device, 1), 0.5, None)


def test_check_finds_a_decompose_that_hides_its_slope(device):
    class Hidden(extension.FusedOp):
        def infer(self, x):
            return x.new()

        def decompose(self, x):
            return x * x.detach()

    with pytest.raises(AssertionError, match="finite differences"):
        extension.check(Hidden(), *leaves(device, 1))


@needs_gpu
def test_wrong_cuda_kernels_are_found():
    def variant(old, new):
        class Variant(Scaled):
            def cuda(self, *metas):
                launch = super().cuda(*metas)
                return launch._replace(source=launch.source.replace(old, new))

        return Variant(2)

    (x,) = leaves("cuda", 1)
    with pytest.raises(AssertionError, match="output 0"):
        extension.check(variant("i < POWER", "i <= POWER"), x, 0.5, None)
    with pytest.raises(flow.ArgumentError, match="must take arguments"):
        variant("T* y", "T* y, i64 more")(x, 0.5, None)
    with pytest.raises(RuntimeError, match=r"NVRTC could not compile scaled(.|\n)*\(4\)"):
        variant("T value =", "T value")(x, 0.5, None)
    extension.check(Scaled(2), x, 0.5, None)


def test_check_says_which_kernels_it_did_not_run(example):
    with pytest.warns(UserWarning, match="check did not run the CUDA kernel") as warnings:
        extension.check(example["SquaredReluMul"](), *leaves("cpu", 2))
    named = [str(each.message).split()[8] for each in warnings]
    assert named == ["squared_relu_mul,", "squared_relu_mul_grad,"]


@pytest.mark.kernels
def test_check_compiles_a_kernel_that_it_cannot_run():
    class Prose(Scaled):
        def cuda(self, *metas):
            return extension.Launch("this is not C++", "scaled")

    with pytest.warns(UserWarning, match="The kernel compiles"):
        extension.check(Scaled(2), *leaves("cpu", 1), 0.5, None)
    with pytest.raises(AssertionError, match="prose: NVRTC could not compile"):
        extension.check(Prose(2), *leaves("cpu", 1), 0.5, None)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("backward", "gradient"),
        ("cpu", "formula"),
        ("forward", "decompose"),
        ("gradients", "rename"),
    ],
)
def test_a_method_that_would_be_ignored_is_refused(name, advice):
    with pytest.raises(TypeError, match=f"Mistaken.{name} would never be called: .*{advice}"):
        type("Mistaken", (Scaled,), {name: staticmethod(lambda x: x)})


def test_a_helper_method_may_have_any_name():
    class Helped(Scaled):
        def forward(self, x):
            return x * 2

        def decompose(self, x, factor, shift):
            return self.forward(x)

    assert Helped(1)(flow.ones(1), 1.0, None).item() == 2


def test_a_decompose_must_keep_to_infer_and_never_aliases():
    class Same(extension.FusedOp):
        def infer(self, x):
            return x.new([2])

        def decompose(self, x):
            return x

    x = flow.ones(2)
    Same()(x).zero_()
    assert x.tolist() == [1, 1]
    with pytest.raises(flow.ArgumentError, match=r"same: `infer` promises \[float32\[2\]\]"):
        Same()(flow.ones(3))


@pytest.mark.parametrize(
    ("gate", "matches"),
    [
        (lambda x: x.relu().square(), True),
        (lambda x: flow.relu(x) ** 2, True),
        (lambda x: x.abs().square(), False),
        (lambda x: x.relu().detach().square() + 0 * x, False),
        (lambda x: x[:1].relu().square(), False),
    ],
)
def test_the_example_pattern_and_its_near_misses(example, device, gate, matches, monkeypatch):
    op, seen = example["SquaredReluMul"], []
    gradient = op.gradient
    monkeypatch.setattr(op, "gradient", lambda *args: seen.append(1) or gradient(*args))

    def run(x, multiplier):
        y = multiplier * gate(x)
        return y.detach(), *flow.autograd.grad(y.sin().sum(), [x, multiplier])

    operands, graph = leaves(device, 2), flow.nn.Graph.trace(run)
    for found, expected in zip(graph(*operands), run(*operands), strict=True):
        assert_close(found, to_numpy(expected))
    assert bool(seen) == matches
    assert ("squared_relu_mul_grad" in op_names(graph)) == (matches and device == "cuda")


def test_a_pattern_must_give_an_equal_tensor():
    @extension.pattern
    def shrinks(result):
        return next((x.tensor()[:1] for x in result.made_by("exp")), None)

    with pytest.raises(flow.ArgumentError, match=r"shrinks must give float32\[3\]"):
        flow.nn.Graph.trace(flow.exp)(flow.ones(3))


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x * 1])
def test_a_pattern_cannot_use_the_result_that_it_replaces(use):
    extension.pattern(lambda result: use(result.tensor()))
    with pytest.raises(flow.ArgumentError, match="must not use the result"):
        flow.nn.Graph.trace(flow.exp)(flow.ones(3))


@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("infer", lambda self, x, *_: x.shape, "`infer` must give what"),
        ("gradient", lambda self, ctx, dy: dy, "3 gradients or Nones, got 1"),
        ("gradient", lambda self, ctx, dy: (dy, None, dy.t()), "shaped like operand 2"),
        ("gradient", lambda self, ctx, dy: (0, None, dy), "operand 0.*got int"),
        ("gradient", lambda self, ctx, dy: (dy.mul_(2), None, dy), "must not write to dy"),
    ],
)
def test_mistakes_in_an_op_are_named(method, body, message):
    x, shift = leaves("cpu", 2)
    with pytest.raises(flow.ArgumentError, match=message):
        type("Mistaken", (Scaled,), {method: body})(1)(x, 0.5, shift).backward(flow.ones(5, 6))


def test_a_gradient_that_the_op_keeps_is_not_accumulated_into():
    kept, (x,) = flow.ones(5, 6), leaves("cpu", 1)
    op = type("Keeps", (Scaled,), {"gradient": lambda self, ctx, dy: kept})(1)
    for _ in range(2):
        op(x, 1.0, None).sum().backward()
    assert (kept.max().item(), x.grad.min().item()) == (1, 2)


@pytest.mark.kernels
@pytest.mark.parametrize("target", TARGETS)
def test_kernels_from_strings_compile(example, target):
    half, single = flow.ones(3).bfloat16()._meta, flow.ones(3)._meta
    calls = {
        example["SquaredReluMul"](): [half] * 2,
        example["SquaredReluMulGrad"](): [half] * 3,
        Scaled(2): [single, NUMBER_METAS[float], None],
    }
    for op, metas in calls.items():
        call = prepare(op, (), *map(on_gpu, metas))[0]
        plan = make_plan(op, call.operands, call.outputs, CUDA, TARGETS[target])
        compile_all([step.kernel for step in plan.steps], TARGETS[target])


def test_the_registry_has_every_kind_of_op():
    ops = {op.name: op for op in extension.ops()}
    assert ops["layer_norm"].attrs == ("axes", "centered", "dtype")
    assert ops["fuse_layer_norm_grad"].source == "miniflow/ops/fused/norm.py"
    names = ("attention", "tanh", "eq", "adam_update", "scaled")
    gradients = ["written", "from formula", "none", "none", "from decompose"]
    assert [ops[name].gradient for name in names] == gradients
    assert ops["scaled"].devices == "cuda, cpu (decomposed)" and "view" in ops["permute"].devices
    assert not {"pointwise", "over_rows", "optimizer_update", "fused_op"} & ops.keys()
    assert all((ROOT / op.source).exists() for op in ops.values() if "/" in op.source)


def test_explain_tells_a_calls_way(device):
    layer, x = flow.nn.Linear(11, 13).to(device), flow.randn(17, 11, device=device)

    def told():
        with flow.explain(text := io.StringIO()):
            with flow.autocast(device, flow.float16):  # Turing needs more launches for bfloat16
                y = layer(x)
            y.backward(y.detach())
        return text.getvalue().splitlines()

    make_plan.cache_clear(), prepare.cache_clear()
    first, second = told(), told()
    assert first[0].startswith("Linear.forward > linear, at ") and first[0].endswith("layer(x)")
    assert [line.split()[0] for line in first[1:9]] == (
        ["op", "cast", "cast", "cast", "infer", "plan", "launch", "node"]
    )
    assert "float32[13, 11] -> float16[13, 11]" in first[3]
    assert first[5].endswith("-> float16[17, 13]") and first[8].endswith("saving operand 0")
    assert first[9] == "gradient of linear" and "linear_weight_grad" in first[10]
    assert (first[6], second[6]) == ("  plan   cache miss", "  plan   cache hit")


def test_explain_ends_with_its_block(capsys):
    with pytest.raises(flow.ArgumentError), flow.explain():
        flow.ones(2) + flow.ones(3)
    assert "full" in capsys.readouterr().out
    flow.ones(2)
    assert not capsys.readouterr().out


def test_a_pattern_that_is_defined_again_replaces_itself_and_can_be_removed():
    calls = []
    names = {"__name__": "notebook", "extension": extension, "calls": calls}
    for version in (1, 2):
        exec(f"@extension.pattern\ndef fuse(result): calls.append({version})", names)
    for number in (3, 4):  # these share a name too, and are different patterns
        extension.pattern(lambda result, number=number: calls.append(number))
    flow.compile(flow.sin)(flow.ones(2))
    extension.remove_pattern(names["fuse"])
    flow.compile(flow.sin)(flow.ones(2))
    assert calls == [2, 3, 4, 3, 4]
    with pytest.raises(ValueError, match="not a pattern in use"):
        extension.remove_pattern(names["fuse"])
