"""What shares a kernel in a graph, what backward keeps, and that the numbers stay eager mode's."""

from unittest import mock

import pytest
from graphs import Training, op_names, program_of
from harness import assert_close, dtype_name, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.lazy.passes import copies

F = nn.functional
ROWS, ROW, HEADS, TABLE = (6, 8, 32), (32,), (2, 9, 3, 16), (9, 1, 8)


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return flow.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rotate_neighbours(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return flow.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def head_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def residual(x, skip, w, b):
    return F.layer_norm(skip + F.dropout(F.linear(x, w, b), 0.3), ROW, b)


def capped_loss(logits):
    target = flow.arange(48, device=logits.device) % 33 - 1
    capped = 15 * (logits.view(48, 32) / 15).tanh()
    z_loss = capped.logsumexp(-1).square().mean()
    return F.cross_entropy(capped, target, ignore_index=-1) + 1e-2 * z_loss


def gated_halves(x, bias):
    gate, value = (x + bias).chunk(2, -1)
    return gate.sigmoid() * value


# Each with its operands' shapes.
ONE_KERNEL = {
    "a chain through a sum": (lambda x: (x * x).exp().sum(-1).sqrt(), ROWS),
    "a sum of everything": (lambda x: (x * x).exp().mean().sqrt(), ROWS),
    "a sum down the columns": (lambda x, y: (x * y).sum((0, 1)), ROWS, ROWS),
    "two reductions": (lambda x: (x - x.amax(-1, True)) / x.abs().sum(-1, True), ROWS),
    "a masked softmax": (lambda x, y: F.dropout((x * 0.3 + y).softmax(-1), 0.2), ROWS, (8, 32)),
    "a residual": (
        lambda x, y, w: F.layer_norm(y + F.dropout(x + w, 0.3), ROW, w), ROWS, ROWS, ROW,
    ),
    "a sandwich": (lambda x, y, w: head_norm(y + head_norm(x, w) * w, w), ROWS, ROWS, ROW),
    "a modulated norm": (lambda x, s: head_norm(x) * (1 + s) + s, ROWS, (6, 1, 32)),
    "a group norm": (lambda x, w: F.silu(F.group_norm(x, 2, w, w)), ROWS, (8,)),
    "norm, then rotary": (
        lambda x, c, s: rotate(head_norm(x), c.detach(), s.detach()), HEADS, TABLE, TABLE,
    ),
    "rotary, then norm": (
        lambda x, c, s: head_norm(rotate(x, c.detach(), s.detach())), HEADS, TABLE, TABLE,
    ),
    "neighbours, then norm": (
        lambda x, c, s: head_norm(rotate_neighbours(x, c.detach(), s.detach())),
        HEADS, TABLE, TABLE,
    ),
    "rotary with trained tables": (lambda x, c, s: rotate(x * 2, c, s).tanh(), HEADS, TABLE, TABLE),
    "chunks": (gated_halves, ROWS, ROW),
    "a transpose": (lambda x, y: (x.exp().transpose(0, 1) * y).tanh(), ROWS, (8, 6, 1)),
    "dropout, transposed": (lambda x, y: y + F.dropout(x, 0.5).mT, ROWS, (6, 32, 8)),
    "a concatenation": (lambda x, y: flow.cat([x.sin(), x.cos()], 1) * y, ROWS, (16, 32)),
}  # fmt: skip


def operands_of(shapes, device):
    return [flow.randn(shape, device=device).mul(0.5).requires_grad_() for shape in shapes]


def with_gradients(function, operands):
    y = function(*operands)
    dy = flow.linspace(-1, 2, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, *flow.autograd.grad(y, operands, dy, materialize_grads=True)


def traced_like_eager(function, *operands):
    graph = nn.Graph.trace(function)
    flow.manual_seed(1)
    expected = function(*operands)
    flow.manual_seed(1)
    for actual, wanted in zip(graph(*operands), expected, strict=True):
        assert actual.dtype is wanted.dtype
        assert_close(actual, to_numpy(wanted), dtype_name(wanted))
    return graph


def over_large_values(graph, least):
    """The names of the ops that touch a value of `least` elements or more."""
    return [
        each.expr.name
        for each in program_of(graph).instructions
        if any(
            getattr(x, "meta", None) and x.meta.numel >= least for x in each.operands + each.outputs
        )
    ]


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_forward_is_one_kernel(name, device):
    function, *shapes = ONE_KERNEL[name]
    operands = operands_of(shapes, device)
    graph = traced_like_eager(lambda *xs: [function(*xs)], *(x.detach() for x in operands))
    assert len(over_large_values(graph, operands[0].numel() // 2)) == 1, str(graph)
    traced_like_eager(lambda *xs: with_gradients(function, xs), *operands)


@pytest.mark.parametrize(
    "shape", [(32,), (8, 32), (6, 1, 32), (6, 8, 1), (8, 1), (6, 1, 1), (1, 1, 1), ()], ids=str
)
def test_a_broadcast_operand_has_its_gradient_summed_where_it_is_made(shape, device):
    x, scale = operands_of([ROWS, shape], device)

    def gradients(x, scale, dy):
        return flow.autograd.grad((x * scale).tanh(), [x, scale], dy)

    graph = traced_like_eager(gradients, x, scale, flow.randn(ROWS, device=device))
    assert len(op_names(graph)) == 1, str(graph)


@pytest.mark.parametrize("shape", [(700, 2, 16), (4500, 9, 64), (3, 500, 16), (5, 3, 7)], ids=str)
def test_many_short_sums_go_side_by_side(shape, device):
    x, y = (each.detach() for each in operands_of([shape, shape], device))
    (total,) = nn.Graph.trace(lambda x, y: [(x * y).sum(1)])(x, y)
    assert_close(total, (to_numpy(x) * to_numpy(y)).sum(1), "float32")


def test_the_bias_before_a_residual_norm_is_summed_by_the_norm(device):
    operands = operands_of([ROWS, ROWS, (32, 32), ROW], device)
    names = op_names(traced_like_eager(lambda *xs: with_gradients(residual, xs), *operands))
    (backward,) = [name for name in names if "fuse_layer_norm_grad" in name]
    assert {"dropout_grad", "sum"} <= set(backward.split("+")) and "sum" not in names


def test_a_capped_loss_with_a_z_loss_reads_the_logits_once(device):
    (logits,) = operands_of([ROWS], device)
    graph = traced_like_eager(lambda x: with_gradients(capped_loss, [x]), logits)
    assert len(over_large_values(graph, logits.numel())) == 1, str(graph)


def test_the_printed_graph_shows_the_formulas_on_an_anchor():
    graph = nn.Graph.trace(lambda x, y: (x + y).tanh().softmax(-1))
    graph(flow.randn(ROWS), flow.randn(ROWS))
    assert all(text in str(graph) for text in ("add+tanh+softmax", "tanh(x0 + x1)", "row_sum("))


def test_two_ways_of_pairing_stay_in_kernels_of_their_own(device):
    def turned_twice(x, cos, sin):
        return [rotate(rotate_neighbours(x, cos, sin), cos, sin)]

    operands = (x.detach() for x in operands_of([HEADS, TABLE, TABLE], device))
    graph = traced_like_eager(turned_twice, *operands)
    assert len(over_large_values(graph, 2 * 9 * 3 * 16)) == 2


def test_attention_writes_its_result_in_the_order_that_is_read(device):
    def attend(q, k, v, w):
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return F.linear(y.reshape(2, 3, 9 * 16), w)

    operands = operands_of([HEADS, HEADS, HEADS, (5, 9 * 16)], device)
    graph = traced_like_eager(lambda *xs: with_gradients(attend, xs), *operands)
    assert op_names(graph)[:2] == ["attention", "linear"] and "copy" not in op_names(graph)


def test_parts_go_straight_into_a_concatenation_of_concatenations(device):
    def joined(x, y):
        inner = flow.cat([x.sin(), y.cos()], -1).view(6, -1)
        return [flow.cat([inner, y.flatten(1).exp()], 1)]

    graph = traced_like_eager(joined, *(x.detach() for x in operands_of([ROWS, ROWS], device)))
    assert not {"copy", "cat"} & set(op_names(graph)), str(graph)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 256, bias=False), nn.Linear(256, 16, bias=False)

    def forward(self, x):
        with flow.autocast(x.device.type, flow.bfloat16):
            return self.down(self.up(x).relu().float().square()).float().sum()


def test_backward_keeps_no_value_that_a_cheap_formula_makes(device):
    model = Mlp().to(device)
    graph = Training(model, flow.optim.SGD(model.parameters(), 0.1))
    graph.config.enable_passes("product_fusion", mode=False)
    graph(flow.randn(64, 16, device=device))
    made = [y.meta for each in program_of(graph).instructions for y in each.outputs if y]
    hidden = [meta.dtype for meta in made if meta.numel == 64 * 256]
    assert hidden == [flow.bfloat16] * 4, str(graph)  # before and after the activation, both ways


def test_a_value_that_backward_compares_for_equality_is_kept(device):
    def peak(x, y):
        return with_gradients(lambda a, b: (a * b + a).amax(-1), [x, y])

    traced_like_eager(peak, *operands_of([ROWS, ROWS], device))


class Projections(nn.Module):
    def __init__(self, bias, used=3, widths=(32, 16, 16)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, n, bias=bias) for n in widths)
        self.used = used

    def forward(self, x):
        with flow.autocast("cuda", flow.bfloat16):
            results = [layer(x) for layer in self.layers]
        return sum(y.float().sin().mean() for y in results[: self.used])


def trained(model, x, disabled=()):
    graph = Training(model, flow.optim.AdamW(model.parameters(), 1e-2, weight_decay=1.0))
    graph.config.enable_passes(*disabled, mode=False)
    return graph, [graph(x) for _ in range(3)] + list(model.parameters())


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("used", [2, 3])
def test_products_that_share_an_operand_become_one(device, bias, used):
    """A layer that the loss leaves out has no gradient, and so must not even decay."""
    x, results = flow.randn(4, 8, 16, device=device), []
    for disabled in ([], ["shared_products"]):
        flow.manual_seed(0)
        results.append(trained(Projections(bias, used).to(device), x, disabled))
    (merged, actual), (apart, expected) = results
    assert [op_names(each).count("linear") for each in (merged, apart)] == [1, used]
    assert op_names(merged).count("linear_weight_grad") == 1
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, to_numpy(theirs), "float32" if device == "cpu" else "bfloat16")


def test_a_gpu_keeps_products_of_odd_widths_apart(device):
    model = Projections(True, widths=(10, 10, 12)).to(device)
    graph, _ = trained(model, flow.randn(4, 8, 16, device=device))
    assert op_names(graph).count("linear") == (3 if device == "cuda" else 1)


def test_a_frozen_weight_stays_out_of_a_trained_product(device):
    model = Projections(False).to(device)
    model.layers[0].requires_grad_(False)
    graph, _ = trained(model, flow.randn(4, 8, 16, device=device))
    assert op_names(graph).count("linear") == 2


@pytest.mark.parametrize("name", ["residual_norm", "narrow_norm", "loss_with_gradient"])
def test_released_switches_still_turn_their_work_off(name):
    model = Mlp()
    graphs = [trained(model, flow.randn(64, 16), disabled)[0] for disabled in ([], [name])]
    assert name == "narrow_norm" or len(op_names(graphs[1])) > len(op_names(graphs[0]))


def test_dropping_a_gradients_copy_does_not_infer_the_whole_update_again():
    a, b = nn.Linear(16, 16), nn.Linear(16, 16)
    optimizer = flow.optim.SGD([*a.parameters(), *b.parameters()])

    def step(x):
        (a(x) * b(x)).sum().backward()  # the layers share a product, so their gradients are slices
        optimizer.step()
        optimizer.zero_grad()

    with mock.patch.object(copies, "Call", wraps=copies.Call) as inference:
        nn.Graph.trace(step)(flow.randn(8, 16))
    inferred = {call.args[0].name for call in inference.call_args_list}
    assert "mul_grad" in inferred and "sgd_update" not in inferred
