"""What can be learnt of the wheels in dist/ without running them. `make wheels` runs this."""

import re
import subprocess
import sys
import zipfile

import pytest
from macholib import mach_o
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable
from paths import ROOT

from scripts.build_wheels import PLATFORMS


def wheel_of(name):
    (wheel,) = (ROOT / "dist").glob(f"miniflow-*-cp311-abi3-{PLATFORMS[name].wheel_tag}.whl")
    return wheel


def extension_of(name):
    """Its file's name and contents."""
    with zipfile.ZipFile(wheel_of(name)) as archive:
        (member,) = (x for x in archive.namelist() if x.endswith((".so", ".pyd", ".lib", ".pdb")))
        return member, archive.read(member)


def output_of(*arguments):
    done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("name", PLATFORMS)
def test_it_keeps_to_the_stable_abi(name):
    assert '"is_abi3": true' in output_of("abi3audit", "--strict", "--report", wheel_of(name))


@pytest.mark.parametrize("name", PLATFORMS)
def test_it_has_the_kernels_for_each_instruction_set(name):
    member, contents = extension_of(name)
    assert member == "miniflow/runtime/_native" + (".pyd" if name == "windows" else ".abi3.so")
    is_x86 = name in ("linux", "windows")
    expected = {b"baseline", b"avx2", b"avx512"} if is_x86 else {b"baseline"}
    assert set(re.findall(rb"miniflow_([a-z0-9]+)_gemm\0", contents)) == expected


@pytest.mark.parametrize("name", ["linux", "arm"])
def test_a_linux_wheel_needs_no_newer_system_than_it_says(name):
    report = " ".join(output_of("auditwheel", "show", wheel_of(name)).split())
    glibc = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', report)
    assert glibc and int(glibc[1]) <= 28, report


@pytest.fixture
def mac_library(tmp_path):
    (path := tmp_path / "_native.abi3.so").write_bytes(extension_of("macos")[1])
    return MachO(str(path))


def test_macos_11_on_arm_would_load_the_library(mac_library):
    (header,) = mac_library.headers
    commands = {load.cmd: command for load, command, _ in header.commands}
    assert mach_o.CPU_TYPE_NAMES[header.header.cputype] == "ARM64"
    assert commands[mach_o.LC_BUILD_VERSION].minos == 11 << 16
    assert mach_o.LC_CODE_SIGNATURE in commands  # Apple's processors run no unsigned code
    assert [path for *_, path in header.walkRelocatables()] == ["/usr/lib/libSystem.B.dylib"]


def test_the_mac_library_leaves_only_pythons_names_open(mac_library):
    """The link lets any name stay undefined, so a missing function would show only at import."""
    symbols, lib_system = SymbolTable(mac_library).undefsyms, 1  # the first library that it names
    left_open = [name for symbol, name in symbols if symbol.n_desc >> 8 != lib_system]
    assert left_open and [name for name in left_open if not re.match(b"_+Py", name)] == []


def test_pip_would_install_it_on_a_mac_with_a_later_python(tmp_path):
    """pip reads markers as for this machine, so it cannot be asked about the requirements too."""
    mac = "--platform=macosx_14_0_arm64", "--python-version=3.13", "--only-binary=:all:"
    output_of("pip", "install", "--no-deps", f"--target={tmp_path}", *mac, wheel_of("macos"))
    assert (tmp_path / "miniflow/runtime/_native.abi3.so").exists()
