"""The pass is for GPUs, but any device gives the same numbers with it."""

import pytest
from graphs import program_of
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow.lazy.passes import padded_rows
from miniflow.nn import functional as F

# name: (whether the product's result can be padded, what reads it)
READERS = {
    "loss": (True, lambda y, w: F.cross_entropy(y.view(-1, 67), y.new_ones(12, dtype=flow.long))),
    "gated": (True, lambda y, w: (F.silu(y) * y.cos()) @ w),
    "dropped": (True, lambda y, w: F.dropout(y, 0.5) @ w),
    "transposed": (True, lambda y, w: y.mT @ y),
    "sliced": (True, lambda y, w: y[1:, ::2, 3:60:2].softmax(-1) + y[1, 1, 2]),
    "joined": (True, lambda y, w: flow.cat([y.sin(), y[..., :2]], -1) @ flow.cat([w, w[:2]])),
    "summed": (True, lambda y, w: y.sum(0) @ w + F.layer_norm(y, [67]) @ w),
    "across rows": (False, lambda y, w: y.view(4, 201).softmax(-1)),
    "written": (False, lambda y, w: (y[0].zero_(), y @ w)[1]),
}


@pytest.mark.parametrize("name", READERS)
def test_padding_changes_no_result(name, device, monkeypatch):
    monkeypatch.setattr(padded_rows, "DEVICES", ("cpu", "cuda"))
    is_padded, read = READERS[name]
    shapes = (3, 4, 16), (67, 16), (67,)
    operands = [(0.3 * flow.randn(s, device=device)).bfloat16().requires_grad_() for s in shapes]

    def step(x, weight, bias):
        y = read(F.linear(x, weight, bias), weight)
        return y, *flow.autograd.grad(y.float().square().sum(), [x, weight, bias])

    graphs, results = [flow.nn.Graph.trace(step) for _ in range(2)], []
    graphs[1].config.enable_passes("padded_rows", mode=False)
    for graph in graphs:
        flow.manual_seed(0)
        results.append(graph(*operands))
    for found, expected in zip(*results, strict=True):
        assert_close(found, to_numpy(expected), "bfloat16")
    product = next(
        each for each in program_of(graphs[0]).instructions if each.expr.name.startswith("linear")
    )
    assert product.outputs[0].meta.strides[-2] == (72 if is_padded else 67)
