"""The kinds of fault that break eager engines: graphs, aliases, memory, signals and threads."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import assert_close, to_numpy

import miniflow as flow
from miniflow.autograd import gradcheck
from miniflow.runtime import _native


def leaf(*shape, device="cpu"):
    return flow.randn(shape, dtype=flow.float64, device=device, requires_grad=True)


def held_bytes(device):
    return flow.cuda.memory_allocated() if device == "cuda" else _native.live_bytes()


@contextlib.contextmanager
def leaves_no_memory(device):
    """With the cycle collector off, so that reference counting must do it all."""
    gc.collect()
    gc.disable()
    try:
        before = held_bytes(device)
        yield
        assert held_bytes(device) == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "shapes", [((), (2, 3)), ((3, 1), (2, 1, 4)), ((1,), (0,)), ((1, 1), ()), ((2, 0), (3, 1, 1))]
)
def test_broadcast_gradients_take_their_operands_shapes(shapes, device):
    a, b = (leaf(*shape, device=device) for shape in shapes)
    (a * b + a).sum().backward()
    assert (a.grad.shape, b.grad.shape) == shapes
    assert_close(a.grad.sum(), to_numpy((a * 0 + b + 1).sum()), "float64")
    assert gradcheck(lambda a, b: a * b - b, (a, b))


@pytest.mark.parametrize(
    "shapes", [((2, 1, 2, 3), (3, 3, 1)), ((3,), (2, 3, 2)), ((2, 2, 3), (3,))]
)
def test_matmul_gradients_are_summed_over_broadcast_batches(shapes, device):
    assert gradcheck(flow.matmul, [leaf(*shape, device=device) for shape in shapes])


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + b,
        lambda a, b: (a + b) * 2,
        lambda a, b: (a.view(4) + b.view(4)).view(2, 2).exp(),
        lambda a, b: flow.cat([a[:1] + b[:1], a[1:] + b[1:]]),
        lambda a, b: a.clone().copy_(b) + a,
    ],
)
def test_no_two_gradients_share_memory(combine, device):
    a, b = leaf(2, 2, device=device), leaf(2, 2, device=device)
    given = flow.ones(2, 2, dtype=flow.float64, device=device)
    returned = flow.autograd.grad(combine(a, b), [a, b], given)
    combine(a, b).backward(given)
    assert len({x._storage for x in (given, a.grad, b.grad, *returned)}) == 5


def test_a_deep_graph_is_walked_and_freed_without_recursion():
    x = leaf()
    for backward in (True, False):
        with leaves_no_memory("cpu"):
            y = x
            for _ in range(30_000):
                y = y.abs()
            if backward:
                assert abs(flow.autograd.grad(y, x)[0].item()) == 1
            del y


def test_a_long_chain_of_views_and_writes():
    x = leaf(2)
    y = x * 1
    for _ in range(3000):
        y = y[:].add_(1)
    y.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_backward_visits_a_node_once():
    x, visits = leaf(), []
    y = first = x * 1
    first.register_hook(visits.append)
    for _ in range(60):  # 2**60 paths
        y = y + y
    y.backward()
    assert (x.grad.item(), len(visits)) == (2.0**60, 1)


def test_a_freed_graph_refuses_a_second_backward(device):
    x = leaf(3, device=device)
    y = (x * x).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    assert_close(x.grad, 4 * to_numpy(x), "float64")


def test_modes_are_restored_on_any_exit():
    @flow.no_grad()
    def generator():
        yield flow.is_grad_enabled()
        yield flow.is_grad_enabled()

    def interrupt(*_):
        raise KeyboardInterrupt

    running = generator()
    assert (next(running), flow.is_grad_enabled()) == (False, True)
    del running
    y = leaf() * 2
    y.register_hook(interrupt)
    for action in (flow.no_grad()(interrupt), flow.autocast("cpu")(interrupt), y.backward):
        with pytest.raises(KeyboardInterrupt):
            action()
        assert flow.is_grad_enabled() and not flow.is_autocast_enabled("cpu")


def write_through_a_view(x, w):
    y = x * 1
    y.t()[1].mul_(w)
    return y


def read_a_view_of_what_changed(x, w):
    y = x * 1
    row = y[0]
    y.mul_(w).exp_()
    return row


def write_into_a_constant(x, w):
    y = flow.zeros(3, 3, dtype=x.dtype, device=x.device)
    column = y[:, 1]
    y[1:].copy_(x[:2] * w)
    return column * column


def write_overlapping_rows(x, w):
    y = x * w
    y[1:].add_(y[:-1])
    return y.mul_(y.t())


def write_into_split_parts(x, w):
    top, rest = (x * 1).split([1, 2])
    top.copy_(w)
    return rest.mul_(top)


@pytest.mark.parametrize(
    "program",
    [
        write_through_a_view,
        read_a_view_of_what_changed,
        write_into_a_constant,
        write_overlapping_rows,
        write_into_split_parts,
    ],
)
def test_gradients_stay_right_through_views_and_writes(program, device):
    inputs = (leaf(3, 3, device=device), leaf(3, device=device))
    assert gradcheck(program, inputs)
    assert flow.autograd.gradgradcheck(program, inputs)


def test_an_overlapping_write_reads_the_old_values(device):
    x = flow.arange(40_000, device=device)
    x[1:].copy_(x[:-1])
    assert x.tolist() == [0, *range(39_999)]
    with pytest.raises(RuntimeError, match="expanded"):
        x[:1].expand(3).add_(1)


@pytest.mark.parametrize(
    "alias", [lambda y: y, lambda y: y.view(-1)[1:], lambda y: y.detach(), lambda y: y.data.t()]
)
def test_backward_refuses_a_saved_tensor_changed_through_any_alias(alias, device):
    y = leaf(2, 2, device=device).exp()
    loss = y.sum()
    alias(y).add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_a_leaf_changes_only_under_no_grad(device):
    x = leaf(3, device=device)
    before = x.tolist()
    with flow.no_grad():
        untracked = x[1:]
    for alias in (x, x[1:], untracked):
        with pytest.raises(RuntimeError, match="no_grad"):
            alias.mul_(2)
    assert x.tolist() == before
    with flow.no_grad():
        x[1:].zero_()
    assert x.is_leaf and x.tolist() == [before[0], 0, 0]


def train(device, steps=3, seed=0):
    generator = flow.Generator().manual_seed(seed)
    x, a, b = (flow.randn(96, 96, generator=generator, device=device) / 8 for _ in range(3))
    optimizer = flow.optim.AdamW([a.requires_grad_(), b.requires_grad_()])
    for _ in range(steps):
        optimizer.zero_grad()
        hidden = (x @ a).exp()
        hidden.retain_grad()
        shifted = hidden + 1
        shifted[:5].mul_(2)
        (shifted @ b).square().mean().backward()
        flow.nn.utils.clip_grad_norm_([a, b], 1.0)
        optimizer.step()
    return to_numpy(a)


def test_memory_is_freed_by_reference_counting_alone(device):
    train(device)  # the first use of a library may keep a workspace
    with leaves_no_memory(device):
        train(device)
        x = leaf(100, device=device)
        y, reference = x.exp()[1:], weakref.ref(x)
        del x, y
        assert reference() is None


def test_backward_drops_what_it_saved(device):
    x = leaf(10_000, device=device)
    before = held_bytes(device)
    loss = x.exp().sin().exp().sum()
    assert held_bytes(device) - before >= 2 * 80_000
    flow.autograd.grad(loss, x)
    assert held_bytes(device) - before < 80_000


def test_work_goes_on_after_running_out_of_memory(device):
    expected = train(device)
    with leaves_no_memory(device):
        with pytest.raises(flow.OutOfMemoryError, match=f"asked for {2**58} bytes"):
            flow.empty(2**56, device=device)
        with pytest.raises(MemoryError):
            leaf(1, device=device).expand(2**54).exp()
    np.testing.assert_array_equal(train(device), expected)


@pytest.mark.parametrize("mode", ["eager", "lazy"])
def test_ctrl_c_interrupts_a_long_run(mode, device):
    x, running = flow.ones(256, 256, device=device), threading.Event()
    step = flow.compile(lambda x: x @ x) if mode == "lazy" else lambda x: x @ x

    def press():
        running.wait()
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), flow.no_grad():
            threading.Thread(target=press, daemon=True).start()
            for _ in itertools.repeat(None, 10**6):
                step(x)
                running.set()
    finally:
        signal.signal(signal.SIGINT, before)
    assert flow.is_grad_enabled() and step(x)[0, 0].item() == 256


def test_two_threads_compute_at_once(device):
    alone = [train(device, 20, seed) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: train(device, 20, seed), range(2)))
    np.testing.assert_array_equal(together, alone)


def test_threads_may_share_weights(device):
    weight = leaf(50_000, device=device)

    def backward_often(_):
        for _ in range(100):
            (weight * 2).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(backward_often, range(4)))
    assert set(weight.grad.tolist()) == {800}


def test_modes_belong_to_their_thread(device):
    x = flow.ones(2, 2, device=device, requires_grad=True)

    def product():
        y = x @ x
        return y.requires_grad, y.dtype

    with ThreadPoolExecutor(1) as pool:
        with flow.no_grad(), flow.autocast(device, flow.bfloat16):
            assert pool.submit(product).result() == (True, flow.float32)
            assert product() == (False, flow.bfloat16)
        pool.submit(flow.set_grad_enabled, False).result()
        assert (product()[0], pool.submit(product).result()[0]) == (True, False)


def test_freeing_a_tensor_runs_no_python(device):
    """Python throws away a KeyboardInterrupt that is raised inside a finaliser."""
    x, events = flow.ones(3, device=device), []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    del x
    sys.setprofile(None)
    assert "call" not in events
