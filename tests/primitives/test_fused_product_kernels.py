"""Plans graphs for GPUs that are not here, and compiles the kernels of their products."""

import pytest
from absent_gpus import TARGETS, compile_all, graph_kernels
from fused_products import DECODERS, DecoderLayer, mlp_operands, mlp_step

import miniflow as flow

pytestmark = pytest.mark.kernels


def compile_those_named(prefixes, kernels, target):
    for prefix in prefixes:
        found = [kernel for kernel in kernels if kernel.name.startswith(prefix)]
        assert found, prefix
        compile_all(found[:3], TARGETS[target])


@pytest.mark.parametrize("name", ["gate", "dropout"])
@pytest.mark.parametrize("sizes", [(3, 37, 72, 288), (5, 1031, 136, 1552)])
def test_the_hopper_product(name, sizes, monkeypatch):
    def run():
        operands = mlp_operands(*sizes, flow.bfloat16, "cuda")
        flow.nn.Graph.trace(mlp_step)(name, *operands)

    compile_those_named(["gemm_"], graph_kernels(run, TARGETS["sm_90a"], monkeypatch), "sm_90a")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", DECODERS[1::2], ids=str)
def test_the_decoding_kernels(case, target, monkeypatch):
    *sizes, dtype = case

    @flow.no_grad()
    def run():
        x = flow.empty(sizes[:2], dtype=getattr(flow, dtype), device="cuda")
        layer = DecoderLayer(*sizes, x.dtype, "cuda")
        flow.nn.Graph.trace(layer)(x, flow.zeros(1, dtype=flow.int64, device="cuda"))

    kernels = graph_kernels(run, TARGETS[target], monkeypatch)
    compile_those_named(["matvec_", "attend_single_queries"], kernels, target)


@pytest.mark.parametrize("target", TARGETS)
def test_the_grouped_gradients(target, monkeypatch):
    def run():
        model = flow.nn.Sequential(*(flow.nn.Linear(32, 32, device="cuda") for _ in range(3)))

        def step(x):
            with flow.autocast("cuda", flow.bfloat16):
                return flow.autograd.grad(model(x).square().sum(), list(model.parameters()))

        flow.nn.Graph.trace(step)(flow.empty(40, 32, device="cuda"))

    kernels = graph_kernels(run, TARGETS[target], monkeypatch)
    compile_those_named(["grouped_gradients"], kernels, target)
