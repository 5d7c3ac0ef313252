"""The layers' state, masks, initial values and errors, which the op table does not cover."""

import copy
import math

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow import nn
from miniflow.nn import functional as F


@pytest.mark.parametrize("momentum", [0.25, None])
def test_batch_norm_tracks_statistics_in_place(device, momentum):
    layer = nn.BatchNorm1d(3, momentum=momentum).to(device)
    buffers, mean, variance = list(layer.buffers()), np.zeros(3), np.ones(3)
    for count in (1, 2, 3):
        x = flow.randn(6, 3, 2, device=device) * 2 + 1
        layer(x).sum().backward()
        share = momentum or 1 / count
        mean += share * (to_numpy(x).mean((0, 2)) - mean)
        variance += share * (to_numpy(x).var((0, 2), ddof=1) - variance)
    y = layer.eval()(x)
    for buffer, expected in zip(buffers, (mean, variance, 3), strict=True):
        assert_close(buffer, expected)
        assert not buffer.requires_grad
    assert buffers[2].dtype is flow.int64
    assert_close(y, (to_numpy(x) - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5))


def test_batch_norm_survives_an_offset(device):
    x = flow.randn(64, 2, device=device) + 1000
    assert_close(nn.BatchNorm1d(2).to(device)(x).var(0, unbiased=False), [1, 1], roundings=10)


def test_the_padding_row_starts_at_zero_and_gets_no_gradient(device):
    table = nn.Embedding(3, 2, padding_idx=-1, device=device)
    table(flow.tensor([2, 0, 0], device=device)).sum().backward()
    assert table.weight[2].tolist() == [0, 0]
    assert table.weight.grad.tolist() == [[2, 2], [0, 0], [0, 0]]


def test_a_residual_block_works_in_place(device):
    x = flow.tensor([-1.0, 2.0], device=device, requires_grad=True)
    out = 3 * x
    out += x
    assert nn.ReLU(inplace=True)(out) is out
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([0, 8], [0, 4])


def test_channel_dropout_drops_whole_channels(device):
    layer, x = nn.Dropout2d(0.5), flow.ones(8, 8, 2, 3, device=device)
    assert set(to_numpy(layer(x).sum((2, 3))).ravel()) == {0, 12}
    assert layer.eval()(x) is x


def test_max_pool_gives_a_tie_to_the_first(device):
    x = flow.ones(1, 2, 2, device=device, requires_grad=True)
    (F.max_pool2d(x, 2) + F.adaptive_max_pool2d(x, 1)).sum().backward()
    assert x.grad.tolist() == [[[2, 0], [0, 0]]]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_mean_over_no_targets_is_nan_with_zero_gradient(device, loss, weighted):
    x = flow.randn(2, 3, device=device, requires_grad=True)
    weight = flow.ones(3, device=device) if weighted else None
    value = loss(x, flow.tensor([-1, -1], device=device), weight, ignore_index=-1)
    value.backward()
    assert math.isnan(value.item()) and not to_numpy(x.grad).any()


@pytest.mark.parametrize("label", [-1, 3])
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss, lambda x, y: F.one_hot(y, 3)])
def test_a_class_out_of_range_raises(device, loss, label):
    with pytest.raises((IndexError, RuntimeError)):
        loss(flow.zeros(1, 3, device=device), flow.tensor([label], device=device)).tolist()


def test_losses_at_their_extremes(device):
    def tensor(*values):
        return flow.tensor(values, device=device, requires_grad=True)

    logits, yes = tensor(-1e4, 0.0, 1e4), tensor(1.0, 1.0, 1.0)
    loss = F.binary_cross_entropy_with_logits(logits, yes, reduction="none")
    assert_close(loss, [1e4, math.log(2), 0])
    assert_close(flow.autograd.grad(loss.sum(), logits)[0], [-1, -0.5, 0])
    p = tensor(0.0, 1.0, 1.0)
    loss = F.binary_cross_entropy(p, yes, reduction="sum")
    assert loss.item() == 100 and np.isfinite(to_numpy(flow.autograd.grad(loss, p)[0])).all()
    assert F.kl_div(tensor(-math.inf, 0.0), tensor(0.0, 1.0), reduction="sum").item() == 0
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(logits, yes).item()


def test_losses_stay_float32_under_autocast(device):
    x, classes = flow.rand(2, 3, device=device).bfloat16(), flow.tensor([0, 1], device=device)
    with flow.autocast(device, flow.bfloat16):
        losses = F.cross_entropy(x, classes), F.nll_loss(x, classes), F.mse_loss(x, x)
    assert {loss.dtype for loss in losses} == {flow.float32}


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_follows_its_definition_fused_or_not(device, batch_first):
    layer = nn.MultiheadAttention(16, 2, batch_first=batch_first, device=device)
    nn.init.normal_(layer.in_proj_bias)
    x = flow.randn(3, 5, 16, device=device)
    blocked = flow.arange(5, device=device) >= flow.tensor([[5], [2], [0]], device=device)
    packed = to_numpy(F.linear(x, layer.in_proj_weight, layer.in_proj_bias))
    q, k, v = packed.reshape(3, 5, 3, 2, 8).transpose(2, 0, 3, 1, 4)
    odds = np.exp(q @ k.mT / math.sqrt(8)) * np.tri(5) * ~to_numpy(blocked)[:, None, None]
    weights = odds / np.maximum(odds.sum(-1, keepdims=True), 1e-30)  # sample 2 has no visible key
    expected = (weights @ v).swapaxes(1, 2).reshape(3, 5, 16) @ to_numpy(layer.out_proj.weight).T

    x = x if batch_first else x.transpose(0, 1)
    causal = nn.Transformer.generate_square_subsequent_mask(5, device)
    for need_weights in False, True:
        for masks in {"attn_mask": causal}, {"attn_mask": causal < 0}, {"is_causal": True}:
            y, seen = layer(x, x, x, blocked, need_weights, **masks)
            assert_close(y if batch_first else y.transpose(0, 1), expected, roundings=4)
            assert flow.autograd.grad(y.sum(), layer.in_proj_weight)[0].isfinite().all()
    assert_close(seen, weights.mean(1), roundings=4)


def test_a_transformer_ignores_padding_and_the_future(device):
    model = nn.Transformer(16, 2, 1, 1, 32, batch_first=True, device=device).eval()
    source, target = flow.randn(1, 6, 16, device=device), flow.randn(1, 5, 16, device=device)
    padding = flow.arange(6, device=device)[None] >= 4
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    whole = model(source, target, tgt_is_causal=True, **masks)
    mask = model.generate_square_subsequent_mask(3, device)
    assert_close(model(source[:, :4], target[:, :3], tgt_mask=mask), to_numpy(whole[:, :3]))


def test_layers_run_under_autocast(device):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 8),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True),
    ).to(device)
    x, exact = flow.randn(4, 3, 10, 10, device=device), copy.deepcopy(model)
    with flow.autocast(device, flow.bfloat16):
        y = model(x)
    y[..., 0].sum().backward()
    assert_close(y, to_numpy(exact(x)), "bfloat16", roundings=6)
    assert {p.grad.dtype for p in model.parameters()} == {flow.float32}


@pytest.mark.parametrize(
    ("fill", "std", "bound"),
    [
        (nn.init.xavier_uniform_, math.sqrt(2 / 450), math.sqrt(6 / 450)),
        (lambda w: nn.init.xavier_normal_(w, 2), 2 * math.sqrt(2 / 450), math.inf),
        (nn.init.kaiming_uniform_, math.sqrt(2 / 150), math.sqrt(6 / 150)),
        (lambda w: nn.init.kaiming_normal_(w, 0, "fan_out", "relu"), math.sqrt(2 / 300), math.inf),
        (lambda w: nn.init.trunc_normal_(w, std=0.02), 0.02, 2),
        (lambda w: nn.init.trunc_normal_(w, a=-1, b=1), 0.5396, 1),
        (nn.init.orthogonal_, math.sqrt(1 / 150), 1),
    ],
)
def test_initial_distributions(device, fill, std, bound):
    weight = nn.Parameter(flow.empty(100, 50, 3, device=device))
    assert fill(weight) is weight and weight.is_leaf
    values = to_numpy(weight)
    assert values.std() == pytest.approx(std, rel=0.03) and abs(values.mean()) < 0.04 * std
    assert np.abs(values).max() <= bound * (1 + 1e-6)


@pytest.mark.parametrize("shape", [(4, 7), (7, 4)])
def test_orthogonal_init(device, shape):
    w = to_numpy(nn.init.orthogonal_(flow.empty(shape, device=device), gain=2))
    assert_close(w @ w.T if shape[0] == 4 else w.T @ w, 4 * np.eye(4))


def ones(*shape):
    return flow.ones(shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LayerNorm(3)(ones(2, 4)), r"end in \(3,\), got \(2, 4\)"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 2, 5, 5)), "expected 3 channels, got 2"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 3, 2, 5)), "does not fit"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups must divide"),
        (lambda: nn.Conv1d(3, 4, 3, stride=2, padding="same"), "stride of 1"),
        (lambda: F.conv1d(ones(1, 1, 5), ones(1, 1, 2), stride=0), "stride must be"),
        (lambda: F.max_pool2d(ones(1, 4, 4), 2, padding=2), "half of 2"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 3)), "expected 4 dims"),
        (lambda: nn.BatchNorm1d(3)(ones(1, 3)), "more than 1 value"),
        (lambda: nn.BatchNorm1d(3)(ones(2, 1)), "1 channels"),
        (lambda: nn.GroupNorm(2, 3), "groups"),
        (lambda: nn.Dropout(1.5), r"\[0, 1\]"),
        (lambda: nn.MultiheadAttention(10, 3), "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(ones(2, 1, 4), *[ones(2, 3, 4)] * 2), "batch size"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ones(2, 3, 4)] * 3, ones(2, 3)), r"\(3, 2\)"),
        (lambda: F.cross_entropy(ones(2, 3, 4), ones(2, 3).long()), r"of shape \(2, 4\)"),
        (lambda: F.cross_entropy(ones(2, 3), ones(2)), "integer classes"),
        (lambda: F.nll_loss(ones(2, 3), ones(2).long(), ones(2)), "expected 3 weights"),
        (lambda: F.mse_loss(ones(2), ones(2), reduction="all"), "reduction must be"),
        (lambda: F.binary_cross_entropy_with_logits(ones(2, 1), ones(2)), "input's shape"),
        (lambda: F.glu(ones(3)), "even"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(5, 5)), r"must be \(batch, channels, height, width\)"),
        (lambda: nn.Conv2d(3, 4, 3)(ones(1, 3, 5, 5).byte()), "input is miniflow.uint8"),
        (lambda: nn.GroupNorm(2, 4)(ones(2, 6)), r"6 channels in dim 1, .* shape \(4,\)"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ones(2, 3, 5)] * 3), r"\(length, batch, width\)"),
        (lambda: F.cross_entropy(ones(2, 3), ones(2)), r"target is float32\[2\]: call .long"),
        (lambda: F.cross_entropy(ones(2, 5, 7), ones(2, 5).long()), "classes go in dim 1"),
        (lambda: F.cross_entropy(ones(2).long(), ones(2, 3)), "comes before the target"),
        (lambda: F.interpolate(ones(1, 4, 4), 8, mode="bilinear"), "2 non-empty spatial dims"),
        (lambda: nn.init.xavier_uniform_(ones(3)), "fill a bias with"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(flow.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ReLU(ones(2)), r"nn.ReLU\(\)\(x\)"),
        (lambda: nn.Softmax(ones(2)), r"nn.Softmax\(\)\(x\)"),
        (lambda: nn.Sigmoid(ones(2)), r"nn.Sigmoid\(\)\(x\)"),
        (lambda: nn.Dropout(ones(2)), r"nn.Dropout\(\)\(x\)"),
        (lambda: nn.ModuleList(nn.ReLU()), "put it in a list"),
        (lambda: nn.init.zeros_(nn.Linear(1, 1)), "such as layer.weight"),
        (lambda: nn.init.xavier_uniform_(nn.Linear(1, 1)), "such as layer.weight"),
        (lambda: nn.Flatten(ones(2, 2)), r"nn.Flatten\(\)\(x\)"),
        (lambda: nn.MSELoss(ones(2), ones(2)), r"nn.MSELoss\(\)\(input, target\)"),
        (lambda: nn.CrossEntropyLoss(ones(2, 3), ones(2).long()), "make the layer first"),
        (lambda: nn.Linear(8, 8 / 2), "divide with //"),
        (lambda: nn.Sequential([nn.ReLU()]), r"nn.Sequential\(\*layers\)"),
        (lambda: nn.Sequential(nn.ReLU), "the class ReLU: make an instance"),
        (lambda: nn.Sequential(F.relu), "a function: use its layer"),
        (lambda: setattr(nn.Linear(1, 1), "bias", ones(1)), "wrap it in nn.Parameter"),
        (lambda: nn.Parameter([1.0]), "convert it with miniflow.tensor"),
        (lambda: nn.Linear(1, 1).load_state_dict("model.pt"), r"miniflow.load\(path\)"),
        (lambda: F.cross_entropy(ones(2, 3), [0, 1]), "must be tensors, got Tensor and list"),
        (lambda: nn.utils.clip_grad_norm_(nn.Linear(1, 1), 1.0), r"\.parameters\(\)"),
    ],
)
def test_a_common_mistake_gets_advice(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_calling_a_module_list_suggests_a_loop():
    with pytest.raises(NotImplementedError, match="call its modules in a loop"):
        nn.ModuleList([nn.ReLU()])(ones(1))


def test_choosing_an_attention_backend_changes_nothing():
    x = flow.randn(1, 2, 3, 8)
    with nn.attention.sdpa_kernel([nn.attention.SDPBackend.MATH]):
        y = F.scaled_dot_product_attention(x, x, x)
    assert y.tolist() == F.scaled_dot_product_attention(x, x, x).tolist()
    with pytest.raises(TypeError, match="SDPBackend"), nn.attention.sdpa_kernel(["math"]):
        pass


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_graph_trains_the_layers_as_eager_mode_does(device, momentum):
    eager = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4, momentum=momentum),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
    ).to(device)
    lazy = copy.deepcopy(eager)

    class Step(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model
            self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

        def build(self, x, y):
            loss = F.cross_entropy(self.model(x), y)
            loss.backward()
            return loss

    step, optimizer = Step(lazy), flow.optim.SGD(eager.parameters(), lr=0.1)
    nn.init.normal_(eager[5].norm2.weight)  # or the pooled result would be a constant
    lazy.load_state_dict(eager.state_dict())
    for _ in range(3):
        x, y = flow.randn(5, 3, 8, 8, device=device), flow.randint(4, (5,), device=device)
        optimizer.zero_grad()
        (loss := F.cross_entropy(eager(x), y)).backward()
        optimizer.step()
        assert_close(step(x, y), to_numpy(loss))
    for key, value in eager.state_dict().items():
        assert_close(lazy.state_dict()[key], to_numpy(value), what=key)
