"""What a convolution's planners know besides its tensors."""

from __future__ import annotations

from typing import NamedTuple

from miniflow.base.strides import Shape


class Settings(NamedTuple):
    stride: Shape
    padding: Shape  # on both sides
    dilation: Shape
    groups: int
    tf32: bool
    deterministic: bool
