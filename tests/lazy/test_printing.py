"""`print(graph)`."""

import re

import miniflow as flow
from miniflow import nn


class Step(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.AdamW(model.parameters()))

    def build(self, x):
        loss = self.model(x).square().mean()
        loss.backward()
        return loss


def test_state_has_its_name_and_absent_operands_are_left_out(device):
    step = Step(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2, bias=False)).to(device))
    step(flow.ones(3, 4, device=device))
    text = str(step)
    assert all(name in text for name in ("arg0:float32[3,4]", "model.2.weight.exp_avg_sq"))
    assert not re.search(r"None\)|=None|tensor\d", text)


def test_a_program_with_views_writes_and_formulas():
    model = nn.Module()
    model.register_buffer("total", flow.zeros(2))

    def run(x):
        y = x.cumsum(1)
        model.total.addcmul_(y[:, 1], y[:, 2], value=2)
        return y.t()

    (graph := nn.Graph.trace(run))(flow.ones(2, 3))
    assert str(graph).splitlines()[1:-1] == [
        "  %0:float32[2,3] = cumsum(arg0:float32[2,3], kind='sum', axis=1, dtype=float32)",
        "  model.total = addcmul_(model.total:float32[2], model.total, %0[1:]:float32[2]/[3],",
        "          %0[2:]:float32[2]/[3], 2)",
        "      # for each element of [2]",
        "      x0, x1, x2, x3 = model.total, %0[1:], %0[2:], 2",
        "      model.total = x0 + float32(x3) * x1 * x2",
        "  return %0:float32[3,2]/[1,3]",
    ]


def test_a_product_shows_its_epilogue():
    layer = nn.Linear(32, 256)
    (graph := nn.Graph.trace(lambda x: (layer(x) * 2).tanh()))(flow.ones(64, 32))
    assert "inner0 = linear(arg0, layer.weight, layer.bias)" in str(graph)
    assert "%0 = tanh(x0 * float32(x1))" in str(graph)
