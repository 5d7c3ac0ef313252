"""Random programs of formulas, anchors and views agree with eager mode, in every dtype and size."""

import random

import numpy as np
import pytest
from harness import TOLERANCE, to_numpy

import miniflow as flow

F = flow.nn.functional
# Narrow, odd and ragged rows; rows for several warps; and some too wide for registers.
SHAPES = [(2, 3, 4), (3, 5, 6), (4, 9, 16), (1, 40, 64), (5, 7, 33), (2, 6, 130), (3, 4, 1031)]
SHAPES += [(33, 2, 8), (2, 1, 1), (2, 5, 4104), (1, 3, 20002), (1, 2, 33003), (9, 130, 24)]
DTYPES = ["float64", "float32", "bfloat16", "float64", "float16"]


def halves(a, b):
    half = a.shape[-1] // 2
    return flow.cat([a[..., half:] * b[..., half:], (a[..., :half] + 1).tanh()], -1)


def rotary(mode):
    def turn(a, b):
        if a.shape[-1] % 2:
            return a
        angles = b[0].detach()
        options = {"cos": angles.cos(), "sin": angles.sin(), "x_layout": "BMHK", "mode": mode}
        return flow._C.fused_apply_rotary_emb(a.unsqueeze(2), **options).squeeze(2)

    return turn


def loss(a, b):
    width = a.shape[-1]
    target = flow.arange(a.numel() // width, device=a.device) * 7 % (width + 1) - 1
    losses = F.cross_entropy(a.flatten(0, 1), target, ignore_index=-1, reduction="none")
    return b + losses.view(*a.shape[:2], 1) / 8


def shifted(a, b):
    return F.pad(a[:, 1:], (0, 0, 0, 1)) + b


def in_place(a, b):
    a = a * 0.5
    a[..., ::2].add_(b[..., ::2].tanh())
    return a


def reordered_in_place(a, b):
    order = flow.arange(len(a), device=a.device).roll(1)
    rows = a.detach() * 0.5
    rows[order] = rows.clone()
    return rows + b


def two_products(a, b):
    if a.shape[-1] > 200:
        return a
    w = flow.linspace(-1, 1, a.shape[-1] ** 2, device=a.device).view(-1, a.shape[-1]).to(a.dtype)
    return F.linear(a, w / len(w)).tanh() + b


def masked_attention(hidden, **options):
    """The mask depends on the data."""

    def attend(a, b):
        if a.shape[-1] > 200:
            return a
        at = flow.arange(a.shape[1], device=a.device)
        seen = (at[:, None] >= at) & (at >= (b[:, :1, :1] != 0) * (len(at) // 2))
        mask = seen if hidden is None else flow.where(seen, 0, hidden)
        return F.scaled_dot_product_attention(a, b, b, mask, **options)

    return attend


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a * b[0, 0],
    lambda a, b: a + b[:, :1],
    lambda a, b: a * (1 + b[..., :1] / 4),
    lambda a, b: a - b[:1, :, :1],
    lambda a, b: a * b[0, 0, 0].sigmoid(),
    lambda a, b: a - a.mean(-1, keepdim=True),
    lambda a, b: a + b.mean((0, 1)),
    lambda a, b: a + b.mean(1, keepdim=True),
    lambda a, b: a * (b.square().mean() + 1).rsqrt(),
    lambda a, b: a + (b * b).mean((1, 2), keepdim=True).add(1).log(),
    lambda a, b: a - b.detach().amax(-1, keepdim=True) / 4,
    lambda a, b: a + a.logsumexp(-1, keepdim=True) / 8,
    lambda a, b: (a * 2).softmax(-1) + b,
    lambda a, b: a.log_softmax(-1) / 8,
    lambda a, b: a.softmax(1),
    lambda a, b: F.layer_norm(a + b, a.shape[-1:], b[0, 0], b[-1, -1], 0.1),
    lambda a, b: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a, b: F.rms_norm(a, a.shape[-1:], eps=0.1) * b[0],
    lambda a, b: F.dropout(a, 0.25),
    lambda a, b: F.dropout(a.transpose(0, 1).contiguous(), 0.5).transpose(0, 1),
    lambda a, b: a.flatten(0, 1).sin().view(a.shape),
    lambda a, b: (a.mT.contiguous() * 0.5).mT,
    lambda a, b: a.float().square().to(a.dtype) / 2,
    lambda a, b: a.masked_fill(flow.arange(a.shape[-1], device=a.device) % 3 == 1, 0.5),
    lambda a, b: flow.stack([a, b], -1).sigmoid().sum(-1),
    halves,
    rotary("plane"),
    rotary("interval"),
    loss,
    shifted,
    in_place,
    two_products,
    reordered_in_place,
    masked_attention(None),
    masked_attention(-1e9, softcap=2.0),
    masked_attention(-np.inf, window=3),
]


def run(seed, *inputs):
    """Some values are both fused into their readers and returned."""
    rng, values = random.Random(seed), list(inputs)
    for _ in range(rng.randint(3, 9)):
        a = rng.choice(values[-2:] if rng.random() < 0.8 else values)
        values.append(rng.choice(STEPS)(a, rng.choice(values)))
    returned = [values[-1], *rng.sample(values[len(inputs) :], rng.randint(0, 2))]
    total = sum((y.float() * 0.25).sin().sum() for y in returned)
    return *returned, *flow.autograd.grad(total, inputs, materialize_grads=True)


@pytest.mark.parametrize("seed", range(260))
def test_lazy_equals_eager(seed, device):
    shape, dtype = SHAPES[seed % len(SHAPES)], DTYPES[seed % len(DTYPES)]
    inputs = [flow.randn(shape, device=device).to(getattr(flow, dtype)) for _ in range(2)]
    inputs = [x.requires_grad_() for x in inputs]
    flow.manual_seed(seed)
    expected = run(seed, *inputs)
    flow.manual_seed(seed)
    for actual, wanted in zip(flow.nn.Graph.trace(run)(seed, *inputs), expected, strict=True):
        assert actual.dtype is wanted.dtype and actual.shape == wanted.shape
        actual, wanted = to_numpy(actual), to_numpy(wanted)
        # The loss is in float32, whatever the dtype. Sums in another order flip some roundings.
        tolerance = max(TOLERANCE[dtype], 1e-6)
        floor = 0.01 * np.sqrt(wanted.size)  # for results that cancel to nearly nothing
        assert np.linalg.norm(actual - wanted) <= tolerance * (np.linalg.norm(wanted) + floor)
