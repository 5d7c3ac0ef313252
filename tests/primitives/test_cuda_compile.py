"""Plans the op table for GPUs that are not here, and compiles the kernels with NVRTC.

Slow, so `make test` leaves it out: run `make kernels`.
"""

import re

import pytest
from absent_gpus import TARGETS, compile_all, kernels_of
from harness import TOLERANCE, Sample
from table import CASES

from miniflow.runtime import params
from miniflow.runtime.cuda.kernel import Kernel

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_op_table_compiles(case, target):
    """Every draw is planned, and every kernel compiled for both targets.

    Instances differ little and are many, so the targets share them: sm_80 takes those for float16,
    and sm_90a the others. Of the generated kernels, one of each name is compiled.
    """
    instances, functions = {}, {}
    for dtype in case.cuda_dtypes or case.dtypes:
        is_own_share = (dtype == "float16") == (target == "sm_80")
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
                if is_own_share and not function.startswith("elementwise"):
                    functions[function] = instances[kernel] = kernel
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
