"""Compiles kernels to machine code, through a cache on disk. Needs no GPU."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from miniflow.runtime.cuda.disk_cache import cached_path, read_cached, write_cached
from miniflow.runtime.cuda.kernel import Kernel
from miniflow.runtime.params import sources

WAITS = b"griddepcontrol.wait"


class Binary(NamedTuple):
    symbol: bytes  # the kernel's mangled name
    entry: bytes  # WAITS if the kernel calls enter_kernel and so may start early, or else empty
    image: bytes  # machine code, or else PTX, which the driver compiles as it loads it


def target_for(capability: int, as_ptx: bool = False) -> str:
    """The architecture to compile for.

    A GPU that NVRTC does not know gets the code of an earlier GPU of its generation, or else PTX.
    """
    known = max(each for each in _check(nvrtc.nvrtcGetSupportedArchs()) if each <= capability)
    if as_ptx or known // 10 != capability // 10:
        return f"compute_{known}"
    return "sm_90a" if capability == 90 else f"sm_{known}"  # the "a" unlocks wgmma and the like


def compile_kernel(kernel: Kernel, target: str) -> Binary:
    options = [f"--gpu-architecture={target}", "--std=c++17", "--device-as-default-execution-space"]
    headers = {name: sources()[name] for name in sorted(_included_by(kernel.source))}
    path = cached_path(Binary._fields, kernel, headers, options, nvrtc.nvrtcVersion()[1:])
    if (data := read_cached(path)) is None:
        data = b"\0".join(_compile(kernel, headers, options))
        write_cached(path, data)
    return Binary(*data.split(b"\0", 2))


@functools.lru_cache(maxsize=256)
def _included_by(source: str) -> frozenset[str]:
    direct = [name for name in re.findall(r'#include "(.+?)"', source) if name in sources()]
    return frozenset(direct).union(*(_included_by(sources()[name]) for name in direct))


def _compile(kernel: Kernel, headers: dict[str, str], options: list[str]) -> Binary:
    texts, names = ([text.encode() for text in part] for part in (headers.values(), headers))
    source, name = kernel.source.encode(), kernel.name.encode()
    program = _check(nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(names), texts, names))
    try:
        _check(nvrtc.nvrtcAddNameExpression(program, name))
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if failed:
            log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            _check(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {kernel.name}:\n{log[:-1].decode()}")
        if cubin := bytes(_check(nvrtc.nvrtcGetCUBINSize(program))):
            _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        ptx = bytes(_check(nvrtc.nvrtcGetPTXSize(program)))
        _check(nvrtc.nvrtcGetPTX(program, ptx))
        symbol = _check(nvrtc.nvrtcGetLoweredName(program, name))
        return Binary(symbol, WAITS * (WAITS in ptx), cubin or ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"NVRTC failed: {result[0].name}")
    return result[-1]
