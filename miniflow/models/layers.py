"""The layers that the decoder and T5 share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import miniflow as flow
from miniflow import Tensor, nn
from miniflow.models.quantized import Linear
from miniflow.nn import functional as F

# Takes q, k and v of shape [batch, time, heads, head size], and returns [batch, time, width].
Attend = Callable[..., Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": flow.relu,
    "relu2": lambda x: flow.relu(x).square(),
    "silu": F.silu,
}


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Attention without a cache. The transposes are views, and the kernel reads them in place."""
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return y.transpose(1, 2).flatten(2)


class Projection(Linear):
    """A linear layer that ends a residual branch.

    The bias is added by a separate op, so that a graph can fuse it with the ops that follow.
    """

    def forward(self, input: Tensor) -> Tensor:
        y = self.product(input, None)
        return y if self.bias is None else flow._C.bias_add(y, self.bias, axis=-1)


class Head(Linear):
    """The output layer. With a cap, a logit x becomes cap * tanh(x / cap)."""

    def __init__(self, width: int, vocab_size: int, cap: float | None, **place: Any) -> None:
        super().__init__(width, vocab_size, bias=False, **place)
        self.cap = cap

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input)
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


class OffsetRMSNorm(nn.RMSNorm):
    """Gemma's norm, which multiplies by 1 + weight. The sum is in float32 to keep its precision."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        wide = flow.promote_types(self.weight.dtype, flow.float32)
        return F.rms_norm(x, self.normalized_shape, 1 + self.weight.to(wide), self.eps)


class FeedForward(nn.Module):
    """A transformer's MLP. If `gated`, it multiplies the activation by a second projection."""

    def __init__(
        self,
        width: int,
        hidden: int,
        activation: str,
        gated: bool,
        bias: bool = False,
        dropout: float = 0.0,
        **place: Any,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {activation!r}")
        self.activation, self.gated = activation, gated
        # One product gives the gate and the value.
        self.up = Linear(width, 2 * hidden if gated else hidden, bias, **place)
        self.dropout = nn.Dropout(dropout)
        self.down: Linear = Projection(hidden, width, bias, **place)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.dropout(self.activate(self.up(x))))

    def activate(self, x: Tensor) -> Tensor:
        if not self.gated:
            return ACTIVATIONS[self.activation](x)
        gate, value = x.chunk(2, dim=-1)
        if self.activation == "gelu_tanh":
            return flow._C.fused_fast_gelu_mul(gate, value)
        return ACTIVATIONS[self.activation](gate) * value
