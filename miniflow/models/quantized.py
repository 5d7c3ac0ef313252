"""Layers whose matrices can be kept in 8 bits, with a scale for each row, for inference."""

from __future__ import annotations

from typing import Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.nn import functional as F

_LARGEST = 127


class Linear(nn.Linear):
    """An `nn.Linear` whose weight `quantize` can replace by int8 values and row scales."""

    scale: Tensor | None  # None unless the weight is int8

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("scale", None)

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.scale is None:
            return F.linear(x, self.weight, bias)
        return flow._C.fused_int8_linear(x, self.weight, self.scale, bias)


class Embedding(nn.Embedding):
    """An `nn.Embedding` whose weight `quantize` can replace by int8 values and row scales."""

    scale: Tensor | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("scale", None)

    def forward(self, input: Tensor) -> Tensor:
        if self.scale is None:
            return super().forward(input)
        rows = input.flatten()  # unlike indexing, index_select refuses a negative token
        values = self.weight.index_select(0, rows) * self.scale.index_select(0, rows)[:, None]
        return values.view(*input.shape, self.weight.shape[1])


def floats_of(layer: nn.Module) -> Tensor:
    """The layer's weight or, if quantised, its scale: a tensor in the dtype that it computes in."""
    return layer.scale if layer.weight.dtype is flow.int8 else layer.weight


def check_not_quantized(name: str, model: nn.Module) -> None:
    if any(isinstance(x, Linear | Embedding) and x.scale is not None for x in model.modules()):
        raise ValueError(f'{name}: the matrices are rounded to 8 bits; load without weights="int8"')


@flow.no_grad()
def quantize(model: nn.Module) -> None:
    """Round each `Linear` and `Embedding` weight to int8, in place. Tied weights stay tied."""
    layers: dict[Tensor, list[Linear | Embedding]] = {}
    for layer in model.modules():
        if isinstance(layer, Linear | Embedding):
            layers.setdefault(layer.weight, []).append(layer)
    while layers:
        weight, sharing = layers.popitem()
        # The scale is rounded to the model's dtype before dividing by it, so that the int8 values
        # make up for the scale's own rounding error.
        scale = (weight.abs().amax(1).float() / _LARGEST).to(weight.dtype)
        steps = weight.float() / flow.where(scale == 0, 1, scale.float())[:, None]
        rounded = nn.Parameter(steps.round().clamp(-_LARGEST, _LARGEST).to(flow.int8), False)
        for layer in sharing:
            layer.weight, layer.scale = rounded, scale
    model.requires_grad_(False)
