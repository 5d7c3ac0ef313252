"""Builds the CPU extension: the runtime once, and each kernel file once per instruction set."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# No -ffast-math: NaN and infinity must survive. These three only let loops vectorise.
VECTORISE = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
FLAGS = ["-std=c++17", "-O3", "-g0", "-fwrapv", "-fvisibility=hidden", "-Wno-psabi", "-Icsrc"]
# For `make sanitize`.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]
CHECKS = SANITIZERS if os.environ.get("MINIFLOW_SANITIZE") else []
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, *(f"-mavx512{part}" for part in ("f", "dq", "bw", "vl"))]

# Lowest first. The linker keeps the first copy of an inline library function, and that copy must
# run on every processor that can reach it.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": [*AVX512, "-mprefer-vector-width=512"]}


class BuildPerInstructionSet(build_ext):
    def build_extension(self, ext: Extension) -> None:
        def compile_one(job: tuple[Path, str, list[str]]) -> str:
            source, folder, flags = job
            return self.compiler.compile(
                [str(source)],
                output_dir=os.path.join(self.build_temp, folder),
                extra_postargs=FLAGS + VECTORISE + flags + CHECKS,
            )[0]

        jobs = [(Path(source), "runtime", []) for source in ext.sources]
        for name, flags in INSTRUCTION_SETS.items():
            for source in sorted(Path("csrc/cpu/kernels").glob("*.cpp")):
                jobs.append((source, name, [*flags, f"-DMF_ISA={name}"]))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(ext.name),
            libraries=["dl"],
            extra_postargs=CHECKS,
            target_lang="c++",
        )


setup(
    # The kernel sources ship inside the package: NVRTC compiles from them at run time.
    packages=[*find_packages(include=["miniflow*"]), "miniflow.csrc"],
    package_dir={"miniflow": "miniflow", "miniflow.csrc": "csrc"},
    ext_modules=[
        Extension(
            "miniflow.runtime._native",
            sorted(str(path) for path in Path("csrc/cpu").glob("*.cpp")),
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildPerInstructionSet},
)
