"""Comparison of tensors in tests, as in `torch.testing`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from miniflow.base import dtypes
from miniflow.base.errors import require
from miniflow.core.tensor import Tensor
from miniflow.ops.host import as_tensor

__all__ = ["assert_close"]

# PyTorch's (rtol, atol). Integers and bools must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise AssertionError unless |actual - expected| <= atol + rtol * |expected| elementwise.

    Takes tensors, arrays and numbers, and lists, tuples and dicts of them.
    """
    require((rtol is None) == (atol is None), "assert_close: give both rtol and atol, or neither")
    checked = ["shape", *["dtype"] * check_dtype, *["device"] * check_device]

    def compare(a: Any, b: Any, where: str) -> str | None:
        if isinstance(a, list | tuple) and isinstance(b, list | tuple):
            a, b = dict(enumerate(a)), dict(enumerate(b))
        if isinstance(a, Mapping) and isinstance(b, Mapping):
            if a.keys() != b.keys():
                return f"the items{where} differ: {list(a)} and {list(b)}"
            return next(filter(None, (compare(a[k], b[k], f"{where} [{k!r}]") for k in a)), None)
        if a is None or b is None:
            return None if a is b else f"only one of the values{where} is None"
        a, b = _as_tensor(a), _as_tensor(b)
        for name in checked:
            if getattr(a, name) != getattr(b, name):
                return f"the {name}s{where} differ: {getattr(a, name)} and {getattr(b, name)}"
        defaults = [_TOLERANCES.get(x.dtype, (0.0, 0.0)) for x in (a, b)]
        relative, absolute = map(max, *defaults) if rtol is None or atol is None else (rtol, atol)
        wide = dtypes.float64 if a.is_floating_point() or b.is_floating_point() else dtypes.int64
        a, b = a.to("cpu", wide), b.to("cpu", wide)
        far = ~a.isclose(b, relative, absolute, equal_nan) if relative or absolute else a != b
        far &= ~(a.isnan() & b.isnan() & equal_nan)
        if not far.any():
            return None
        return (
            f"{int(far.sum())} of {far.numel()} elements{where} are not close (rtol={relative}, "
            f"atol={absolute}); the largest difference is {(a - b)[far].abs().max().item()}"
        )

    if problem := compare(actual, expected, ""):
        raise AssertionError(problem if msg is None else msg(problem) if callable(msg) else msg)


def _as_tensor(x: Any) -> Tensor:
    return as_tensor(x, dtypes.float64 if type(x) is float else None).detach()
