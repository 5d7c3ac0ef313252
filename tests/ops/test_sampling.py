"""The random ops: their distributions, their seeds, and their draws in a graph."""

import numpy as np
import pytest
from harness import to_numpy

import miniflow as flow

COUNT = 20000
WEIGHTS = [4.0, 0.0, 1.0, 3.0]


def weights(device):
    return flow.tensor(WEIGHTS, device=device).expand(COUNT, -1)


def assert_frequencies(draws, probabilities):
    """Within five standard errors."""
    expected = np.array(probabilities) / np.sum(probabilities)
    seen = np.bincount(to_numpy(draws).astype(int).ravel(), minlength=len(expected)) / draws.numel()
    assert np.all(abs(seen - expected) <= 5 * np.sqrt(expected * (1 - expected) / draws.numel()))


def second_without_replacement():
    p = np.array(WEIGHTS) / sum(WEIGHTS)
    return p * ((p / (1 - p)).sum() - p / (1 - p))


def bins(x, *edges):
    return flow.bucketize(x, flow.tensor(edges, device=x.device))


SAMPLERS = {
    "randint": (lambda d: flow.randint(-2, 3, (COUNT,), device=d) + 2, [1] * 5),
    "randint_high_bits": (lambda d: flow.randint(2**62, (COUNT,), device=d) >> 60, [1] * 4),
    "random_": (lambda d: flow.empty(COUNT, device=d).random_(3), [1] * 3),
    "randperm": (lambda d: flow.randperm(COUNT, device=d)[: COUNT // 8] * 4 // COUNT, [1] * 4),
    "bernoulli": (lambda d: flow.full((COUNT,), 0.2, device=d).bernoulli(), [4, 1]),
    "exponential_": (
        lambda d: bins(flow.empty(COUNT, device=d).exponential_(2), 0.5),
        [np.e - 1, 1],
    ),
    "normal": (lambda d: bins(flow.normal(3, 2, (COUNT,), device=d), 3.0, 5.0), [50, 34.13, 15.87]),
    "rand_like": (lambda d: bins(flow.rand_like(weights(d)), 0.25), [1, 3]),
    "randn_like": (lambda d: bins(flow.randn_like(weights(d)), 1.0), [84.13, 15.87]),
    "multinomial": (lambda d: weights(d).multinomial(1), WEIGHTS),
    "with_replacement": (lambda d: weights(d)[0].multinomial(COUNT, True), WEIGHTS),
    "without_replacement": (
        lambda d: weights(d).multinomial(2)[:, 1],
        second_without_replacement(),
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_distribution(device, name):
    sample, probabilities = SAMPLERS[name]
    assert_frequencies(sample(device), probabilities)


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_repeats_the_draws_in_a_graph_too(device, name):
    def sample():
        return SAMPLERS[name][0](device)

    runs = []
    for function in (sample, flow.compile(sample)):
        flow.manual_seed(7)
        runs.append(flow.stack([function() for _ in range(3)]))
    assert flow.equal(*runs)
    assert not flow.equal(runs[0][1], runs[0][2])


def test_a_generator_leaves_the_default_stream_alone(device):
    before = flow.get_rng_state()
    draws = [
        flow.randperm(50, generator=flow.Generator().manual_seed(1), device=device) for _ in "ab"
    ]
    assert flow.equal(*draws) and flow.equal(before, flow.get_rng_state())
    assert sorted(draws[0].tolist()) == list(range(50))


@pytest.mark.parametrize("bad", [[1.0, -1e-3], [0.0, 0.0], [1.0, np.nan], [1.0, np.inf]])
@pytest.mark.parametrize("count", [1, 3])
def test_multinomial_refuses_bad_weights(device, bad, count):
    with pytest.raises(RuntimeError, match="weights must be finite"):
        flow.tensor(bad, device=device).multinomial(count, replacement=True).cpu()


def test_fork_rng_puts_the_stream_back():
    with flow.random.fork_rng():
        inside = flow.rand(3)
    assert flow.equal(inside, flow.rand(3))
