"""Plans the op table for GPUs that are not here, and compiles the kernels with NVRTC.

Slow, so `make test` leaves it out: run `make kernels`.
"""

import os
import re

import pytest
from absent_gpus import TARGETS, compile_all, kernels_of
from harness import TOLERANCE, Sample
from table import CASES

from miniflow.runtime import params
from miniflow.runtime.cuda.kernel import Kernel

pytestmark = pytest.mark.kernels
COMPILES_ALL = bool(os.environ.get("MINIFLOW_ALL_KERNELS"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_op_table_compiles(case, target):
    """Every draw is planned for every target.

    Instances differ little and are many, so the targets share them, unless MINIFLOW_ALL_KERNELS is
    set: sm_75 takes the 16-bit ones, and sm_90a the others. Each target also compiles one instance
    of each kernel, though only those two take the generated ones, one of each name.
    """
    instances, functions = {}, {}
    for dtype in case.cuda_dtypes or case.dtypes:
        is_own_share = target == ("sm_75" if dtype.endswith("float16") else "sm_90a")
        for number in range(case.draws):
            sample, differentiate = (
                Sample(case, dtype, number),
                case.gradient and dtype in TOLERANCE,
            )
            tensors = sample.tensors("cpu", requires_grad=differentiate)

            def run(sample=sample, tensors=tensors, differentiate=differentiate):
                results = sample.run(tensors)
                return differentiate and sample.gradients(tensors, results)

            for kernel in kernels_of(run, TARGETS[target]):
                function = kernel.name.split("<")[0]
                is_generated = function.startswith("elementwise")
                if COMPILES_ALL or (is_own_share and not is_generated):
                    functions[function] = instances[kernel] = kernel
                if target in ("sm_75", "sm_90a") or not is_generated:
                    functions.setdefault(function, kernel)
    compile_all({*instances, *functions.values()}, TARGETS[target])


@pytest.mark.parametrize(
    "file", [name for name in params.sources() if re.fullmatch(r"cuda/.*\.(cu|cuh)", name)]
)
def test_python_reads_each_struct_as_the_compiler_lays_it_out(file):
    names = set(re.findall(r"MF_PARAMS\((\w+Params)\) p\)\s*[{;]", params.sources()[file]))
    checks = [f"static_assert(sizeof({name}) == {8 * params.layout(name)[0]});" for name in names]
    source = "\n".join([f'#include "{file}"', *checks, "__global__ void nothing() {}"])
    compile_all([Kernel(source, "nothing")], TARGETS["sm_90a"])


def test_a_gpu_that_nvrtc_does_not_know_gets_the_nearest_target_or_ptx(monkeypatch):
    from miniflow.runtime.cuda import nvrtc

    kernel = Kernel("__global__ void nothing() {}", "nothing")
    assert b".target sm_75" in nvrtc.compile_kernel(kernel, nvrtc.target_for(75, as_ptx=True)).image
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 90, 100]))
    targets = [nvrtc.target_for(each) for each in (75, 89, 90, 103, 130)]
    assert targets == ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"]
