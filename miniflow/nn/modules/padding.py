"""`pad` as layers."""

from __future__ import annotations

from miniflow.base.errors import require
from miniflow.base.strides import integers
from miniflow.core.tensor import Tensor
from miniflow.nn import functional as F
from miniflow.nn.composed.windows import Sizes
from miniflow.nn.modules.module import Module, settings

__all__ = [
    "ConstantPad1d", "ConstantPad2d", "ReflectionPad1d", "ReflectionPad2d", "ReplicationPad1d",
    "ReplicationPad2d", "ZeroPad1d", "ZeroPad2d",
]  # fmt: skip


class _Pad(Module):
    _ndim, _mode = 1, "constant"
    value: float = 0.0

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        name, count = self._get_name(), 2 * self._ndim
        amounts = integers(name, [padding] * count if isinstance(padding, int) else [padding])
        require(len(amounts) == count, f"{name}: expected an int or {count} of them, got {padding}")
        self.padding = amounts

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class ConstantPad1d(_Pad):
    """Pads the last dim with `value`. `padding` is one width, or (left, right)."""

    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return settings(self, "padding", "value")


class ConstantPad2d(ConstantPad1d):
    """Pads the last two dims with `value`. `padding` is a width, or (left, right, top, bottom)."""

    _ndim = 2


class ZeroPad1d(_Pad):
    """Pads the last dim with zeros. `padding` is one width, or (left, right)."""


class ZeroPad2d(_Pad):
    """Pads the last two dims with zeros. `padding` is one width, or (left, right, top, bottom)."""

    _ndim = 2


class ReflectionPad1d(_Pad):
    """Pads the last dim with a mirror image of the values at each end."""

    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two dims with a mirror image of the values at each edge."""

    _ndim, _mode = 2, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last dim by repeating the value at each end."""

    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two dims by repeating the values at each edge."""

    _ndim, _mode = 2, "replicate"
