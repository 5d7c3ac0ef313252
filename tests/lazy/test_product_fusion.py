"""Formulas that are attached to a product give eager mode's numbers, in the product's kernel."""

import copy
import itertools

import pytest
from fused_products import DECODERS, EPILOGUES, DecoderLayer, mlp_operands, mlp_step
from graphs import op_names
from harness import assert_close, assert_close_in_norm, needs_gpu, to_numpy

import miniflow as flow
from miniflow.lazy.patterns import rotary

F = flow.nn.functional


def assert_alike(found, wanted, dtype):
    """Sums in another order flip a few roundings, and each flip reaches many results."""
    assert found.dtype is wanted.dtype
    assert_close(found, to_numpy(wanted), dtype, roundings=8)
    assert_close_in_norm(found, to_numpy(wanted), dtype, roundings=1)


def compare(function, operands, dtype, *disabled):
    """Returns the names of the graph's ops."""
    graph = flow.nn.Graph.trace(function)
    graph.config.enable_passes(*disabled, mode=False)
    flow.manual_seed(1)
    expected = function(*operands)
    flow.manual_seed(1)
    for found, wanted in zip(graph(*operands), expected, strict=True):
        assert_alike(found, wanted, dtype)
    return op_names(graph)


def has_epilogues(device):
    return device == "cpu" or flow.cuda.get_device_capability() == (9, 0)


def check_mlp(name, sizes, dtype, device, *disabled):
    operands = mlp_operands(*sizes, getattr(flow, dtype), device)
    names = compare(lambda *x: mlp_step(name, *x), operands, dtype, *disabled)
    if has_epilogues(device) and (device == "cpu" or dtype != "float32"):
        assert any(each.startswith("linear+") for each in names), names
        assert any(each.startswith("matmul+") for each in names), names


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_and_its_gradient(name, dtype, device):
    check_mlp(name, (3, 37, 72, 288), dtype, device, "autotune")


@pytest.mark.parametrize("name", ["gelu", "gate"])
@pytest.mark.parametrize("sizes", [(2, 7, 8, 256), (1, 601, 300, 1120), (5, 30, 9, 2112)])
def test_the_cpu_cuts_patches_anywhere(name, sizes):
    check_mlp(name, sizes, "float32", "cpu")


def test_sums_do_not_depend_on_the_threads():
    operands, results = mlp_operands(4, 130, 64, 384, flow.float32, "cpu"), []
    graph, before = flow.nn.Graph.trace(lambda *x: mlp_step("gelu", *x)), flow.get_num_threads()
    try:
        for threads in (1, 3):
            flow.set_num_threads(threads)
            results.append(graph(*operands))
    finally:
        flow.set_num_threads(before)
    assert all(map(flow.equal, *results))


@needs_gpu
@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("name", ["gelu", "gate", "dropout"])
@pytest.mark.parametrize(
    "sizes", [(1, 9, 8, 16), (3, 700, 200, 1008), (5, 1031, 136, 1552), (9, 1000, 520, 768)]
)
def test_every_tile_of_the_hopper_kernel(name, sizes, tuned):
    check_mlp(name, sizes, "bfloat16", "cuda", *(() if tuned else ["autotune"]))


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_operands_in_either_order(transposed, device):
    a, b = flow.randn(328, 200, device=device), flow.randn(200, 264, device=device) / 14
    a, b = (x.mT.contiguous().mT if name in transposed else x for name, x in zip("ab", (a, b)))
    operands = [a.bfloat16(), b.bfloat16()]
    names = compare(lambda a, b: [(a @ b).sigmoid()], operands, "bfloat16", "autotune")
    assert names == ["matmul+sigmoid"] or not has_epilogues(device)


READERS = {
    "returned as well": lambda z, x: [z, z.tanh()],
    "transposed": lambda z, x: [z.mT.tanh()],
    "beside its own transpose": lambda z, x: [z * z.mT],
    "beside its first row": lambda z, x: [z - z[0]],
    "some rows": lambda z, x: [z[1:].tanh()],
    "some columns": lambda z, x: [z[:, 8:].tanh()],
    "overlapping columns": lambda z, x: [z[:, 8:] * z[:, :-8]],
    "every other column": lambda z, x: [z[:, ::2] * z[:, 1::2]],
    "three chunks": lambda z, x: [z[:, :80] * z[:, 80:160] + z[:, 160:240]],
    "flattened": lambda z, x: [z.flatten().tanh()],
    "as bits": lambda z, x: [z.view(flow.int16).ne(1)],
    "with a later product": lambda z, x: [z.tanh() * (z @ x / 16)],
    "written in place": lambda z, x: [z.mul_(2).tanh()],
    "into a concatenation": lambda z, x: [flow.cat([z.tanh(), x, z.relu()], -1)],
    "summed down": lambda z, x: [z.float().square().sum(0)],
    "summed along": lambda z, x: [z.float().square().sum(1)],
    "its operand changes": lambda z, x: [z.tanh() + (y := x.clone()).mul_(2) @ y / 64],
}


@pytest.mark.parametrize("rows", [4, 256])
@pytest.mark.parametrize("name", READERS)
def test_readers_that_line_up_badly(name, rows, device):
    x, weight = (flow.randn(256, 256, device=device).div(n).bfloat16() for n in (1, 16))
    if rows == 4 and name in (
        "beside its own transpose",
        "into a concatenation",
        "its operand changes",
    ):
        rows = 256
    compare(
        lambda x, w: READERS[name](F.linear(x[:rows].sin(), w), x),
        [x, weight],
        "bfloat16",
        "autotune",
    )


@pytest.mark.parametrize("case", DECODERS, ids=str)
@flow.no_grad()
def test_a_decoder_layer_is_four_products_and_attention(case, device, monkeypatch):
    monkeypatch.setattr(rotary, "DEVICES", ("cpu", "cuda"))
    *sizes, dtype = case
    layer = DecoderLayer(*sizes, getattr(flow, dtype), device)
    eager, graph = copy.deepcopy(layer), flow.nn.Graph.trace(layer)
    for position in (5, 39, -3):
        x = flow.randn(sizes[:2], device=device).to(getattr(flow, dtype))
        position = flow.tensor([position], device=device)
        found = graph(x, position), layer.keys, layer.values
        for actual, wanted in zip(found, (eager(x, position), eager.keys, eager.values)):
            assert_alike(actual, wanted, dtype)
    if device == "cuda":
        apart = " ".join(name for name in op_names(graph) if "linear" not in name)
        # With one key head, its rotary shares the kernel that makes the tables.
        attached = ["silu", "layer_norm"] + ["norm", "rotary", "put"] * (sizes[3] > 1)
        assert not [name for name in attached if name in apart], apart


@flow.no_grad()
def test_a_write_beyond_the_cache_is_an_error_and_changes_nothing(device):
    layer = DecoderLayer(2, 64, 16, 2, "", flow.bfloat16, device)
    graph, before = flow.nn.Graph.trace(layer), layer.keys.clone()
    x = flow.ones(2, 64, dtype=flow.bfloat16, device=device)
    with pytest.raises(IndexError, match="index 40 is out of range"):
        graph(x, flow.tensor([40], device=device)).cpu()
    assert flow.equal(layer.keys, before)


@needs_gpu
def test_a_weight_that_the_graph_writes_is_read_after_the_write():
    weight = flow.zeros(4096, 512, device="cuda")

    def step(x):
        weight.add_(1)
        return F.linear(x, weight).relu()

    graph = flow.nn.Graph.trace(step)
    for count in range(1, 20):
        assert graph(flow.ones(1, 512, device="cuda")).eq(512 * count).all()


@needs_gpu
@pytest.mark.parametrize("rows", [1, 300, 2048])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_layers_get_their_gradients_in_one_launch(rows, dtype):
    widths = [24, 200, 64, 136, 8]
    layers = [flow.nn.Linear(*pair, bias=pair[1] != 64) for pair in itertools.pairwise(widths)]
    model = flow.nn.Sequential(*(x for layer in layers for x in (layer, flow.nn.Tanh()))).cuda()

    def step(x):
        with flow.autocast("cuda", getattr(flow, dtype)):
            loss = model(x).float().square().sum()
        return flow.autograd.grad(loss, list(model.parameters()))

    names = compare(step, [flow.randn(rows, 24, device="cuda")], dtype)
    assert names.count("grouped_gradients") == 1 and "linear_weight_grad" not in names
