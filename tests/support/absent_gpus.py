"""Plans ops for GPUs that are not here, and compiles their kernels with NVRTC."""

import miniflow as flow
from miniflow.base.meta import Meta
from miniflow.core.call import make_plan
from miniflow.core.modes import switched
from miniflow.runtime.plan import Gpu

TARGETS = {"sm_80": Gpu(80, 108, 163 << 10), "sm_90a": Gpu(90, 132, 227 << 10)}
CUDA = flow.device("cuda:0")


def on_gpu(meta):
    if meta is None or meta.is_number:
        return meta
    return Meta(meta.shape, meta.dtype, CUDA, meta.strides, meta.aligned)


def kernels_of(function, gpu):
    """The kernels that the ops which `function` runs on the CPU would launch on `gpu`."""
    calls, kernels = {}, {}
    with switched(observers=(lambda call, *_: calls.setdefault(call),)):
        function()
    for call in calls:
        if call.view_offsets is None:
            operands, outputs = tuple(map(on_gpu, call.operands)), tuple(map(on_gpu, call.outputs))
            plan = make_plan(call.expr, operands, outputs, CUDA, gpu)
            kernels.update((step.kernel, None) for step in plan.steps if step.kernel)
    return list(kernels)


def compile_all(kernels, gpu):
    from miniflow.runtime.cuda.nvrtc import compile_kernel

    for kernel in kernels:
        assert compile_kernel(kernel, gpu.capability).cubin.startswith(b"\x7fELF")
