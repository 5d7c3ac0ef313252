"""Names a CUDA kernel. Planners do that with no GPU and no NVIDIA library at hand."""

from __future__ import annotations

from typing import NamedTuple

from miniflow.base import dtypes


class Kernel(NamedTuple):
    source: str  # may #include anything under csrc/
    name: str  # a C++ expression, such as "scale<float, 4>"


def kernel(file: str, function: str, *template_arguments: dtypes.dtype | int | str) -> Kernel:
    """Name an instance of a kernel template in csrc/cuda.

    Each instance is compiled separately, so never make a tensor's length a template argument.
    """
    return Kernel(f'#include "cuda/{file}"\n', instance_name(function, *template_arguments))


def instance_name(function: str, *template_arguments: dtypes.dtype | int | str) -> str:
    spelled = [_in_cpp(argument) for argument in template_arguments]
    return f"{function}<{', '.join(spelled)}>" if spelled else function


def _in_cpp(value: dtypes.dtype | int | str) -> str:
    if isinstance(value, dtypes.dtype):
        return value._c_type
    return str(value).lower() if isinstance(value, bool) else str(value)
