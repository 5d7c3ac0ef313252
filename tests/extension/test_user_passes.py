"""`extension.compiler_pass`, and the view of the program that it gets."""

import pytest
from graphs import op_names
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import extension
from miniflow.lazy.pipeline import USER_PASSES


@pytest.fixture(autouse=True)
def no_pass_stays():
    yield
    USER_PASSES.clear()


def drop_double_negation(program):
    """Replaces -(-x) by x."""
    for instruction in program.instructions:
        if instruction.name == "neg":
            for x in instruction.operands[0].made_by("neg"):
                program.replace(instruction.results[0], x.tensor())


def multiply_by_reciprocal(program):
    for instruction in reversed(program.instructions):  # any order will do
        if instruction.name == "div" and instruction.operands[1].number:
            x, divisor = instruction.operands
            program.replace(instruction.results[0], x.tensor() * (1 / divisor.number))


def unfused(function):
    graph = flow.nn.Graph.trace(function)
    graph.config.enable_passes("elementwise_fusion", mode=False)
    return graph


def test_a_pass_rewrites_forward_and_backward(device):
    extension.compiler_pass(drop_double_negation)
    extension.compiler_pass(multiply_by_reciprocal)

    def step(x):
        y = x.sin().neg().neg().neg().neg().cos() / 4
        return y.detach(), *flow.autograd.grad(y.sum(), x)

    graph, x = unfused(step), flow.randn(3, 4, device=device, requires_grad=True)
    for found, expected in zip(graph(x), step(x), strict=True):
        assert_close(found, to_numpy(expected))
    assert not {"neg", "div"} & set(op_names(graph))
    graph.config.enable_passes("drop_double_negation", mode=False)
    graph(x)
    assert op_names(graph).count("neg") == 8


def test_a_replaced_result_stays_apart_from_what_is_written(device):
    extension.compiler_pass(drop_double_negation)

    def step(state, x):
        before, y = state.neg().neg(), x.exp()
        old, turned = y.neg().neg(), y.t().neg().neg()
        state.add_(1)
        y[0] = 0
        old[1] = 7
        return before, y, old, turned.t()

    x = flow.randn(2, 3, device=device)
    for found, expected in zip(unfused(step)(x.clone(), x), step(x.clone(), x), strict=True):
        assert_close(found, to_numpy(expected))


def test_the_view_of_the_program():
    seen = {}

    @extension.compiler_pass
    def look(program):
        seen.update({each.name: each for each in program.instructions}, text=str(program))

    x = flow.ones(2, 3, requires_grad=True)
    flow.compile(lambda x: (x * x).sum(1).sin())(x).sum().backward()
    a, b = seen["mul"].operands
    assert a.same_as(b) and a.meta.shape == (2, 3) and not a.made_by("mul")
    assert seen["sum"].attrs["axes"] == (1,) and "mul(arg0" in seen["text"]
    assert seen["sin_grad"].in_backward and not seen["sin"].in_backward


def test_a_pass_replaces_itself_and_can_be_removed():
    calls = []
    for version in (1, 2):

        @extension.compiler_pass
        def count(program, version=version):
            calls.append(version)

    flow.compile(flow.sin)(flow.ones(2))
    extension.remove_pass(count)
    flow.compile(flow.sin)(flow.ones(2))
    assert calls == [2]
    with pytest.raises(ValueError, match="not a pass in use"):
        extension.remove_pass(count)


def test_the_report_shows_it():
    pytest.importorskip("pygraphviz")
    extension.compiler_pass(drop_double_negation)
    report = unfused(lambda x: x.sin().neg().neg()).report(None, flow.ones(2))
    assert "Replaces -(-x) by x." in report._repr_html_()


OUTSIDE = flow.ones(2)


@pytest.mark.parametrize("make", [flow.compile, flow.nn.Graph.trace])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda p, a, b: p.replace(a.results[0], a.operands[0].tensor()[:1]), r"float32\[2\]"),
        (lambda p, a, b: p.replace(a.results[0], a.operands[0]), "expected a tensor"),
        (
            lambda p, a, b: p.replace(a.operands[0], a.results[0].tensor()),
            "instruction's `results`",
        ),
        (lambda p, a, b: p.replace(a.results[0], b.results[0].tensor()), "only earlier values"),
        (lambda p, a, b: p.replace(a.results[0], a.results[0].tensor() * 1), "only earlier values"),
        (lambda p, a, b: p.replace(a.results[0], OUTSIDE + 1), "outside tensors"),
        (lambda p, a, b: p.replace(a.results[0], flow.rand(2)), "randomness"),
        (lambda p, a, b: [a, b], "return None"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_mistakes_are_named(make, mistake, message):
    @extension.compiler_pass
    def mistaken(program):
        return mistake(program, *program.instructions)

    with pytest.raises((ValueError, UserWarning), match=message):
        make(lambda x: x.sin().cos())(flow.ones(2))


def test_a_pass_needs_a_name_of_its_own():
    def copies(program): ...

    for function, message in ((copies, "built-in"), (lambda program: None, "named function")):
        with pytest.raises(ValueError, match=message):
            extension.compiler_pass(function)
