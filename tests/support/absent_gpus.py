"""Plans ops for GPUs that are not here, and compiles their kernels with NVRTC."""

import contextlib
import ctypes
from unittest import mock

import miniflow as flow
from miniflow.base.meta import Meta
from miniflow.core.call import make_plan, prepare
from miniflow.core.modes import switched
from miniflow.primitives.attention import problem
from miniflow.runtime.backend import backend_of
from miniflow.runtime.cpu import CpuBackend
from miniflow.runtime.cuda import loader
from miniflow.runtime.cuda.transfer import TransferStep
from miniflow.runtime.host import HostStep
from miniflow.runtime.plan import Gpu, round_up
from miniflow.runtime.storage import BorrowedStorage

TARGETS = {
    "sm_75": Gpu(75, 40, 64 << 10),
    "sm_80": Gpu(80, 108, 163 << 10),
    "sm_90a": Gpu(90, 132, 227 << 10),
    "sm_120": Gpu(120, 170, 99 << 10),
}
CUDA = flow.device("cuda:0")


def on_gpu(meta):
    if meta is None or meta.is_number:
        return meta
    return Meta(meta.shape, meta.dtype, CUDA, meta.strides, meta.aligned)


def kernels_of(function, gpu):
    """The kernels that the ops which `function` runs on the CPU would launch on `gpu`."""
    calls, kernels = {}, {}
    with (
        switched(observers=(lambda call, *_: calls.setdefault(call),)),
        mock.patch.object(problem, "backend_of", lambda device: PretendBackend(gpu)),  # wide heads
    ):
        function()
    for call in calls:
        if call.view_offsets is None and "cuda" in call.expr.planned_on:
            operands, outputs = tuple(map(on_gpu, call.operands)), tuple(map(on_gpu, call.outputs))
            plan = make_plan(call.expr, operands, outputs, CUDA, gpu)
            assert all(getattr(step, "shared_bytes", 0) <= gpu.shared_bytes for step in plan.steps)
            kernels.update((step.kernel, None) for step in plan.steps if step.kernel)
    return list(kernels)


class PretendBackend:
    """Hands out addresses with no memory behind them, and notes the steps of replays."""

    def __init__(self, gpu):
        self.gpu, self.steps, self.end = gpu, [], 1 << 40

    def allocate(self, nbytes):
        start, self.end = self.end, self.end + round_up(nbytes + 1, 512)
        return BorrowedStorage(start, nbytes, None)

    def launcher(self, steps):
        return lambda *arguments: None

    def quickest(self, plans):
        return plans

    def replayer(self, plans, tune=False):
        ways = [way for bound in plans for way in (bound, bound.rival) if way]
        self.steps += [step for way in ways for step in way.steps]
        return lambda: None


class SecondCpu(CpuBackend):
    """Stands in for "cuda" with the CPU's kernels, so that transfers have real values to move."""

    def launcher(self, steps):
        return super().launcher([moving(x) if isinstance(x, TransferStep) else x for x in steps])


def moving(step):
    def run(arguments):
        to, origin = (arguments[x.slot] + x.offset for x in (step.target, step.source))
        ctypes.memmove(to, origin, step.source.meta.nbytes)

    return HostStep(step.name, run)


@contextlib.contextmanager
def cuda_as(backend, monkeypatch):
    monkeypatch.setattr(loader, "cuda_backend", lambda index: backend)
    try:
        backend_of.cache_clear(), prepare.cache_clear()
        yield
    finally:
        backend_of.cache_clear(), prepare.cache_clear()


def graph_kernels(function, gpu, monkeypatch):
    """The kernels of the graphs that `function` builds on "cuda", were that `gpu`."""
    with cuda_as(backend := PretendBackend(gpu), monkeypatch):
        function()
    return list(dict.fromkeys(step.kernel for step in backend.steps if step.kernel))


def compile_all(kernels, gpu):
    from miniflow.runtime.cuda.nvrtc import compile_kernel, target_for

    for kernel in kernels:
        assert compile_kernel(kernel, target_for(gpu.capability)).image.startswith(b"\x7fELF")
