"""Builds the Arm and the Windows wheel, and tests them under qemu and Wine: `make platforms`."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from scripts.build_wheels import (
    PLATFORMS,
    PYTHON_VERSION,
    ROOT,
    WORK,
    Platform,
    build_sdist,
    build_wheel,
    python_of,
    require,
    run,
)

OP_TABLE = "tests/ops/test_ops.py::test_values_and_gradients"
# Each entry is the arguments of one run of pytest.
TESTS = [
    [OP_TABLE, "-k", "cpu-float32-eager"],
    ["tests/serialization", "tests/utils", "tests/cli/test_processes.py"],
    ["tests/primitives/test_cpu_gemm.py", "tests/runtime/test_cpu_runtime.py"],
]
SHORT_CASES = "gelu_tanh", "layer_norm_affine", "fused_apply_rotary_emb", "linear", "attention"
SHORT_TESTS = [
    [
        *(f"{OP_TABLE}[{x}-cpu-{t}-eager]" for x in SHORT_CASES for t in ("float32", "float16")),
        "tests/serialization/test_serialization.py",
        "tests/utils/test_data_workers.py::test_workers_change_neither_batches_nor_order",
        "tests/cli/test_processes.py",
        "tests/runtime/test_cpu_runtime.py::test_products_do_not_depend_on_the_threads[2-3001-500]",
    ]
]
SHORT_FLAGS = "-O1"

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
# safetensors calls this function of Windows 10, which Wine 8 lacks.
RANDOM_BYTES = """
extern "C" unsigned char SystemFunction036(void* bytes, unsigned long count);
extern "C" __declspec(dllexport) int ProcessPrng(void* bytes, unsigned long long count) {
  return SystemFunction036(bytes, count);
}
"""


def install(wheel: Path, site: Path, *tags: str) -> None:
    """Install the wheel and pytest into another platform's `site` folder.

    colorama is named explicitly, because pip evaluates environment markers for this machine and
    would leave it out.
    """
    for old in site.glob("miniflow*"):
        shutil.rmtree(old)
    options = ["--quiet", "--upgrade", "--only-binary=:all:", f"--python-version={PYTHON_VERSION}"]
    options += [f"--target={site}", *(f"--platform={tag}" for tag in tags)]
    run(sys.executable, "-m", "pip", "install", *options, wheel, "pytest", "colorama")


def under_qemu(platform: Platform, wheel: Path) -> tuple[list[str], dict[str, str]]:
    """The command that starts this platform's Python with the wheel, and its variables."""
    prefix = python_of(platform)
    tags = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 29)]
    site = prefix / f"lib/python{PYTHON_VERSION}/site-packages"
    install(wheel, site, *tags, "manylinux2014_aarch64")
    # Python sees this script as its own executable, so the processes that Python starts are
    # emulated too. The processor is named because NumPy's products raise false warnings on qemu's
    # default.
    script, python = prefix / "bin/emulated-python", prefix / f"bin/python{PYTHON_VERSION}"
    qemu = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", ARM_LIBRARIES, "-0", script, python]
    script.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, qemu))} "$@"\n')
    script.chmod(0o755)
    # qemu 7 crashes if a process with threads forks and the child then starts a thread, so the
    # tests start with one thread. The thread pool's tests, which run after the DataLoader's, choose
    # their own thread counts.
    not_emulated = "tests/runtime/test_cpu_runtime.py::test_a_child_forked_during_a_job"
    return [str(script)], {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": f"--deselect={not_emulated}"}


def under_wine(platform: Platform, wheel: Path) -> tuple[list[str], dict[str, str]]:
    prefix = python_of(platform)
    install(wheel, prefix / "Lib/site-packages", platform.wheel_tag)
    (source := platform.folder / "random_bytes.cpp").write_text(RANDOM_BYTES)
    # These flags match the extension's link step, so zig reuses the libraries that it built then.
    zig = sys.executable, "-m", "ziglang", "c++", "-target", platform.zig_target, "-O2", "-s"
    run(*zig, "-shared", source, "-ladvapi32", "-o", prefix / "bcryptprimitives.dll")
    no_dialogs = "mscoree,mshtml,winemenubuilder.exe=;winedbg.exe=d"
    variables = {"WINEPREFIX": str(platform.folder / "wine"), "WINEDEBUG": "-all"}
    run("wine", "wineboot", "--init", WINEDLLOVERRIDES=no_dialogs, **variables)
    # Wine's C runtime lacks functions that NumPy calls, so prefer the runtime that comes with
    # Python.
    variables["WINEDLLOVERRIDES"] = f"{no_dialogs};ucrtbase=n,b"
    return ["wine", str(prefix / "python.exe")], variables


EMULATORS = {"arm": under_qemu, "windows": under_wine}


def passes(name: str, sdist: Path, is_short: bool) -> bool:
    platform = PLATFORMS[name]
    settings = {"CXXFLAGS": SHORT_FLAGS, "MINIFLOW_BUILD_ISA": "baseline"} if is_short else {}
    wheel = build_wheel(platform, sdist, platform.folder, **settings)
    python, variables = EMULATORS[name](platform, wheel)
    # The tests run from a copy, where they can import only the wheel.
    shutil.rmtree(home := platform.folder / "home", ignore_errors=True)
    shutil.copytree(ROOT / "tests", home / "tests")
    shutil.copy(ROOT / "setup.cfg", home)
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": ""}
    statuses = []
    for arguments in SHORT_TESTS if is_short else TESTS:
        print(f"Testing on {name}: {arguments[0]} ...", flush=True)
        # Under Wine, Python does not start if its output is a file, so it gets a pipe.
        done = subprocess.run(
            [*python, "-m", "pytest", "-q", *arguments],
            cwd=home,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        print(done.stdout.decode(errors="replace"), flush=True)
        statuses.append(done.returncode)
    return not any(statuses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=EMULATORS, help="one platform instead of both")
    parser.add_argument("--short", action="store_true", help="a quick build, and a few tests")
    args = parser.parse_args()
    names = [args.only] if args.only else list(EMULATORS)
    if "arm" in names:
        require("qemu-aarch64", "qemu-user")
        if not (ARM_LIBRARIES / "lib/libstdc++.so.6").exists():
            sys.exit("Arm's system libraries are missing: install libstdc++6-arm64-cross")
    if "windows" in names:
        require("wine", "wine and wine64")
    sdist = build_sdist(WORK)
    if failed := [name for name in names if not passes(name, sdist, args.short)]:
        sys.exit(f"The tests failed on {' and '.join(failed)}")


if __name__ == "__main__":
    main()
