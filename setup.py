"""Builds the CPU extension: the runtime once, and each kernel file once per instruction set.

The kernels use GNU vector types, so the compiler is GCC or Clang. Windows builds and
cross-compilation use the Clang in the ziglang package. docs/platforms.md lists the settings.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

# These flags let loops vectorise. -ffast-math is left out, since NaN and infinity must survive.
VECTORISE = ["-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
FLAGS = ["-std=c++17", "-O3", "-g0", "-DNDEBUG", "-fPIC", "-fwrapv", "-fvisibility=hidden"]
WARNINGS = ["-Wall", "-Wno-psabi"]
# For `make sanitize`.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1"]
CHECKS = SANITIZERS if os.environ.get("MINIFLOW_SANITIZE") else []
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, *(f"-mavx512{part}" for part in ("f", "dq", "bw", "vl"))]
# The oldest instruction set comes first. The linker keeps the first copy of an inline library
# function, and that copy must run on every processor whose kernels call it.
X86_SETS = {"baseline": [], "avx2": AVX2, "avx512": [*AVX512, "-mprefer-vector-width=512"]}

# TARGET is a platform as zig names it, and PYTHON is the folder of a Python for that platform.
ON_WINDOWS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}
TARGET = os.environ.get("MINIFLOW_TARGET") or ON_WINDOWS.get(sysconfig.get_platform(), "")
PYTHON = os.environ.get("MINIFLOW_TARGET_PYTHON")
FOR_WINDOWS = "windows" in TARGET
FOR_MACOS = "macos" in TARGET if TARGET else sys.platform == "darwin"


def words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def compiler() -> list[str]:
    if TARGET:
        return [sys.executable, "-m", "ziglang", "c++", "-target", TARGET]
    return words_of("CXX") or ["c++"]


def run(*arguments: str) -> str:
    command = [*compiler(), *arguments]
    try:
        return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    except FileNotFoundError:
        ways = "install g++ on Linux, or run `xcode-select --install` on macOS"
        raise CompileError(f"there is no C++ compiler called {command[0]}: {ways}") from None
    except subprocess.CalledProcessError:
        raise CompileError(f"this command failed: {shlex.join(command)}") from None


def native_x86_set() -> str:
    macros = run("-march=native", "-dM", "-E", "-x", "c++", "-")
    return "avx512" if "__AVX512VL__" in macros else "avx2" if "__AVX2__" in macros else "baseline"


def instruction_sets() -> dict[str, list[str]]:
    """The instruction sets to build, with their flags: all, unless MINIFLOW_BUILD_ISA picks one."""
    is_x86 = (TARGET or platform.machine()).startswith("x86_64")
    sets = X86_SETS if is_x86 else {"baseline": []}
    name = os.environ.get("MINIFLOW_BUILD_ISA")
    if name == "native":
        name = native_x86_set() if is_x86 else "baseline"
    if name and name not in sets:
        raise OptionError(f"MINIFLOW_BUILD_ISA must be native or one of {[*sets]}, got {name!r}")
    return {name: sets[name]} if name else sets


def compile_flags() -> list[str]:
    headers = next(Path(PYTHON).glob("include/**/Python.h")).parent if PYTHON else None
    found = ["-Icsrc", f"-I{headers or sysconfig.get_path('include')}"]
    return [*FLAGS, *WARNINGS, *VECTORISE, *found, *CHECKS, *words_of("CXXFLAGS")]


def link_flags() -> list[str]:
    if FOR_WINDOWS:
        libraries = [str(Path(PYTHON or sys.base_prefix, "libs", "python3.lib"))]
    else:
        libraries = ["-undefined", "dynamic_lookup"] if FOR_MACOS else ["-pthread", "-ldl"]
    # zig compiles its C++ standard library during the first link, using the link's flags.
    release = ["-O2", "-s"] if TARGET else []
    return ["-shared", *release, *libraries, *CHECKS, *words_of("LDFLAGS")]


class BuildPerInstructionSet(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".pyd" if FOR_WINDOWS else ".abi3.so")

    def build_extension(self, ext: Extension) -> None:
        common = compile_flags()

        def compile_one(job: tuple[Path, str, list[str]]) -> str:
            source, prefix, flags = job
            result = os.path.join(self.build_temp, f"{prefix}-{source.stem}.o")
            run(*common, *flags, "-c", str(source), "-o", result)
            return result

        jobs = [(Path(source), "runtime", []) for source in ext.sources]
        for name, flags in instruction_sets().items():
            for source in sorted(Path("csrc/cpu/kernels").glob("*.cpp")):
                jobs.append((source, name, [*flags, f"-DMF_ISA={name}"]))
        library = self.get_ext_fullpath(ext.name)
        self.mkpath(self.build_temp)
        self.mkpath(os.path.dirname(library))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        # Link in the build folder, since a Windows linker leaves an import library by its output.
        linked = os.path.join(self.build_temp, os.path.basename(library))
        run(*objects, *link_flags(), "-o", linked)
        self.copy_file(linked, library)


setup(
    # The kernel sources ship inside the package: NVRTC compiles from them at run time.
    packages=[*find_packages(include=["miniflow*"]), "miniflow.csrc"],
    package_dir={"miniflow": "miniflow", "miniflow.csrc": "csrc"},
    ext_modules=[
        Extension(
            "miniflow.runtime._native",
            sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp")),
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildPerInstructionSet},
)
