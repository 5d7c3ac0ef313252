"""Graph.report: what the page says, and that writing it changes nothing."""

import gc
import random
import re
import subprocess
import sys
import weakref
from html.parser import HTMLParser

import numpy as np
import pytest
from graphs import Training, op_names

import miniflow as flow
from miniflow import nn
from miniflow.cli import main
from miniflow.nn import functional as F

pytest.importorskip("pygraphviz", reason="needs the report extra", exc_type=ImportError)

from miniflow.primitives.formula.expr import apply, load, where
from miniflow.primitives.formula.printing import spelled
from miniflow.tools.report.folding import Fold, Item, find_folds, shown_as


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def all(self):
        inner = [child.all() for child in self.children if isinstance(child, Element)]
        return [self, *(element for each in inner for element in each)]

    def find(self, name):
        """By tag, id or class."""
        return [e for e in self.all() if name in e.names]

    @property
    def names(self):
        return [self.tag, self.attributes.get("id"), *self.attributes.get("class", "").split()]

    @property
    def text(self):
        return "".join(x if isinstance(x, str) else x.text for x in self.children)


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, attributes))
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def read(path):
    parser = Parser()
    parser.feed(path.read_text("utf-8"))
    (page,) = parser.open
    return page


@pytest.fixture
def report(tmp_path):
    def write(graph, *args):
        graph.report(tmp_path / "graph.html", *args)
        return read(tmp_path / "graph.html")

    return write


def stage(page, title):
    return next(each for each in page.find("section") if each.find("h2")[0].text == title)


def boxes(part, mark="op"):
    """The ops' names, each as often as its box stands for it."""
    found = [e for e in part.find(mark) if "data-copies" in e.attributes]
    return [e.find("text")[0].text for e in found for _ in range(int(e.attributes["data-copies"]))]


def table_rows(table):
    return [
        [" ".join(cell.text.split()) for cell in row.find("td")] for row in table.find("tr")[1:]
    ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.norm = nn.Linear(16, 48), nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        q, k, v = (t.view(2, 4, 2, 8).transpose(1, 2) for t in self.qkv(x).split(16, -1))
        y = ((q @ k.transpose(2, 3)) * 0.3).softmax(-1) @ v
        h = self.up(y.transpose(1, 2).reshape(2, 4, 16))
        return self.norm(x + F.dropout(h * h.sigmoid(), 0.1))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))

    def forward(self, x):
        return (self.blocks(x.cumsum(1).cumsum(1)).tanh() * 3).exp().mean()


def training(layers=1, device="cpu"):
    model = Model(layers).to(device)
    optimizer = flow.optim.AdamW(model.parameters())
    scheduler = flow.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return Training(model, optimizer, scheduler), flow.randn(2, 4, 16, device=device)


def test_the_page_of_twelve_layers(report, device):
    graph, x = training(12, device)
    graph(x)
    page = report(graph)

    attention = stage(page, "attention")
    assert boxes(attention, "removed") == [
        name for name in ("matmul", "mul", "softmax", "matmul") for _ in range(12)
    ]
    assert boxes(attention, "added").count("attention") == 12
    assert attention.find("fold")[0].text.split()[1:] == ["12", "model.blocks.0", "…", "11"]

    (program,) = page.find("program")
    assert len(program.find("op")) < len(op_names(graph)) / 3
    for drawn, replayed in zip(sorted(boxes(program)), sorted(op_names(graph)), strict=True):
        assert replayed.startswith(drawn.removesuffix("…"))

    fused, apart = map(table_rows, page.find("fusion")[0].find("table"))
    parts = "matmul mul softmax matmul copy"  # it also writes its result transposed
    assert ["attention", "12", "forward", parts, "attention, copies"] in fused
    assert any(row[0] == "silu+dropout+add+layer_norm" and "fusion" in row[-1] for row in fused)
    assert "it has kernels of its own" in [row[-1] for row in apart]

    kernel = next(each for each in page.find("kernel") if "tanh+mul+exp" in each.text)
    formula, source = kernel.find("pre")
    assert re.search(r"exp\(t\d+ \* ", formula.text)
    assert "__global__" in source.text and "op_tanh<float>" in source.text

    anchor = next(each for each in page.find("kernel") if "dropout+add+layer_norm" in each.text)
    assert all(word in anchor.find("pre")[0].text for word in ("silu(", "uniform(", "row_sum("))

    card = next(each for each in page.find("template") if "blocks.0.qkv.weight" in each.text)
    assert "self.qkv(x).split(16, -1)" in card.text
    check_arena(page, graph)
    check_needs_nothing_else(page)


def test_the_page_says_why_a_formula_stayed_apart(report):
    graph = nn.Graph.trace(lambda x: x.tanh() @ x)
    graph(flow.randn(4, 4))
    apart = table_rows(report(graph).find("fusion")[0].find("table")[-1])
    assert "its first reader, matmul, has no formula" in [row[-1] for row in apart]


def check_arena(page, graph):
    step = graph._function.executables[0][1]
    drawn = [rect for rect in page.find("arena")[0].find("rect") if rect.find("title")]
    assert {"forward", "saved", "backward"} <= {rect.attributes["class"] for rect in drawn}
    across, up = 1000 / len(op_names(graph)), 480 / step.arena_bytes
    corners = [[float(rect.attributes[key]) for key in "xy"] for rect in drawn]
    blocks = step.schedule.blocks.distinct()
    expected = [[b.first * across, 480 - (b.offset + b.nbytes) * up] for b in blocks]
    np.testing.assert_allclose(corners, expected, atol=0.01)


@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_report_leaves_training_as_it_would_have_gone(report, device, calls_before):
    def run(reports):
        flow.manual_seed(0)
        graph, x = training(device=device)
        graph.set_grad_scaler(flow.amp.GradScaler(growth_interval=1))
        losses = [graph(x).item() for _ in range(calls_before)]
        if reports:
            report(graph, x)
            assert len(graph._optimizers[0][0].state) == 6 * calls_before
            assert len(graph._function.executables) == calls_before
        losses += [graph(x).item() for _ in range(2)]
        assert len(graph._function.executables) == 1
        return losses, graph._grad_scaler.get_scale(), flow.get_rng_state().tolist()

    assert run(reports=True) == run(reports=False)


@pytest.mark.filterwarnings("ignore:.*changed while")
def test_what_the_python_code_does_while_traced_is_taken_back(report):
    class Restless(nn.Linear):
        def __init__(self):
            super().__init__(3, 3)
            self.calls, self.log, self.last, self.norm = 0, [], None, nn.BatchNorm1d(3)

        def forward(self, x):
            flow.manual_seed(5)
            self.calls += 1
            self.log.append(random.random() + np.random.rand())
            self.last = self.norm(super().forward(x))
            return self.last.sum()

    def state():
        randoms = flow.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        tensors = {name: x.tolist() for name, x in model.state_dict().items()}
        return repr(randoms), tensors, model.calls, list(model.log), model.last, model.weight.grad

    model = Restless()
    x = flow.randn(4, 3, requires_grad=True)
    pending, before = (x @ model.weight).sum(), state()
    report(Training(model, flow.optim.SGD(model.parameters(), 0.1)), x)
    assert state() == before
    pending.backward()  # which refuses a weight that was written since
    assert x.grad.tolist() == [model.weight.sum(1).tolist()] * 4


def test_names_from_the_model_stay_text(report):
    name = "</script><img src=x onerror=alert(1)>\"'&{{7*7}}\\Né"
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    model[name].register_buffer(name, flow.ones(2))

    def build(x):
        return model[name](x) * getattr(model[name], name)  # <b id="code">

    build.__name__ = name
    page = report(nn.Graph.trace(build), flow.ones(2))
    assert page.find("h1")[0].text == name
    cards = "".join(card.text for card in page.find("template"))
    assert f"model.{name}.{name}" in cards and '<b id="code">' in cards
    assert not page.find("img") and not any(each.attributes for each in page.find("b"))
    assert len(page.find("script")) == 1
    assert not any(key.startswith("on") for element in page.all() for key in element.attributes)


def check_needs_nothing_else(page):
    ids = {element.attributes.get("id") for element in page.all()}
    for element in page.all():
        assert "src" not in element.attributes
        if link := element.attributes.get("href"):
            assert link[0] == "#" and link[1:] in ids
        if card := element.attributes.get("data-card"):
            assert f"card-{card}" in ids
    assert "://" not in page.text and "@import" not in page.text


def test_it_shows_the_last_call_and_keeps_none_of_its_tensors(report):
    graph = nn.Graph.trace(lambda batch, *, scale: batch["x"].sin() * scale)
    for length in (5, 7, 5):
        x = flow.ones(length)
        graph({"x": x}, scale=2.5)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    (program,) = report(graph).find("program")
    assert "float32[5]" in program.text and "float32[7]" not in program.text


def test_passes_that_are_off_and_graphs_without_ops(report):
    graph = nn.Graph.trace(lambda x: x.sin().cos())
    graph.config.enable_passes("elementwise_fusion", "dead_code", mode=False)
    page = report(graph, flow.ones(2))
    assert "Turned off: dead_code elementwise_fusion" in " ".join(page.text.split())
    assert "elementwise_fusion is off" in page.find("fusion")[0].text
    assert boxes(report(nn.Graph.trace(lambda x: x.t()), flow.ones(2, 2))) == []


def test_accumulated_and_checkpointed_layers_fold_twice_over(report):
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(6)))
    model = nn.Module()
    model.layers = layers
    model.forward = lambda x: flow.utils.checkpoint.checkpoint(layers, x).sum()
    graph = Training(model, flow.optim.RMSprop(model.parameters()))
    graph.config.set_gradient_accumulation_steps(3)
    graph(flow.ones(6, 4))
    page = report(graph)
    (program,) = page.find("program")
    assert len(boxes(program)) == len(op_names(graph))
    assert max(int(box.attributes.get("data-copies", 1)) for box in program.find("op")) >= 15
    assert "linear" in boxes(stage(page, "recomputation"), "added")


def test_an_op_that_a_pattern_makes_and_replaces_again_is_not_shown(report):
    norm = nn.BatchNorm1d(3)
    page = report(nn.Graph.trace(lambda x: (norm(x) + x).relu()), flow.ones(2, 3))
    assert boxes(stage(page, "batch_norm"), "added") == ["batch_norm"]
    assert "batch_norm add relu" in " ".join(page.find("fusion")[0].text.split())


def test_mistakes_leave_the_file_alone(tmp_path):
    path = tmp_path / "graph.html"
    path.write_text("earlier")
    graph = nn.Graph.trace(lambda x: x * x.item())
    with pytest.raises(ValueError, match="first, or pass its arguments"):
        graph.report(path)
    with pytest.raises(flow.TracingError, match="item"):
        graph.report(path, flow.ones(()))
    with pytest.raises(flow.TracingError, match="while a graph is traced"):
        nn.Graph.trace(lambda x: graph.report(path, x))(flow.ones(()))
    assert path.read_text() == "earlier"


def test_the_extra_is_named_when_missing_and_otherwise_never_loaded(tmp_path):
    script = """if True:
        import sys, miniflow as flow
        graph = flow.nn.Graph.trace(flow.sin)
        graph(flow.ones(2))
        assert not {"miniflow.tools.report", "pygraphviz", "jinja2"} & set(sys.modules)
        sys.modules["pygraphviz"] = None
        graph.report(sys.argv[1])
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "a"], capture_output=True)
    assert re.search(rb"ImportError: a report needs pygraphviz .*: install the report", done.stderr)


def test_the_command_writes_one(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # the plot takes long
    (text := tmp_path / "text.txt").write_text("to be or not to be " * 50)
    sizes = ["--layers", "1", "--width", "16", "--heads", "1", "--context", "4", "--steps", "1"]
    try:
        assert not main(["train", "--text", str(text), "--out", str(tmp_path), "--report", *sizes])
    finally:
        flow.use_deterministic_algorithms(False)
    assert "adam_update" in boxes(read(tmp_path / "graph.html").find("program")[0])


def chain(looks):
    return [Item(look, [position - 1], 0) for position, look in enumerate(looks)]


def test_folds_hide_only_what_they_show():
    assert find_folds(chain("xabcabcabcy")) == [Fold(1, 3, 3)]
    rewired = chain("abcabcabcabc")
    rewired[11] = Item("c", [9], 0)
    assert find_folds(rewired) == [Fold(0, 3, 3)]
    generator = random.Random(0)
    for _ in range(100):
        looks = ""
        for _ in range(5):
            looks = (looks + generator.choice("abc")) * generator.randint(1, 3)
        folds = find_folds(chain(looks))
        assert "".join(looks[shown_as(i, folds)[0]] for i in range(len(looks))) == looks


def test_a_formula_is_spelled_with_its_grouping():
    a, b = load(3, flow.float32), load(5, flow.float32)
    shared = apply("exp", a - (b - a))
    assert spelled([(shared + 1) * shared, where((a < b).eq(0), a, 2)]).splitlines() == [
        "t0 = exp(x0 - (x1 - x0))",
        "y2 = (t0 + 1.0) * t0",
        "y3 = where((x0 < x1) == 0.0, x0, 2.0)",
    ]


def test_a_notebook_shows_the_page_in_a_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compiled = flow.compile(lambda x: x.sin() * 2)
    compiled(flow.ones(3))
    frame = compiled.report()._repr_html_()
    assert frame.startswith("<iframe") and frame.count("<") == 2 and "sin+mul" in frame
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="expected a path"):
        compiled.report(flow.ones(3))
