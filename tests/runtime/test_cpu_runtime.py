"""The CPU kernels under each instruction set and thread count, and the pool that runs them."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import Sample, to_numpy
from paths import TESTS
from table import CASES

import miniflow as flow
from miniflow.ops.fused.attention import attention
from miniflow.runtime import cpu

# At least one case for each kind of kernel.
SLICE = [
    *("exp", "where", "gelu_tanh", "bias_add", "sum_long", "amax", "softmax"),
    *("cross_entropy_rows", "layer_norm_affine", "fused_apply_rotary_emb"),
    *("linear", "matmul_large", "attention", "attention_decoding"),
]


@pytest.fixture(autouse=True)
def restored_thread_count():
    count = flow.get_num_threads()
    yield
    flow.set_num_threads(count)


def run_python(*arguments, **environment):
    command, variables = [sys.executable, *arguments], os.environ | environment
    return subprocess.run(command, env=variables, cwd=TESTS.parent, capture_output=True, text=True)


@pytest.mark.parametrize("name", sorted({*cpu.AVAILABLE_SETS} - {cpu.INSTRUCTION_SET}))
def test_the_other_instruction_sets(name):
    table = [
        f"{TESTS}/ops/test_ops.py::test_values_and_gradients[{case}-cpu-{dtype}-eager]"
        for case in SLICE
        for dtype in ("float32", "bfloat16")
    ]
    edges = [f"{TESTS}/primitives/test_cpu_gemm.py", f"{TESTS}/ops/fused/test_attention_edges.py"]
    options = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
    threads = {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}  # ours, and NumPy's
    settings = {"MINIFLOW_ISA": name, "CUDA_VISIBLE_DEVICES": "", **threads}
    done = run_python(*options, *table, *edges, **settings)
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_unknown_instruction_set_is_refused():
    done = run_python("-c", "import miniflow", MINIFLOW_ISA="mmx")
    assert "MINIFLOW_ISA must be one of" in done.stderr


def assert_same_bits_on_any_threads(compute):
    results = []
    for count in (1, 2, 7, 16, 3):
        flow.set_num_threads(count)
        flow.manual_seed(0)
        results.append([to_numpy(x) for x in compute()])
    for result in results[1:]:
        for actual, expected in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", SLICE)
def test_table_results_do_not_depend_on_the_threads(name):
    sample = Sample(CASES[name], "float32", 0)

    def compute():
        tensors = sample.tensors("cpu", requires_grad=True)
        results = sample.run(tensors)
        return [*results, *sample.gradients(tensors, results)]

    assert_same_bits_on_any_threads(compute)


@pytest.mark.parametrize(("m", "n", "k"), [(200, 333, 300), (2, 3001, 500), (3001, 1, 500)])
def test_products_do_not_depend_on_the_threads(m, n, k):
    x, weight, bias = flow.randn(m, k), flow.randn(n, k), flow.randn(n)
    columns = weight.t().contiguous()
    linear = flow.nn.functional.linear
    assert_same_bits_on_any_threads(lambda: [linear(x, weight, bias), x @ columns])


@pytest.mark.parametrize(("queries", "dropout_p"), [(1, 0.0), (530, 0.0), (130, 0.1)])
def test_attention_does_not_depend_on_the_threads(queries, dropout_p):
    shapes = [(2, queries, 6, 16), (2, 200, 2, 16), (2, 200, 2, 16), (1, 6, queries, 200)]
    leaves = [flow.randn(shape, requires_grad=True) for shape in shapes]

    def compute():
        out = attention(*leaves[:3], bias=leaves[3], dropout_p=dropout_p)
        return [out, *flow.autograd.grad(out, leaves, out.detach())]

    assert_same_bits_on_any_threads(compute)


def check_products(seed, repeats=1):
    x = np.random.default_rng(seed).integers(-3, 4, (150, 150))
    tensor, expected = flow.tensor(x).float(), x @ x
    for _ in range(repeats):
        np.testing.assert_array_equal((tensor @ tensor).numpy(), expected)


def test_python_threads_share_the_pool():
    flow.set_num_threads(4)
    with ThreadPoolExecutor(3) as executor:
        running = [executor.submit(check_products, seed, 100) for seed in range(3)]
        for count in (2, 5, 1, 4):
            flow.set_num_threads(count)
            check_products(count, 10)
        for future in running:
            future.result()


def count_threads_after_work():
    check_products(0)
    if sys.platform == "linux":
        assert len(os.listdir("/proc/self/task")) >= 4, "the child has no workers of its own"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_job_gets_its_own_pool():
    flow.set_num_threads(4)
    with ThreadPoolExecutor(1) as executor:
        busy = executor.submit(check_products, 1, 300)
        for _ in range(3):
            child = multiprocessing.get_context("fork").Process(target=count_threads_after_work)
            child.start()
            child.join(60)
            child.kill()
            assert child.exitcode == 0
        busy.result()


def test_the_thread_count_comes_from_the_environment():
    script = "import miniflow; print(miniflow.get_num_threads())"
    assert run_python("-c", script, OMP_NUM_THREADS="5").stdout.strip() == "5"


def test_a_thread_count_must_be_positive():
    with pytest.raises(ValueError, match="positive"):
        flow.set_num_threads(0)
