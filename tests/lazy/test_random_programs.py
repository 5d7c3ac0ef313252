"""Random programs give the same numbers lazily as eagerly, whichever passes are on."""

import random

import numpy as np
import pytest
from graphs import Training, eager_step
from harness import assert_close

import miniflow as flow
from miniflow.lazy.pipeline import SWITCHES

F = flow.nn.functional
SIDE = 4  # every tensor is square, so that any two combine


def write_row(a, b):
    a = a * 1
    a[1] = b[2]
    return a


def write_through_transpose(a, b):
    a = a + b
    before = a.sum(0)
    a.t()[:, ::2].mul_(b[:, :2].detach()).add_(1)
    return a + before


def shift_in_place(a, b):
    a = a.clone()
    a[1:] += a[:-1].detach()
    return a


def accumulate(a, b):
    total = flow.zeros(SIDE, SIDE, dtype=a.dtype, device=a.device)
    also_zeros = flow.zeros(SIDE, SIDE, dtype=a.dtype, device=a.device)
    total += a
    also_zeros[0] += b[0]
    return total.relu_() + also_zeros


def attend(a, b):
    hidden = flow.ones(SIDE, SIDE, device=a.device).triu(1).bool()
    return (a @ b.t() / 2).masked_fill(hidden, -np.inf).softmax(-1) @ b


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.tanh(),
    lambda a, b: a - b[0],
    lambda a, b: a * b.mean(1, keepdim=True),
    lambda a, b: a.t(),
    lambda a, b: a.t().contiguous(),
    lambda a, b: a.reshape(2, 2, SIDE).transpose(0, 1).reshape(SIDE, SIDE),
    lambda a, b: a[:1].expand(SIDE, SIDE) + b,
    lambda a, b: a @ b / SIDE,
    lambda a, b: a @ b / SIDE + b @ a.t() * 0.25,
    lambda a, b: F.linear(a.tanh(), b.tanh()) + a,
    lambda a, b: a.tanh() @ b + b[1],
    lambda a, b: flow.cat([a[:, :1].exp().clamp(max=3), b[:, 1:] * 2], 1),
    lambda a, b: flow.cat(a.sigmoid().chunk(2)[::-1]),
    lambda a, b: F.dropout(a, 0.25),
    lambda a, b: a + flow.rand(SIDE, dtype=a.dtype, device=a.device),
    lambda a, b: F.gelu(a, approximate="tanh") * b.tanh(),
    lambda a, b: a * a.sigmoid(),
    lambda a, b: a * a.detach().sigmoid(),
    lambda a, b: F.layer_norm(a + F.dropout(b, 0.5), [SIDE], b[0], eps=0.1),
    lambda a, b: a * (a.square().mean(-1, keepdim=True) + 0.1).rsqrt() * b[2],
    lambda a, b: flow.where(a > b, a, b * 0.5),
    lambda a, b: a - a.amax(0) + flow.arange(SIDE, device=a.device) * 0.125,
    lambda a, b: flow.utils.checkpoint.checkpoint(lambda x: F.dropout(x @ b, 0.25).tanh(), a),
    write_row,
    write_through_transpose,
    shift_in_place,
    accumulate,
    attend,
]


class RandomProgram(flow.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.weights = flow.nn.ParameterList(flow.randn(SIDE, SIDE) for _ in range(2))
        self.register_buffer("memory", flow.randn(SIDE, SIDE))

    def forward(self, x):
        rng = random.Random(self.seed)
        values = [x, *self.weights, self.memory.clone()]
        for _ in range(14):
            a = rng.choice(values[-3:] if rng.random() < 0.7 else values)
            values.append(rng.choice(STEPS)(a, rng.choice(values)))
            if rng.random() < 0.15:
                with flow.no_grad():
                    self.memory[rng.randrange(SIDE)].copy_(values[-1][0].tanh())
                values.append(self.memory * 0.5)
        return sum(y.tanh().mean() for y in [*rng.sample(values, 3), values[-1], self.weights[0]])


def train(seed, device, disabled=None):
    flow.manual_seed(seed)
    model = RandomProgram(seed).to(device, flow.float64)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    step = Training(model, optimizer)
    if disabled is None:
        step = lambda x: eager_step(model, optimizer, x)  # noqa: E731
    else:
        step.config.enable_passes(*disabled, mode=False)
    losses = [step(flow.randn(SIDE, SIDE, dtype=flow.float64, device=device)) for _ in range(3)]
    return [*losses, *model.state_dict().values()]


@pytest.mark.parametrize("seed", range(32))
def test_lazy_equals_eager(seed, device):
    """Every program with all passes on, and with some off: each switch comes up many times."""
    expected = [x.cpu().numpy() for x in train(seed, device)]
    singles = [[name] for name in SWITCHES[seed % 8 :: 8]]
    for disabled in [[], *singles] if device == "cpu" else [[], singles[seed // 8 % len(singles)]]:
        for actual, wanted in zip(train(seed, device, disabled), expected, strict=True):
            assert_close(actual, wanted, "float64", roundings=100, what=f"without {disabled}")
