"""Builds the wheels of every platform on one Linux machine: `python -m scripts.build_wheels dist`.

zig is the compiler. Each target's Python, whose headers it needs, comes from conda-forge.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
WORK = ROOT / "build" / "platforms"
PYTHON_VERSION = "3.11"  # the oldest supported; later versions run the same wheel (stable ABI)


class Platform(NamedTuple):
    zig_target: str
    conda_name: str
    wheel_tag: str

    @property
    def folder(self) -> Path:
        return WORK / self.conda_name


PLATFORMS = {
    "linux": Platform("x86_64-linux-gnu.2.28", "linux-64", "manylinux_2_28_x86_64"),
    "arm": Platform("aarch64-linux-gnu.2.28", "linux-aarch64", "manylinux_2_28_aarch64"),
    "macos": Platform("aarch64-macos.11.0", "osx-arm64", "macosx_11_0_arm64"),
    "windows": Platform("x86_64-windows-gnu", "win-64", "win_amd64"),
}


def run(*command: str | Path, **variables: str) -> None:
    subprocess.run(command, env=os.environ | variables, stdin=subprocess.DEVNULL, check=True)


def require(program: str, package: str) -> None:
    if not shutil.which(program):
        sys.exit(f"{program} is missing: install {package}")


def python_of(platform: Platform) -> Path:
    """The folder of that platform's Python, which is fetched once."""
    prefix = platform.folder / "python"
    if not (fetched := prefix / "fetched").exists():
        require("micromamba", "it from conda-forge")
        shutil.rmtree(prefix, ignore_errors=True)
        place = "--prefix", prefix, "--platform", platform.conda_name, "--channel", "conda-forge"
        run("micromamba", "create", "--quiet", "--yes", *place, f"python={PYTHON_VERSION}")
        fetched.touch()
    return prefix


def build_sdist(out: Path) -> Path:
    run(sys.executable, "-m", "build", "--quiet", "--no-isolation", "--sdist", "-o", out, ROOT)
    return max(out.glob("*.tar.gz"), key=os.path.getmtime)


def build_wheel(platform: Platform, sdist: Path, out: Path, **variables: str) -> Path:
    """Build a wheel from a fresh copy of the sdist, so no file of another build gets into it."""
    print(f"Building the wheel for {platform.wheel_tag}", flush=True)
    shutil.rmtree(unpacked := platform.folder / "source", ignore_errors=True)
    with tarfile.open(sdist) as archive:
        archive.extractall(unpacked, filter="data")
    (source,) = unpacked.iterdir()
    run(
        *(sys.executable, "-m", "build", "--quiet", "--no-isolation", "--wheel", "-o", out),
        f"--config-setting=--build-option=--plat-name={platform.wheel_tag}",
        source,
        MINIFLOW_TARGET=platform.zig_target,
        MINIFLOW_TARGET_PYTHON=str(python_of(platform)),
        **variables,
    )
    return max(out.glob(f"*-{platform.wheel_tag}.whl"), key=os.path.getmtime)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    sdist = build_sdist(out)
    for name in sys.argv[2:] or PLATFORMS:
        build_wheel(PLATFORMS[name], sdist, out)
