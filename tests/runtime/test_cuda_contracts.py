"""What CUDA asks of those who share it with threads, processes and other libraries."""

import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import needs_gpu

import miniflow as flow
from miniflow.cli.options import choose_device
from miniflow.runtime.backend import backend_of
from miniflow.runtime.plan import Gpu

cu = pytest.importorskip("cuda.bindings.driver")


def output_of(program):
    command = [sys.executable, "-W", "ignore", "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_acting_as_an_earlier_gpu(monkeypatch):
    pytest.importorskip("cuda.bindings")  # macOS has none
    from miniflow.runtime.cuda.gpus import acting_as

    hopper, ada = Gpu(90, 132, 227 << 10), Gpu(89, 58, 99 << 10)
    for name, real, expected in [
        ("", hopper, hopper),
        ("90", hopper, hopper),
        ("75", hopper, Gpu(75, 132, 64 << 10)),
        ("80", ada, Gpu(80, 58, 99 << 10)),
    ]:
        monkeypatch.setenv("MINIFLOW_CUDA_ARCH", name)
        assert acting_as(real) == expected
    for name in ("90", "sm_75", "70"):
        monkeypatch.setenv("MINIFLOW_CUDA_ARCH", name)
        with pytest.raises(ValueError, match="MINIFLOW_CUDA_ARCH must be one of"):
            acting_as(ada)


def test_a_gpu_that_is_too_old_is_not_counted(monkeypatch):
    pytest.importorskip("cuda.bindings")
    from miniflow.runtime.cuda import gpus

    monkeypatch.setattr(cu, "cuDeviceGetCount", lambda: (0, 3))
    monkeypatch.setattr(gpus, "real_gpu", lambda i: Gpu([61, 75, 70][i], 1, 1))
    assert gpus.usable_ordinals.__wrapped__() == [1]


@pytest.mark.skipif(flow.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_command_says_why_it_chose_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert choose_device("auto") == "cpu"
    assert "using the CPU, since cuda is not available: " in capsys.readouterr().err


@needs_gpu
def test_cuda_tells_whether_it_has_bfloat16():
    assert flow.cuda.is_bf16_supported() == (flow.cuda.get_device_capability() >= (8, 0))
    assert flow.cuda.is_bf16_supported(including_emulation=True)


@needs_gpu
def test_threads_multiply_different_shapes_on_cuda():
    def work(number):
        m, k, n = [(32, 65536, 32), (64, 32768, 48), (16, 49152, 80), (48, 16384, 16)][number]
        a, b = flow.ones(m, k, device="cuda"), flow.full((k, n), number + 1.0, device="cuda")
        product = flow.nn.Graph.trace(flow.matmul) if number == 3 else flow.matmul
        results = flow.stack([product(a, b) for _ in range(100)])
        return (results == k * (number + 1)).all().item()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


@needs_gpu
def test_another_library_s_cuda_context_is_neither_used_nor_lost():
    def work(size):
        x = flow.ones(size, size, device="cuda")
        graph, event = flow.nn.Graph.trace(lambda x: (x @ x).sum()), flow.cuda.Event()
        event.record(), event.synchronize()
        return graph(x).item(), (x @ x).sum().item()

    assert work(2) == (8, 8)
    status, theirs = cu.cuCtxCreate(*[None] * (cu.CUDA_VERSION >= 13000), 0, 0)
    assert not status
    try:
        flow.cuda.empty_cache()
        assert work(3) == (27, 27) and int(cu.cuCtxGetCurrent()[1]) == int(theirs)
    finally:
        cu.cuCtxDestroy(theirs)
    cu.cuCtxSetCurrent(cu.CUcontext(0))
    assert work(4) == (64, 64)


@needs_gpu
def test_a_dlpack_import_spares_another_thread_s_cuda_capture():
    from miniflow.runtime.cuda.capture import capture

    x, found = flow.ones(4, device="cuda"), []
    capsule = flow.utils.dlpack.to_dlpack(x)
    importer = threading.Thread(target=lambda: found.append(flow.from_dlpack(capsule)))
    loans = [x.__dlpack__(stream=2)]

    def record(stream):
        importer.start()
        importer.join(0.2)
        loans.clear()  # the end of this loan waits for every stream too
        cu.cuMemsetD8Async(x.data_ptr(), 0, 16, stream)

    replay = capture(backend_of(x.device), record)
    importer.join()
    replay()
    assert found[0].tolist() == [0] * 4


@needs_gpu
def test_a_forked_child_is_told_why_cuda_fails():
    assert 'get_context("spawn")' in output_of("""
        import os, miniflow as flow
        assert flow.cuda.is_available()
        if os.fork():
            os.wait()
        else:
            flow.ones(1, device="cuda")
    """)


@needs_gpu
def test_cuda_starts_after_the_main_thread_has_returned():
    assert "found 6.0" in output_of("""
        import threading, miniflow as flow
        def late():
            threading.main_thread().join()
            graph = flow.nn.Graph.trace(lambda x: (x + 1).cumsum(0).sum())
            print("found", graph(flow.ones(2, device="cuda")).item())
        threading.Thread(target=late).start()
    """)
