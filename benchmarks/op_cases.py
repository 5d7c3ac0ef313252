"""The ops that ops.py times, each written for miniflow and for PyTorch, and their sizes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Op(NamedTuple):
    # Called as function(framework, *operands). Where PyTorch has no fused op, it runs `plain`.
    function: Callable[..., Any]
    operands: Callable[[Shape], list[Shape]]
    # The minimum memory traffic of (forward, backward), in tensors of the case's size.
    passes: tuple[int, int] | None
    sizes: dict[str, list[Shape]]  # by device: a large size, then the sizes in the workloads
    plain: Callable[..., Any] | None = None
    varying: slice = slice(None)  # the operands whose gradients are taken


def rotary(fw: Any, x: Any, cos: Any, sin: Any) -> Any:
    return fw._C.fused_apply_rotary_emb(x, cos=cos, sin=sin, x_layout="BMHK")


def plain_rotary(fw: Any, x: Any, cos: Any, sin: Any) -> Any:
    half = x.shape[-1] // 2
    return x * cos[:, None] + fw.cat([-x[..., half:], x[..., :half]], dim=-1) * sin[:, None]


def plain_rotary_from_base(fw: Any, x: Any) -> Any:
    length, size = x.shape[1], x.shape[3]
    frequencies = 1e4 ** (fw.arange(size, device=x.device) % (size // 2) * (-2 / size))
    angles = fw.arange(length, device=x.device)[:, None] * frequencies
    return plain_rotary(fw, x, angles.cos().to(x.dtype), angles.sin().to(x.dtype))


def causal_attention(fw: Any, *qkv: Any) -> Any:
    return fw.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)


ROTATED = {
    "cuda": [(32, 2048, 16, 128), (16, 512, 8, 64)],
    "cpu": [(4, 2048, 16, 128), (8, 256, 4, 64)],
}
GATED = {"cuda": [(65536, 2048), (8192, 1408)], "cpu": [(8192, 2048), (2048, 704)]}
BIASED = {"cuda": [(65536, 2048), (16384, 1536)], "cpu": [(8192, 2048), (768, 512)]}
NORMED = {
    "cuda": [(65536, 2048), (131072, 768), (16384, 384)],
    "cpu": [(8192, 2048), (2048, 256), (768, 128)],
}

OPS = {
    "rotary": Op(
        rotary,
        lambda size: [size, *[(size[1], size[3])] * 2],
        (2, 2),
        ROTATED,
        plain_rotary,
        varying=slice(1),
    ),
    "rotary_base": Op(
        lambda fw, x: fw._C.fused_apply_rotary_emb(x, x_layout="BMHK"),
        lambda size: [size],
        (2, 2),
        ROTATED,
        plain_rotary_from_base,
    ),
    "gelu_mul": Op(
        lambda fw, x, y: fw._C.fused_fast_gelu_mul(x, y),
        lambda size: [size, size],
        (3, 5),
        GATED,
        lambda fw, x, y: fw.nn.functional.gelu(x, approximate="tanh") * y,
    ),
    "silu_mul": Op(
        lambda fw, x, y: fw._C.fused_silu_mul(x, y),
        lambda size: [size, size],
        (3, 5),
        GATED,
        lambda fw, x, y: fw.nn.functional.silu(x) * y,
    ),
    "bias_add": Op(
        lambda fw, x, bias: fw._C.bias_add(x, bias),
        lambda size: [size, size[1:]],
        (2, 1),
        BIASED,
        lambda fw, x, bias: x + bias,
        varying=slice(1, 2),  # the gradient of x is dy itself
    ),
    "bias_gelu": Op(
        lambda fw, x, bias: fw._C.fused_bias_add_gelu(x, bias, axis=1),
        lambda size: [size, size[1:]],
        (2, 3),
        BIASED,
        lambda fw, x, bias: fw.nn.functional.gelu(x + bias),
    ),
    "layer_norm": Op(
        lambda fw, x, weight, bias: fw.nn.functional.layer_norm(x, weight.shape, weight, bias),
        lambda size: [size, size[1:], size[1:]],
        (2, 3),
        NORMED,
    ),
    "rms_norm": Op(
        lambda fw, x, weight: fw.nn.functional.rms_norm(x, weight.shape, weight, 1e-6),
        lambda size: [size, size[1:]],
        (2, 3),
        NORMED,
    ),
    "attention": Op(
        causal_attention,
        lambda size: [size] * 3,
        None,  # bound by arithmetic
        {
            "cuda": [(4, 16, 4096, 128), (16, 12, 1024, 64), (64, 6, 256, 64)],
            "cpu": [(2, 8, 1024, 64), (8, 4, 256, 64), (12, 4, 64, 32)],
        },
    ),
}


def attention_flops(size: Shape) -> tuple[float, float]:
    """The FLOPs of causal attention, (forward, backward), for [batch, heads, length, head size].

    Forward has two matrix products and backward has five. The causal mask skips half of each.
    """
    product = math.prod(size) * size[2]
    return 2 * product, 5 * product
